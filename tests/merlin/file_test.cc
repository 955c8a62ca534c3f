// save, load and LocalKVFile.
#include <filesystem>

#include "merlin_localfile.hpp"
#include "tests/merlin/client.h"

namespace emberkv::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

constexpr std::size_t kSmallWorkspace = 300;

template <class S = Score>
struct Files : nv::merlin::LocalKVFile<Key, Row, S> {
  ~Files() override {
    for (const char* part : {"keys", "rows", "scores"}) std::filesystem::remove(prefix + part);
  }

  Files* opened(const char* mode) {
    EXPECT_TRUE(this->open(prefix + "keys", prefix + "rows", prefix + "scores", mode));
    return this;
  }

  std::string prefix = ::testing::TempDir() + "merlin_checkpoint.";
};

template <int kStrategy, class S = Score>
void expect_round_trip(Device device) {
  Client<kStrategy, S> saved(device, sized(256));
  saved.insert(sequence(0, 200), sequence<S>(1000, 200), true, true);
  saved.erase(sequence(20, 100));
  Files<S> files;
  EXPECT_EQ(saved.table->save(files.opened("wb"), kSmallWorkspace), 100);

  Client<kStrategy, S> loaded(device, sized(8, 1024));
  EXPECT_EQ(loaded.table->load(files.opened("rb"), kSmallWorkspace), 100);
  EXPECT_EQ(loaded.contents(), saved.contents());
  EXPECT_EQ(loaded.contents().at(199), 1199);
}

EMBERKV_SUITE(MerlinFile);

TEST_P(MerlinFile, KeepsRowsAndScoresUnderEveryStrategy) {
  expect_round_trip<EvictStrategy::kLru>(device());
  expect_round_trip<EvictStrategy::kLfu>(device());
  expect_round_trip<EvictStrategy::kEpochLru>(device());
  expect_round_trip<EvictStrategy::kEpochLfu>(device());
  expect_round_trip<EvictStrategy::kCustomized, std::uint32_t>(device());
}

/// Has no scores and repeats a key, as an appended checkpoint of TFRA's may. It takes no writes.
struct KeysAndRows : nv::merlin::BaseKVFile<Key, Row, Score> {
  std::size_t read(std::size_t, std::size_t dim, Key* keys, Row* rows, Score*) override {
    const Rows their_rows = rows_of(unread, dim);
    std::copy(unread.begin(), unread.end(), keys);
    std::copy(their_rows.begin(), their_rows.end(), rows);
    return std::exchange(unread, {}).size();
  }

  std::size_t write(std::size_t, std::size_t, const Key*, const Row*, const Score*) override {
    return 0;
  }

  Keys unread = {1, 2, 1};
};

TEST_P(MerlinFile, AReaderMayFillNoScores) {
  LruClient client(device(), sized(8));
  KeysAndRows file;
  client.table->load(&file);
  EXPECT_THAT(client.contents(), ElementsAre(Pair(1, 0), Pair(2, 0)));
}

TEST_P(MerlinFile, FailuresAreNamed) {
  LruClient client(device(), sized(8));
  client.insert({1, 2, 3});
  KeysAndRows full_disk;
  EXPECT_THAT([&] { client.table->save(&full_disk); }, throws<MerlinException>("took 0 of 3"));
  EXPECT_THAT([&] { client.table->save(&full_disk, 8); },
              throws<MerlinException>("max_workspace_size"));

  Files<> files;
  EXPECT_THAT([&] { client.table->load(&files); }, throws<MerlinException>("not open"));
  client.table->save(files.opened("wb"));
  std::filesystem::resize_file(files.prefix + "rows", 20);
  EXPECT_THAT([&] { client.table->load(files.opened("rb")); },
              throws<MerlinException>("different numbers of entries"));
}

}  // namespace
}  // namespace emberkv::testing
