#include "emberkv/disk_store.h"

#include <mutex>
#include <utility>

#include "src/disk_store/database.h"
#include "src/disk_store/folder.h"
#include "src/disk_store/forks.h"

namespace emberkv {

struct DiskStore::Opened {
  Opened(const std::string& path, std::uint64_t owner, const DiskStoreOptions& options)
      : folder(path, owner, options.overwrite),
        current(
            std::make_shared<detail::Database>(folder.new_database_path(), options.cache_bytes)) {}

  std::shared_ptr<detail::Database> database() {
    const std::scoped_lock lock(mutex);
    return current;
  }

  detail::StoreFolder folder;
  std::mutex mutex;
  std::shared_ptr<detail::Database> current;
};

DiskStore::DiskStore(std::string path, const DiskStoreOptions& options)
    : path_(std::move(path)), options_(options) {}

DiskStore::~DiskStore() = default;

void DiskStore::open(std::uint64_t owner) {
  detail::claim_rocksdb_threads();
  opened_ = std::make_unique<Opened>(path_, owner, options_);
}

void DiskStore::close() noexcept { opened_.reset(); }

DiskStore::Opened& DiskStore::opened() const {
  if (opened_ == nullptr) throw StoreError(path_ + ": the store is not open");
  return *opened_;
}

Store::Values DiskStore::get(const Keys& keys) { return opened().database()->get(keys); }
void DiskStore::put(const Keys& keys, const Values& values) {
  opened().database()->write(keys, &values);
}
void DiskStore::erase(const Keys& keys) { opened().database()->write(keys, nullptr); }
Store::Cursor DiskStore::scan() { return detail::Database::scan(opened().database()); }

/// A new database takes the old one's place, which goes once no cursor is reading it.
void DiskStore::clear() {
  Opened& own = opened();
  auto fresh =
      std::make_shared<detail::Database>(own.folder.new_database_path(), options_.cache_bytes);
  const std::scoped_lock lock(own.mutex);
  std::exchange(own.current, std::move(fresh))->discard();
}

}  // namespace emberkv
