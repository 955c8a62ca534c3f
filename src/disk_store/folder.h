// A DiskStore's folder. It has a file that names its owner, and RocksDB's folders:
//
//   PATH/emberkv-store
//   PATH/rocksdb-0/
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "src/backend/cpu/after_fork.h"

namespace emberkv::detail {

/// Holds the folder's lock for as long as it lives.
class StoreFolder {
 public:
  /// Leaves it without a database, or else throws StoreError and leaves it as it was.
  StoreFolder(const std::string& path, std::uint64_t owner, bool overwrite);
  ~StoreFolder();

  /// Another each time.
  std::filesystem::path new_database_path() const;

 private:
  void take(const std::string& mark, bool overwrite);
  void unlock() noexcept;
  [[noreturn]] void refuse(const std::string& cause) const;

  std::filesystem::path path_;
  int file_ = -1;
  AfterFork after_fork_{[this] { unlock(); }};  // Or a data loader's worker would keep the lock.
};

}  // namespace emberkv::detail
