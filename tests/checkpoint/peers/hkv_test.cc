#include <limits>
#include <numeric>

#include "tests/checkpoint/peers/dumps.h"

namespace emberkv::testing {
namespace {

namespace fs = std::filesystem;

class Hkv : public Dumps {
 protected:
  template <class Scores>
  HkvFiles dump(const Keys& keys, const Scores& scores) const {
    return {write("k", keys), write("v", rows_of(keys)), write("s", scores)};
  }

  HkvFiles exported_{at("k2"), at("v2"), at("s2")};
};

TEST_F(Hkv, FilesComeBackByteForByte) {
  Keys keys(200'000);  // More than one piece.
  std::iota(keys.begin(), keys.end(), -2);
  keys.back() = std::numeric_limits<Key>::min();
  const HkvFiles files = dump(keys, Scores(keys.begin(), keys.end()));
  options_.policy = Policy::kCustom;
  std::vector<double> progress;
  options_.progress = [&](auto done, auto total) { progress.push_back(1.0 * done / total); };
  EXPECT_EQ(import_hkv(files, out_, options_).tables[0].size, keys.size());
  EXPECT_THAT(progress, ::testing::ElementsAre(::testing::Lt(1), 1));

  const Exported done = export_hkv(out_, exported_);
  EXPECT_EQ(done.keys, keys.size());
  EXPECT_EQ(done.reserved_keys, 2U);
  EXPECT_TRUE(contents(exported_.keys) == contents(files.keys));
  EXPECT_TRUE(contents(exported_.values) == contents(files.values));
  EXPECT_TRUE(contents(exported_.scores) == contents(files.scores));
}

TEST_F(Hkv, NanosecondsKeepTheirOrderAndNewKeysAreHotter) {
  constexpr Score kNow = 1'700'000'000'000'000'000;
  import_hkv(dump({1, 2, 3}, Scores{kNow + 1, kNow + 2, kNow}), out_, options_);
  EXPECT_EQ(victims(), (Keys{3, 1, 2}));
}

TEST_F(Hkv, KeysWithTimesForScoresAgeFromTheImport) {
  for (const Score now : {Score{1'700'000'000}, Score{1'700'000'000'000'000'000}}) {
    import_hkv(dump({1, 2, 3}, Scores{now - 5000, now, now - 90}), out_, options_);
    HashTable<float> table = load_table<float>(out_, {}, {Device::kCpu});
    const Key key = 3;
    for (int call = 0; call < 4; ++call) table.insert_or_assign({&key, 1}, rows_of({key}).data());
    save(table, at("later"));
    load_into(table, at("later"));
    for (const std::uint64_t age : {4, 3}) {
      table.expire(age);
      EXPECT_EQ(table.size(), age == 4 ? 3U : 1U) << now;
    }
  }
}

TEST_F(Hkv, ASpellWithTrackAgeDoesNotMakeImportedKeysOld) {
  import_hkv(dump({1, 2}, Scores{1'700'000'000, 1'700'005'000}), out_, options_);
  Overrides aging{Device::kCpu};
  aging.track_age = true;
  save(load_table<float>(out_, {}, aging), at("aged"));
  aging.track_age = false;
  HashTable<float> table = load_table<float>(at("aged"), {}, aging);
  table.expire(0);
  EXPECT_EQ(table.size(), 2U);
}

TEST_F(Hkv, AMergedImportDoesNotAgeTheTablesOwnKeys) {
  import_hkv(dump({1, 2}, Scores{1'700'000'000'000, 1'700'000'005'000}), out_, options_);
  Options options;
  options.capacity = 3;
  options.dim = kDim;
  options.device = Device::kCpu;
  HashTable<float> own(options);
  const Key key = 3;
  own.insert_or_assign({&key, 1}, rows_of({key}).data());
  LoadOptions merging;
  merging.merge = true;
  load_into(own, out_, merging);
  own.expire(0);
  EXPECT_EQ(own.size(), 3U);
}

TEST_F(Hkv, EpochsGoOn) {
  options_.policy = Policy::kEpochLru;
  const Scores scores = {(7ULL << 32) + 50, (6ULL << 32) + 900, (7ULL << 32) + 40};
  import_hkv(dump({1, 2, 3}, scores), out_, options_);
  EXPECT_EQ(counters().dates.epoch, 7U);
  EXPECT_EQ(victims(), (Keys{2, 3, 1}));
}

TEST_F(Hkv, KeysWithoutEpochsGetTheFirstThatIsSet) {
  options_.policy = Policy::kEpochLru;
  import_hkv(dump({1, 2}, Scores{50, 900}), out_, options_);
  HashTable<float> table = load_table<float>(out_, {}, {Device::kCpu});
  for (const std::uint32_t age : {0, 1}) {
    table.set_epoch(20'500 + age);
    table.expire(0);
    EXPECT_EQ(table.size(), age == 0 ? 2U : 0U);
  }
}

TEST_F(Hkv, ScoresMayBeShortOrLeftOut) {
  HkvFiles files = dump({1, 2}, std::vector<std::uint32_t>{9, 0xffffffff});
  expect_error([&] { import_hkv(files, out_, options_); }, {at("s"), "(4 a key)"});
  import_hkv(files, out_, options_, 4);
  EXPECT_EQ(imported()[2].score, 0xffffffff);
  files.scores.clear();
  import_hkv(files, out_, options_);
  EXPECT_EQ(imported()[2].score, 0U);
}

TEST_F(Hkv, AnEmptyDumpIsAnEmptyTable) {
  import_hkv(dump({}, Scores{}), out_, options_);
  EXPECT_EQ(load_table<float>(out_, {}, {Device::kCpu}).size(), 0U);
}

TEST_F(Hkv, TheTableGrowsUnlessItsSizeIsGiven) {
  const HkvFiles files = dump({1, 2, 3}, Scores(3));
  const auto sizes = [&](std::size_t capacity, std::size_t max_capacity) {
    options_.capacity = capacity;
    options_.max_capacity = max_capacity;
    import_hkv(files, out_, options_);
    const HashTable<float> table = load_table<float>(out_, {}, {Device::kCpu});
    return Keys{Key(table.capacity()), Key(table.max_capacity())};
  };
  EXPECT_EQ(sizes(0, 0), (Keys{3, 1 << 24}));
  EXPECT_EQ(sizes(5, 0), (Keys{5, 5}));
  EXPECT_EQ(sizes(0, 9), (Keys{3, 9}));
  EXPECT_EQ(sizes(5, 9), (Keys{5, 9}));
  expect_error([&] { sizes(0, 2); }, {"max_capacity is 2", "3 keys"});
}

TEST_F(Hkv, AFileWithAHeaderIsNoBareArray) {
  for (const char* name : {"k", "v", "s"}) {
    const HkvFiles files = dump({1, 2, 3, 4}, Scores(4));
    write(name, contents(at(name)).replace(0, 6, "\x93NUMPY"));
    expect_error([&] { import_hkv(files, out_, options_); }, {at(name), "a .npy file"});
  }
}

TEST_F(Hkv, ACompressedFileOrAnArrowStreamIsNoBareArray) {
  const auto expect = [&](const char* format, Keys keys) {
    keys.resize(32, 1);
    const HkvFiles files = dump(keys, Scores(keys.size()));
    expect_error([&] { import_hkv(files, out_, options_); }, {at("k"), format});
  };
  expect("an xz file", {0x0400005a587a37fd});
  expect("an xz file", {0x5a587a37fd, 0x41d912ff});
  expect("a zstd file", {0x551f4060fd2fb528});
  expect("a bzip2 file", {0x2659413139685a42, 0x5953});
  expect("an LZ4 file", {0x4d824060184d2204});
  expect("an Arrow stream", {0x78ffffffff, 0x000a000000000010});
}

TEST_F(Hkv, AnIdMayLookLikeAMagicNumber) {
  // Those of gzip, ZIP, Parquet, pickle, safetensors, xz, zstd (twice), bzip2, LZ4 and Arrow.
  for (const Keys& keys :
       {Keys{0x088b1f, 0x300}, Keys{0x04034b50, 1}, Keys{0x31524150, 1}, Keys{0x950480, 1},
        Keys{2, 0x227b}, Keys{0x5a587a37fd, 1}, Keys{0xfd2fb528, 1}, Keys{-0x02d04ad8, 1},
        Keys{0x39685a42, 1}, Keys{0x184d2204, 1}, Keys{0x8ffffffff, 4}}) {
    import_hkv(dump(keys, Scores(2)), out_, options_);
    EXPECT_EQ(imported()[keys[0]].row, rows_of({keys[0]}));
  }
}

TEST_F(Hkv, EveryCutOfEveryFileIsAnError) {
  for (const char* name : {"k", "v", "s"}) {
    const HkvFiles files = dump({1, 2, 3, 4}, Scores(4));
    for (auto size = fs::file_size(at(name)); size-- > 0;) {
      fs::resize_file(at(name), size);
      expect_error([&] { import_hkv(files, out_, options_); }, {at(name), "cut short"});
    }
    fs::remove(at(name));
    expect_error([&] { import_hkv(files, out_, options_); }, {at(name), "No such file"});
  }
  EXPECT_FALSE(fs::exists(out_));
}

TEST_F(Hkv, WrongOptionsAreErrors) {
  const HkvFiles files = dump({1, 2}, Scores{5, ~Score{0}});
  const auto import = [&] { import_hkv(files, out_, options_); };
  expect_error(import, {"too high to be a time"});
  options_.optimizer = Adam{0.1F, 1.5};
  expect_error(import, {"beta1"});
  options_.optimizer.reset();
  options_.capacity = kMaxCapacity + 1;
  expect_error(import, {"at most 3000000000 keys"});
  options_.dim = 4;
  expect_error(import, {at("v"), "(12 a key)", "dim"});
  options_.dim = 0;
  expect_error(import, {"dim must be"});
  EXPECT_FALSE(fs::exists(out_));
}

TEST_F(Hkv, AFailedExportLeavesTheOldFiles) {
  import_hkv(dump({1, 2}, Scores(2)), out_, options_);
  export_hkv(out_, exported_);
  import_hkv(dump({3, 4, 5}, Scores(3)), out_, options_);
  const auto before = names();

  const auto cancel = [](auto, auto) { throw InvalidArgument("cancelled"); };
  expect_error([&] { export_hkv(out_, exported_, {{}, cancel}); }, {"cancelled"});
  expect_error([&] { export_hkv(out_, {at("k2"), at("./k2"), at("s2")}); }, {"of their own"});
  expect_error([&] { export_hkv(out_, {at("k2"), at("v2"), out_}); }, {"not a regular file"});
  EXPECT_EQ(names(), before);
  EXPECT_EQ(fs::file_size(exported_.keys), 2 * sizeof(Key));
  EXPECT_EQ(fs::file_size(exported_.values), 2 * kDim * sizeof(float));
}

TEST_F(Hkv, AnExportWritesThroughLinks) {
  import_hkv(dump({1, 2}, Scores(2)), out_, options_);
  export_hkv(out_, exported_);
  const HkvFiles links{at("k3"), at("v3"), at("s3")};
  fs::create_symlink(exported_.keys, links.keys);
  fs::create_symlink(exported_.values, links.values);

  import_hkv(dump({3, 4, 5}, Scores(3)), out_, options_);
  export_hkv(out_, links);
  EXPECT_TRUE(fs::is_symlink(links.keys) && fs::is_symlink(links.values));
  EXPECT_EQ(fs::file_size(exported_.keys), 3 * sizeof(Key));
  EXPECT_EQ(fs::file_size(exported_.values), 3 * kDim * sizeof(float));
  expect_error([&] { export_hkv(out_, {links.keys, exported_.keys, at("s")}); }, {"of their own"});
}

TEST_F(Hkv, ADeltaIsNotExported) {
  import_hkv(dump({1, 2}, Scores(2)), out_, options_);
  Overrides tracking{Device::kCpu};
  tracking.track_changes = true;
  const HashTable<float> table = load_table<float>(out_, {}, tracking);
  save(table, at("full"));
  save_delta(table, at("delta"));
  expect_error([&] { export_hkv(at("delta"), exported_); }, {"is a delta"});
}

}  // namespace
}  // namespace emberkv::testing
