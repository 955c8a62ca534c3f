// A loaded table is the saved one.
#include <array>
#include <future>
#include <limits>

#include "src/checkpoint/convert/entry_reader.h"
#include "src/checkpoint/save/builder.h"
#include "tests/checkpoint/support.h"
#include "tests/support/counting_allocator.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(RoundTrip);

TEST_P(RoundTrip, GoesOnAsIfItHadNeverStopped) {
  for (const Policy policy : kPolicies) {
    SCOPED_TRACE(static_cast<int>(policy));
    Options growing = options(40, 3, policy);
    growing.max_capacity = 300;
    growing.lfu_half_life = 2;
    Table original(growing);
    Table reused(growing);
    Disk disk;
    for (unsigned round = 1; round <= 4; ++round) {
      churn(original, round, 12, 900);
      disk.save(original.table, "/c");
      Table fresh(disk.load("/c"));
      disk.load_into(reused.table, "/c");
      EXPECT_EQ(fresh.table.capacity(), original.table.capacity());

      const std::vector<Key> expected = churn(original, 10 + round, 12, 900);
      for (Table* copy : {&fresh, &reused}) {
        ASSERT_EQ(churn(*copy, 10 + round, 12, 900), expected);
        ASSERT_TRUE(copy->contents() == original.contents());
      }
    }
  }
}

TEST_P(RoundTrip, PicksTheSameVictimsAfterASlicedSave) {
  Table original(options(6000, 1));
  put(original, sequence(0, 6000));
  churn(original, 1, 20, 20'000);
  Disk disk;
  SaveOptions sliced;
  sliced.slices = 7;
  disk.save(original.table, "/c", sliced);
  Table copy(disk.load("/c"));
  EXPECT_EQ(churn(copy, 2, 40, 20'000), churn(original, 2, 40, 20'000));
}

TEST_P(RoundTrip, KeepsAgesThroughDeltasAndCompaction) {
  Options aging = tracking(options(100, 1, Policy::kCustom));
  aging.track_age = true;
  Table original(aging);
  const ScratchFolder folder;
  original.table.set_epoch(10);
  put(original, {1, 2, 3}, 0, {7, 7, 7});
  save(original.table, folder / "full");
  original.table.set_epoch(20);
  put(original, {2}, 0, {7});  // Only its age changes.
  save_delta(original.table, folder / "delta");
  compact({folder / "full", folder / "delta"}, folder / "compact");

  Table followed(load_table<std::int32_t>(folder / "full"));
  load_into(followed.table, folder / "delta");
  Table compacted(load_table<std::int32_t>(folder / "compact"));
  for (Table* copy : {&followed, &compacted}) {
    copy->table.expire(10);
    EXPECT_EQ(copy->table.size(), 3U);
    copy->table.expire(9);
    EXPECT_EQ(copy->sorted_keys(), Keys{2});
  }
}

TEST_P(RoundTrip, ARunThatGoesBackToAnEarlierStepHasThatStepsAges) {
  Options aging = options(10);
  aging.track_age = true;
  Table table(aging);
  const ScratchFolder folder;
  table.table.set_epoch(20'000);
  table.table.set_epoch(21'000);
  put(table, {1});
  save(table.table, folder / "best");
  table.table.set_epoch(50'000);
  load_into(table.table, folder / "best");
  put(table, {2});
  table.table.expire(0);
  table.table.set_epoch(22'000);
  for (const std::uint32_t age : {1000, 999}) {
    table.table.expire(age);
    EXPECT_EQ(table.table.size(), age == 1000 ? 2U : 0U);
  }
}

TEST_P(RoundTrip, KeysThatWereSavedWithoutAgesCountAsJustUsed) {
  Table original(options(10, 1, Policy::kLfu));
  put(original, {1});
  Disk disk;
  disk.save(original.table, "/c");
  Overrides aging;
  aging.track_age = true;
  for (const std::uint32_t now : {1U, 20'500U, 1'800'000'000U}) {
    Table copy(disk.load("/c", {}, aging));
    for (const std::uint32_t age : {0, 1}) {
      copy.table.set_epoch(now + age);
      copy.table.expire(0);
      EXPECT_EQ(copy.table.size(), 1 - age) << now;
    }
  }
}

TEST_P(RoundTrip, KeepsTheUsesForWhichAnLfuTableRefusedAKey) {
  Table original(tracking(options(1, 1, Policy::kLfu)));
  put(original, Keys(4, 1));
  put(original, {2});
  Disk disk;
  disk.save(original.table, "/c");
  put(original, {2});
  disk.save_delta(original.table, "/d");
  Table copy(disk.load("/c"));
  disk.load_into(copy.table, "/d");
  EXPECT_EQ(copy.insert({2}).outcomes, Outcomes{kRefused});
  EXPECT_EQ(copy.insert({2}).outcomes, Outcomes{kInserted});
}

TEST_P(RoundTrip, KeepsRowsThatLiveBeyondTheBudget) {
  Options tiered = tracking(options(2000, 8));
  tiered.hbm_budget = sizeof(std::int32_t) * 8 * 300;
  Table original(tiered);
  churn(original, 1, 150, 3000);
  Disk disk;
  disk.save(original.table, "/c");
  churn(original, 2, 20, 3000);
  disk.save_delta(original.table, "/d");

  Table copy(disk.load("/c"));
  disk.load_into(copy.table, "/d");
  EXPECT_EQ(copy.table.core().options().hbm_budget, tiered.hbm_budget);
  EXPECT_EQ(churn(copy, 3, 60, 3000), churn(original, 3, 60, 3000));
  EXPECT_TRUE(copy.contents() == original.contents());
}

TEST_P(RoundTrip, ReservesNoKey) {
  using Limits = std::numeric_limits<Key>;
  const Keys keys = {Limits::min(), -4, -3, -2, -1, 0, Limits::max()};
  Table original(options(7));
  const ScratchFolder folder;
  save(original.table, folder / "empty");
  put(original, keys);
  save(original.table, folder / "full");

  Table copy(load_table<std::int32_t>(folder / "full"));
  EXPECT_EQ(copy.find(keys).rows, rows_of(keys, 4));
  load_into(copy.table, folder / "empty");
  EXPECT_EQ(copy.find(keys).outcomes, Outcomes(7, kAbsent));
}

TEST_P(RoundTrip, CarriesElementsThatNumPyLacks) {
  using Odd = std::array<char, 3>;
  Driver<Odd> original(options(10, 5));
  original.insert({1, 2, 3});
  const ScratchFolder folder;
  save(original.table, folder / "c");
  EXPECT_EQ(inspect(folder / "c").tables[0].dtype, "opaque");
  EXPECT_TRUE(Driver<Odd>(load_table<Odd>(folder / "c")).contents() == original.contents());
}

TEST_P(RoundTrip, ABackgroundSaveHasTheTableAsItWasAtTheCall) {
  Table original(options(500));
  churn(original, 1, 30, 900);
  const auto expected = original.contents();

  const ScratchFolder folder;
  std::promise<void> trained;
  SaveOptions held_back = small_chunks();
  held_back.progress = [go = trained.get_future().share()](auto, auto) { go.wait(); };
  BackgroundSave saving = save_in_background(original.table, folder / "c", held_back);
  churn(original, 2, 30, 900);
  EXPECT_FALSE(saving.done());
  trained.set_value();
  saving.wait();
  EXPECT_TRUE(Table(load_table<std::int32_t>(folder / "c")).contents() == expected);
}

TEST_P(RoundTrip, ABackgroundSaveOutlivesItsHandleAndItsTable) {
  Disk disk;
  {
    Table original(options(500));
    put(original, sequence(0, 500));
    disk.start_save(original.table, "/c");
  }
  EXPECT_EQ(Table(disk.load("/c")).find(sequence(0, 500)).rows, rows_of(sequence(0, 500), 4));
}

TEST_P(RoundTrip, InspectTellsWhatWasSaved) {
  Table table(options(500, 6, Policy::kLfu));
  put(table, sequence(0, 321));
  const ScratchFolder folder;
  SaveOptions named = small_chunks();
  named.metadata = "step \"7\"\n\"checksum\": \"é";
  named.names = {"../users"};
  std::vector<std::uint64_t> left;
  named.progress = [&](std::uint64_t done, std::uint64_t total) { left.push_back(total - done); };
  save(table.table, folder / "new/parents/c/", named);
  EXPECT_GT(left.size(), 5U);
  EXPECT_TRUE(std::is_sorted(left.rbegin(), left.rend()) && left.back() == 0);

  const CheckpointInfo info = verify(folder / "new/parents/c");
  EXPECT_EQ(info.id, inspect(folder / "new/parents/c").id);
  EXPECT_EQ(info.metadata, named.metadata);
  EXPECT_EQ(info.bytes, info.files * 128 + std::size_t{321} * (8 + 8 + 4 + 24));
  const TableInfo& saved = info.tables.at(0);
  EXPECT_EQ(saved.name + " " + saved.dtype, "../users int32");
  EXPECT_EQ(saved.size, 321U);
  EXPECT_EQ(saved.settings.options.capacity, 500U);
  EXPECT_EQ(saved.settings.options.policy, Policy::kLfu);
}

TEST_P(RoundTrip, StagingStaysWithinItsBound) {
  const auto allocator = std::make_shared<CountingAllocator>();
  Options widest = options(18, kMaxRowBytes / sizeof(std::int32_t));
  widest.allocator = allocator;
  Table table(widest);
  const Array<Key> keys(device(), sequence(0, 18));
  table.table.find_or_insert({keys.data(), 18}, Results<std::int32_t>{});

  const ScratchFolder folder;
  const auto taken_by = [&](const std::function<void()>& call) {
    const std::size_t before = allocator->bytes_ever;
    call();
    return allocator->bytes_ever - before;
  };
  EXPECT_LE(taken_by([&] { save(table.table, folder / "c"); }), kMaxStagingBytes);
  EXPECT_LE(taken_by([&] { load_into(table.table, folder / "c"); }), kMaxStagingBytes);
  EXPECT_EQ(table.contains(sequence(0, 18)), std::vector<std::uint8_t>(18, 1));
}

using AcrossBackends = OnGpu;

TEST_F(AcrossBackends, ATableGoesToTheGpuAndBack) {
  Table original(options_for(Device::kCpu, 300, 5, Policy::kLfu));
  churn(original, 1, 40, 900);
  Disk disk;
  disk.save(original.table, "/cpu");
  Table on_gpu(disk.load("/cpu", {}, {Device::kGpu}));
  ASSERT_EQ(on_gpu.device(), Device::kGpu);
  EXPECT_EQ(churn(on_gpu, 2, 40, 900), churn(original, 2, 40, 900));
  disk.save(on_gpu.table, "/gpu");
  Table back(disk.load("/gpu", {}, {Device::kCpu}));
  EXPECT_EQ(churn(back, 3, 40, 900), churn(original, 3, 40, 900));
  EXPECT_TRUE(back.contents() == original.contents());
}

TEST(WithoutATable, WhatIsBuiltCanBeReadAndLoaded) {
  Keys keys = joined(sequence(0, 200), {7});
  std::vector<std::int32_t> rows = joined(rows_of(sequence(0, 200), 4), rows_of({7}, 4, 1));
  core::TableSpec spec{"t", core::dtype_of<std::int32_t>(), {}};
  spec.settings.options = options_for(Device::kCpu, 0, 4, Policy::kCustom);
  Disk disk;
  core::Builder builder(disk.at("/c"), {spec}, small_chunks());
  for (std::size_t i = 0; i < keys.size(); i += 67) {
    builder.add(0, {67, &keys[i], {}, {}, {}, reinterpret_cast<std::byte*>(&rows[i * 4])});
  }
  EXPECT_EQ(builder.commit().tables[0].entries, 201U);

  Keys read;
  core::EntryReader reader(disk.at("/c"));
  while (const auto chunk = reader.next()) {
    read.insert(read.end(), chunk->keys, chunk->keys + chunk->size);
  }
  EXPECT_EQ(read, keys);
  Table table(disk.load("/c"));
  EXPECT_EQ(table.table.size(), 200U);
  EXPECT_EQ(table.find({7, 8}).rows, joined(rows_of({7}, 4, 1), rows_of({8}, 4)));
}

}  // namespace
}  // namespace emberkv::testing
