// The store on RocksDB. python/tests/test_disk_store.py kills runs and fills the disk.
#include "emberkv/disk_store.h"

#include <filesystem>
#include <fstream>
#include <limits>

#include "tests/store/support.h"

namespace emberkv::testing {
namespace {

Table table_in(const std::string& path, const DiskStoreOptions& how = {}) {
  return Table(
      over(std::make_shared<DiskStore>(path, how), options_for(Device::kCpu, 10, 4, Policy::kLru)));
}

std::map<std::string, std::uintmax_t> files_in(const std::string& path) {
  std::map<std::string, std::uintmax_t> sizes;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path)) {
    sizes[entry.path()] = entry.is_regular_file() ? entry.file_size() : 0;
  }
  return sizes;
}

TEST(DiskStore, GetsPutsErasesAndScansAnyKeys) {
  const ScratchFolder folder;
  DiskStore store(folder / "a/b");
  EXPECT_THAT([&] { store.get({1}); }, throws<StoreError>("not open"));
  store.open(1);
  const Keys keys = {std::numeric_limits<Key>::min(), -1, 0, std::numeric_limits<Key>::max()};
  store.put(keys, {"a", std::string(3, '\0'), "c", "d"});
  store.erase({0, 5});
  EXPECT_EQ(store.get(keys), (Store::Values{"a", std::string(3, '\0'), "", "d"}));
  const Store::Cursor cursor = store.scan();
  store.clear();
  EXPECT_EQ(cursor().keys, (Keys{keys[0], -1, keys[3]}));
  EXPECT_TRUE(cursor().keys.empty());
  EXPECT_TRUE(store.scan()().keys.empty());
}

TEST(DiskStore, RefusesOthersFoldersAndLeavesThemAsTheyAre) {
  const ScratchFolder folder;
  const std::string path = folder / "store";
  {
    Table first = table_in(path);
    put(first, sequence(0, 100));
    EXPECT_THAT([&] { table_in(path, {1 << 20, true}); }, throws<StoreError>("in use"));
    EXPECT_EQ(everything_in(first).size(), 100U);
  }
  const auto left = files_in(path);
  EXPECT_THAT([&] { table_in(path); }, throws<StoreError>("belongs to another table"));
  EXPECT_EQ(files_in(path), left);
  EXPECT_EQ(table_in(path, {1 << 20, true}).table.size(), 0U);

  std::ofstream(path + "/notes.txt") << "mine";
  const auto with_notes = files_in(path);
  EXPECT_THAT([&] { table_in(path, {1 << 20, true}); }, throws<StoreError>("holds notes.txt"));
  EXPECT_THAT([&] { table_in(path + "/notes.txt"); }, throws<StoreError>("notes.txt: "));
  EXPECT_EQ(files_in(path), with_notes);
}

}  // namespace
}  // namespace emberkv::testing
