#include "src/disk_store/database.h"

#include <endian.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <utility>
#include <vector>

namespace emberkv::detail {
namespace {

// No log, no compression and no flush at the end: the folder is scratch space, and rows are noise.
// Filters and indexes come in small partitions through the cache, which is how memory stays
// bounded.
constexpr const char* kOptions =
    "create_if_missing=true; compression=kNoCompression; avoid_flush_during_shutdown=true;"
    "write_buffer_size=64M; max_write_buffer_number=4; memtable_whole_key_filtering=true;"
    "memtable_prefix_bloom_size_ratio=0.02; max_background_jobs=8; max_subcompactions=4;"
    "target_file_size_base=256M; max_bytes_for_level_base=512M; "
    "level0_file_num_compaction_trigger=8;"
    "level_compaction_dynamic_level_bytes=true; compaction_readahead_size=2M; max_open_files=512;"
    "stats_dump_period_sec=0; info_log_level=WARN_LEVEL;";
constexpr const char* kTableOptions =
    "block_size=4K; block_align=true; filter_policy=bloomfilter:12:false; partition_filters=true;"
    "index_type=kTwoLevelIndexSearch; cache_index_and_filter_blocks=true;";

constexpr std::size_t kMostReaders = 64;    // A fast disk needs so many reads in flight.
constexpr std::size_t kMostKeysATurn = 32;  // RocksDB looks up so many together.
constexpr std::size_t kPageBytes = std::size_t{1} << 20;

/// A key's bytes sort as the key does, so that a sorted batch is written in order.
class EncodedKey {
 public:
  explicit EncodedKey(Key key) : word_(htobe64(static_cast<std::uint64_t>(key) ^ kSign)) {}

  static Key decode(const char* bytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes, sizeof(word));
    return static_cast<Key>(be64toh(word) ^ kSign);
  }

  const char* data() const { return reinterpret_cast<const char*>(&word_); }

 private:
  static constexpr std::uint64_t kSign = std::uint64_t{1} << 63;

  std::uint64_t word_;
};

}  // namespace

template <class Call>
void Database::checked(const Call& call) const {
  char* error = nullptr;
  call(&error);
  if (error == nullptr) return;
  const std::unique_ptr<char, void (*)(void*)> owned(error, rocksdb_free);
  throw StoreError(path_.parent_path().string() + ": " + error);
}

Database::Database(std::filesystem::path path, std::size_t cache_bytes) : path_(std::move(path)) {
  rocksdb_writeoptions_disable_WAL(writing_.get(), 1);
  rocksdb_readoptions_set_fill_cache(scanning_.get(), 0);
  rocksdb_readoptions_set_readahead_size(scanning_.get(), kPageBytes);
  try {
    open(cache_bytes, true);
  } catch (const StoreError&) {
    open(cache_bytes, false);  // Not every file system can pass by the page cache.
  }
}

Database::~Database() {
  family_.reset();
  database_.reset();
  std::error_code ignored;
  if (discarded_) std::filesystem::remove_all(path_, ignored);
}

void Database::open(std::size_t cache_bytes, bool direct) {
  const std::string flag = direct ? "true;" : "false;";
  const std::string text =
      kOptions + ("use_direct_reads=" + flag) + "use_direct_io_for_flush_and_compaction=" + flag +
      "block_based_table_factory={" + kTableOptions +
      "block_cache={capacity=" + std::to_string(cache_bytes) + "; high_pri_pool_ratio=0.9}}";
  const Owned<rocksdb_options_t> defaults(rocksdb_options_create(), rocksdb_options_destroy);
  const Owned<rocksdb_options_t> options(rocksdb_options_create(), rocksdb_options_destroy);
  checked([&](char** error) {
    rocksdb_get_options_from_string(defaults.get(), text.c_str(), options.get(), error);
  });
  checked([&](char** error) {
    const char* name = "default";
    const rocksdb_options_t* of_family = options.get();
    rocksdb_column_family_handle_t* family = nullptr;
    database_.reset(rocksdb_open_column_families(options.get(), path_.c_str(), 1, &name, &of_family,
                                                 &family, error));
    family_.reset(family);
  });
}

Store::Values Database::get(const Store::Keys& keys) const {
  Store::Values values(keys.size());
  const std::size_t turn = std::clamp<std::size_t>(keys.size() / kMostReaders, 4, kMostKeysATurn);
  std::atomic<std::size_t> next = 0;
  const auto read = [&] {
    for (std::size_t first = 0; (first = next.fetch_add(turn)) < keys.size();) {
      get(&keys[first], std::min(turn, keys.size() - first), &values[first]);
    }
  };
  // Keys that need no disk are soon done, and then it starts no more threads.
  std::vector<std::future<void>> readers;
  while (readers.size() < kMostReaders &&
         std::max<std::size_t>(next, readers.size() * turn) + turn < keys.size()) {
    readers.push_back(std::async(std::launch::async | std::launch::deferred, read));
  }
  read();
  for (std::future<void>& reader : readers) reader.get();
  return values;
}

void Database::get(const Key* keys, std::size_t n, std::string* values) const {
  const std::vector<EncodedKey> encoded(keys, keys + n);
  std::array<const char*, kMostKeysATurn> addresses{};
  std::array<std::size_t, kMostKeysATurn> sizes{};
  for (std::size_t i = 0; i < n; ++i) addresses[i] = encoded[i].data();
  sizes.fill(sizeof(Key));
  std::array<rocksdb_pinnableslice_t*, kMostKeysATurn> found{};
  std::array<char*, kMostKeysATurn> errors{};
  rocksdb_batched_multi_get_cf(database_.get(), reading_.get(), family_.get(), n, addresses.data(),
                               sizes.data(), found.data(), errors.data(),
                               std::is_sorted(keys, keys + n));

  checked([&](char** error) {
    for (std::size_t i = 0; i < n; ++i) {
      if (errors[i] != nullptr) rocksdb_free(std::exchange(*error, errors[i]));
      if (found[i] == nullptr) continue;
      const Owned<rocksdb_pinnableslice_t> slice(found[i], rocksdb_pinnableslice_destroy);
      const char* value = rocksdb_pinnableslice_value(slice.get(), &sizes[i]);
      values[i].assign(value, sizes[i]);
    }
  });
}

void Database::write(const Store::Keys& keys, const Store::Values* values) const {
  const Owned<rocksdb_writebatch_t> batch(rocksdb_writebatch_create(), rocksdb_writebatch_destroy);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const EncodedKey key(keys[i]);
    if (values == nullptr) {
      rocksdb_writebatch_delete(batch.get(), key.data(), sizeof(Key));
    } else {
      rocksdb_writebatch_put(batch.get(), key.data(), sizeof(Key), values->at(i).data(),
                             values->at(i).size());
    }
  }
  checked(
      [&](char** error) { rocksdb_write(database_.get(), writing_.get(), batch.get(), error); });
}

Store::Cursor Database::scan(const std::shared_ptr<const Database>& database) {
  rocksdb_iterator_t* made =
      rocksdb_create_iterator(database->database_.get(), database->scanning_.get());
  // The deleter holds the database, which must outlive its iterators.
  const std::shared_ptr<rocksdb_iterator_t> iterator(
      made, [database](auto* used) { rocksdb_iter_destroy(used); });
  rocksdb_iter_seek_to_first(made);
  return [iterator, database = database.get()] {
    rocksdb_iterator_t* at = iterator.get();
    Store::Page page;
    for (std::size_t bytes = 0, size = 0; bytes < kPageBytes && rocksdb_iter_valid(at) != 0;
         rocksdb_iter_next(at)) {
      page.keys.push_back(EncodedKey::decode(rocksdb_iter_key(at, &size)));
      const char* value = rocksdb_iter_value(at, &size);
      page.values.emplace_back(value, size);
      bytes += size;
    }
    database->checked([&](char** error) { rocksdb_iter_get_error(at, error); });
    return page;
  };
}

}  // namespace emberkv::detail
