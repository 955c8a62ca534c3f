// One RocksDB database. It uses RocksDB's C interface, which stays the same from version to
// version.
#pragma once

#include <rocksdb/c.h>

#include <atomic>
#include <filesystem>
#include <memory>

#include "emberkv/store.h"

namespace emberkv::detail {

/// Any thread may call it. Every failure is a StoreError that names the folder.
class Database {
 public:
  Database(std::filesystem::path path, std::size_t cache_bytes);
  ~Database();

  Store::Values get(const Store::Keys& keys) const;

  /// Without values, it erases the keys.
  void write(const Store::Keys& keys, const Store::Values* values) const;

  static Store::Cursor scan(const std::shared_ptr<const Database>& database);

  /// Its files go when it does.
  void discard() { discarded_ = true; }

 private:
  template <class T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;

  void open(std::size_t cache_bytes, bool direct);
  void get(const Key* keys, std::size_t n, std::string* values) const;

  /// Runs call(&error), and throws if that sets the error.
  template <class Call>
  void checked(const Call& call) const;

  std::filesystem::path path_;
  Owned<rocksdb_t> database_{nullptr, rocksdb_close};
  Owned<rocksdb_column_family_handle_t> family_{nullptr, rocksdb_column_family_handle_destroy};
  Owned<rocksdb_readoptions_t> reading_{rocksdb_readoptions_create(), rocksdb_readoptions_destroy};
  Owned<rocksdb_readoptions_t> scanning_{rocksdb_readoptions_create(), rocksdb_readoptions_destroy};
  Owned<rocksdb_writeoptions_t> writing_{rocksdb_writeoptions_create(),
                                         rocksdb_writeoptions_destroy};
  std::atomic<bool> discarded_ = false;
};

}  // namespace emberkv::detail
