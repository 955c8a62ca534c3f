// The checkpoints in format_1/ must open in every release. Never write them again.
#include <cmath>

#include "tests/checkpoint/support.h"
#include "tests/embedding/trainer.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(Format1);

const std::string kFixtures = "tests/checkpoint/format_1/";

Keys keys_after_expiry(Table& table, std::uint32_t age) {
  table.run([&](Stream on) { table.table.expire(age, nullptr, on); });
  return table.sorted_keys();
}

// The table got keys -2 to 9 in one batch, under kEpochLfu in epoch 5. Key 1 was pinned, and keys 2
// and 3 were erased. Before the delta, key 4 was erased, and keys 0 and 20 got rows of version 1.
TEST_P(Format1, ATableAndItsDeltaOpenWhole) {
  EXPECT_EQ(verify(kFixtures + "table").metadata, "Format 1 ✓");
  EXPECT_EQ(verify(kFixtures + "delta").tables[0].erased, 1U);
  Table table(load_table<std::int32_t>(kFixtures + "table", {}, {device()}));
  EXPECT_EQ(table.table.capacity(), 16U);
  EXPECT_EQ(table.table.max_capacity(), 32U);
  const Keys keys = {-2, -1, 0, 1, 4, 5, 6, 7, 8, 9};
  constexpr Score kUsedOnce = (Score{5} << 32) + 1;
  EXPECT_TRUE(table.contents() ==
              (Listing<std::int32_t>{keys, rows_of(keys, 3), Scores(10, kUsedOnce)}));

  load_into(table.table, kFixtures + "delta");
  EXPECT_EQ(table.sorted_keys(), (Keys{-2, -1, 0, 1, 5, 6, 7, 8, 9, 20}));
  const Reply<std::int32_t> changed = table.find({0, 20});
  EXPECT_EQ(changed.rows, rows_of({0, 20}, 3, 1));
  EXPECT_EQ(changed.scores, (Scores{kUsedOnce + 1, kUsedOnce}));
  EXPECT_EQ(table.erase({1}), Outcomes{kRefused});
  const Reply<std::int32_t> next = table.insert({30, 31, 32});
  EXPECT_EQ(next.row_numbers, (std::vector<RowNumber>{6, 4, 12}))
      << "the rows of keys 4 and 2 first";
  EXPECT_EQ(next.scores, Scores(3, kUsedOnce));
}

// Under kLfu, key 1 was used three times in epoch 3, and key 2 in epoch 9. Key 5 was refused twice.
TEST_P(Format1, AgesAndRefusedUsesOpenWhole) {
  Table table(load_table<std::int32_t>(kFixtures + "ages", {}, {device()}));
  EXPECT_EQ(table.find({1, 2}).rows, (std::vector<std::int32_t>{1, 2}));
  EXPECT_EQ(keys_after_expiry(table, 5), Keys{2});
  table.insert({1, 1, 1});
  EXPECT_EQ(table.insert({5}).scores, Scores{3});
}

// In both tables key 1 was used in epoch 0, and key 2 a day after the first Unix time. The first
// has track_age and its beat. The second has an epoch policy and no beat, so the next epoch dates
// a use after its load.
TEST_P(Format1, TheBeatOfTheEpochsAndTheFirstTimeOpenWhole) {
  constexpr std::uint32_t kDay = 86'400;
  for (const auto& [name, of_today] : {std::pair{"epoch_step", Keys{}}, {"first_time", Keys{3}}}) {
    Table table(load_table<std::int32_t>(kFixtures + name, {}, {device()}));
    table.insert({3});
    table.table.set_epoch(1'800'000'000 + 2 * kDay);
    EXPECT_EQ(keys_after_expiry(table, 2 * kDay), (Keys{1, 2, 3})) << name;
    EXPECT_EQ(keys_after_expiry(table, 2 * kDay - 1), (Keys{2, 3})) << name;
    EXPECT_EQ(keys_after_expiry(table, kDay - 1), of_today) << name;
  }
}

// Key 1 came from a checkpoint without ages, and no epoch has been set since.
TEST_P(Format1, UndatedKeysOpenUndated) {
  Table table(load_table<std::int32_t>(kFixtures + "undated", {}, {device()}));
  const auto keys_of_today = [&](std::uint32_t today) {
    table.table.set_epoch(today);
    return keys_after_expiry(table, 0);
  };
  EXPECT_EQ(keys_of_today(20'500), Keys{1});
  EXPECT_EQ(keys_of_today(20'501), Keys{});
}

// Under kEpochLru, keys 1 and 2 were used on day 20,000, and saved. Key 2 was used after a load, on
// day 20,100. A load on day 20,200 brought that state back, and key 3 was used.
TEST_P(Format1, LateUsesAndAnEpochThatWasTakenBackOpenWhole) {
  const auto keys_of_age = [&](std::uint32_t age, std::uint32_t today) {
    Table table(load_table<std::int32_t>(kFixtures + "late_uses", {}, {device()}));
    table.table.set_epoch(today);
    return keys_after_expiry(table, age);
  };
  EXPECT_EQ(keys_of_age(100, 20'200), (Keys{2, 3}));
  EXPECT_EQ(keys_of_age(0, 20'200), Keys{3});
  EXPECT_EQ(keys_of_age(0, 20'150), Keys{}) << "the run has gone back too";
}

// Keys 1 and 2 were imported with scores in nanoseconds. The first import has no `first_tick`. In
// the second, key 3 was used afterwards.
TEST_P(Format1, ImportedKeysAgeFromTheImport) {
  for (const char* name : {"imported", "first_tick"}) {
    Table table(load_table<std::int32_t>(kFixtures + name, {}, {device()}));
    if (table.table.size() == 2) table.insert({3});
    for (const std::uint32_t age : {1, 0}) {
      EXPECT_EQ(keys_after_expiry(table, age), age == 1 ? (Keys{1, 2, 3}) : Keys{3}) << name;
    }
  }
}

// Keys 0 to 5 went one by one through a table of capacity 2. Each row is its key.
TEST_P(Format1, ATableThatHadAStoreOpensWhole) {
  Table table(load_table<std::int32_t>(kFixtures + "store", {}, {device()}));
  const Reply<std::int32_t> found = table.find(sequence(0, 6));
  EXPECT_EQ(found.rows, sequence<std::int32_t>(0, 6));
  EXPECT_EQ(found.scores, sequence<Score>(1, 6));
  EXPECT_EQ(table.table.max_capacity(), kMaxCapacity);
}

// Both tables took one step on ids 1, 1 and 2, with gradients of 1. Then the first got lr 0.25.
TEST_P(Format1, AnEmbeddingsOpensWhole) {
  const CheckpointInfo info = verify(kFixtures + "embeddings");
  EXPECT_EQ(info.tables.at(1).name, "items");
  const std::vector<EmbeddingTable> tables = {
      {options(8, 2), ElementType::kFloat32, Constant{1}, Adagrad{0.5F}, 2, 64},
      {options(8, 1), ElementType::kBFloat16, Normal{0, 2}, Adam{0, 0.5, 0.75}}};
  Trainer trainer(tables);
  trainer.embeddings = load_embeddings(kFixtures + "embeddings", {}, {device()});

  EXPECT_EQ(trainer.rows({1, 2}), (Floats{0.5F, 0.5F, 1, 1}));
  EXPECT_EQ(trainer.state({1}), (Floats{4, 4}));
  EXPECT_EQ(trainer.state({1, 2}, 1), (Floats{1, 1, 0.5F, 0.25F}));
  EXPECT_EQ(trainer.embeddings.progress(1).steps, 1U);
  expect_near({trainer.rows({1, 2, 3}, 1)}, {Trainer(tables, {42}).rows({1, 2, 3}, 1)}, 0.01F);

  trainer.train({{0, {2, 3}}}, {Floats(4, 1)});
  EXPECT_EQ(trainer.rows({2, 3}), (Floats{0.75F, 0.75F, 1, 1})) << "only id 2 was seen before";
}

TEST(Format1Hash, NeverChanges) {
  // SplitMix64's first output for the seed 0 is 0xe220a8397b1dcdaf.
  EXPECT_EQ(owner_of(0, 1U << 31), 0xe220a839 >> 1);
  EXPECT_EQ(owner_of(-1, 10, ShareBy::kRemainder), 5U);
}

}  // namespace
}  // namespace emberkv::testing
