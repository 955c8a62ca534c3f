// A Store in a local folder, on RocksDB. Depend on //:disk_store.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "emberkv/store.h"

namespace emberkv {

struct DiskStoreOptions {
  /// Host memory for RocksDB's indexes and filters, and for rows that were read lately. A read
  /// takes one access to the disk while they fit: docs/store.md says how large they are.
  std::size_t cache_bytes = std::size_t{1} << 30;

  /// Lets a table take a folder that another table has left, and discard what is in it. A folder
  /// that is in use, or that no DiskStore made, is still refused.
  bool overwrite = false;
};

/// The folder is scratch space: only a checkpoint carries the keys from one run to the next.
///
/// The table's constructor makes the folder and locks it. It throws StoreError, and changes
/// nothing, if the folder is in use, belongs to another table, or holds anything else. A table
/// that is loaded from a checkpoint may take the folder of the table that saved it, and empties it.
class DiskStore final : public Store {
 public:
  explicit DiskStore(std::string path, const DiskStoreOptions& options = {});
  ~DiskStore() override;

  Values get(const Keys& keys) override;
  void put(const Keys& keys, const Values& values) override;
  void erase(const Keys& keys) override;
  Cursor scan() override;
  void clear() override;
  void open(std::uint64_t owner) override;
  void close() noexcept override;

 private:
  struct Opened;
  Opened& opened() const;

  std::string path_;
  DiskStoreOptions options_;
  std::unique_ptr<Opened> opened_;
};

}  // namespace emberkv
