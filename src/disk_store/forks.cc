#include "src/disk_store/forks.h"

#include <rocksdb/c.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "emberkv/store.h"

namespace emberkv::detail {
namespace {

pid_t first_user();

/// RocksDB's own exit handler joins its threads, which would crash a child.
void exit_if_forked(int status, void* /*unused*/) {
  if (getpid() == first_user()) return;
  std::fflush(nullptr);
  std::_Exit(status);
}

pid_t first_user() {
  static const pid_t process = [] {
    rocksdb_env_destroy(
        rocksdb_create_default_env());  // Registers that handler, to run after ours.
    on_exit(exit_if_forked, nullptr);
    return getpid();
  }();
  return process;
}

}  // namespace

void claim_rocksdb_threads() {
  if (getpid() == first_user()) return;
  throw StoreError(
      "a DiskStore cannot be opened in a process that was forked after its parent had opened one. "
      "Fork earlier, or start the process with \"spawn\"");
}

}  // namespace emberkv::detail
