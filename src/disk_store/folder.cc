#include "src/disk_store/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "emberkv/store.h"

namespace emberkv::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMarkName = "emberkv-store";
constexpr const char* kDatabasePrefix = "rocksdb-";

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

}  // namespace

StoreFolder::StoreFolder(const std::string& path, std::uint64_t owner, bool overwrite)
    : path_(path) {
  if (path.empty() || path[0] == '~' || path.find("://") != std::string::npos ||
      path.find('\0') != std::string::npos) {
    throw InvalidArgument("DiskStore: the path \"" + path +
                          "\" must name a local folder, with any ~ expanded");
  }
  try {
    path_ = fs::absolute(path_);
    take("The store of the EmberKV table " + std::to_string(owner) + "\n", overwrite);
  } catch (const std::system_error& error) {
    unlock();
    refuse(error.code().message());
  } catch (...) {
    unlock();
    throw;
  }
}

StoreFolder::~StoreFolder() { unlock(); }

void StoreFolder::take(const std::string& mark, bool overwrite) {
  fs::create_directories(path_);
  const bool is_marked = fs::exists(path_ / kMarkName);
  std::vector<fs::path> databases;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    if (is_marked && name.rfind(kDatabasePrefix, 0) == 0) {
      databases.push_back(entry.path());
    } else if (name != kMarkName && name != "lost+found") {
      refuse("it holds " + name +
             ", which no DiskStore made. Give the store a new or empty folder");
    }
  }

  file_ = checked(open((path_ / kMarkName).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  const int locked = flock(file_, LOCK_EX | LOCK_NB);
  if (locked < 0 && errno == EWOULDBLOCK)
    refuse(
        "it is in use by another table. Give each table a folder of its own, or first delete the "
        "other table and all that refers to it");
  checked(locked);

  std::string found(2 * mark.size(), '\0');
  found.resize(checked(pread(file_, found.data(), found.size(), 0)));
  if (!found.empty() && found != mark && !overwrite) {
    refuse(
        "it belongs to another table. To resume that one, give this store to the `load` of a "
        "checkpoint that it has saved. A table that is made first and loaded afterwards, as by "
        "load_from or load_state_dict, is another table: delete the folder or set the store's "
        "`overwrite`, which discards what is here");
  }
  checked(ftruncate(file_, 0));
  checked(pwrite(file_, mark.data(), mark.size(), 0));
  for (const fs::path& database : databases) fs::remove_all(database);
}

fs::path StoreFolder::new_database_path() const {
  // RocksDB locks a path for the whole process, even once someone has deleted the folder.
  static std::atomic<std::uint64_t> made = 0;
  return path_ / (kDatabasePrefix + std::to_string(made++));
}

void StoreFolder::unlock() noexcept {
  if (file_ >= 0) close(std::exchange(file_, -1));
}

void StoreFolder::refuse(const std::string& cause) const {
  throw StoreError(path_.string() + ": " + cause);
}

}  // namespace emberkv::detail
