// RocksDB keeps threads for as long as the process lives, and a forked child has none of them.
#pragma once

namespace emberkv::detail {

/// Call it before each use of a new folder. Throws StoreError in a child whose parent has called
/// it, where writes would wait for those threads for ever. It also lets such a child exit.
void claim_rocksdb_threads();

}  // namespace emberkv::detail
