// What is chosen once, when a table is made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "emberkv/allocator.h"

namespace emberkv {

class Store;
namespace detail {
struct StoreOrigin;
}

/// Where a table keeps its data and runs its calls. A GPU table never falls back to the CPU.
enum class Device { kGpu, kCpu };

/// Returns how many GPUs a table can use: zero without a driver, or in a build without CUDA.
int gpu_count();

/// Throws DeviceError if the machine has GPUs but the driver or the cards are too old for this
/// build; otherwise it does nothing. When gpu_count() is 0, call it before you choose the CPU, so
/// that a broken installation does not go unnoticed.
void check_gpus();

/// What a key's score means, and so which keys a full table evicts.
///
/// A key is *used* by the inserting and updating calls that name it, and not by find, contains,
/// erase, pin, unpin or prefetch. The table's *clock* starts at 1 and advances after each such call
/// whose batch is not empty; a training step advances it even if the table's features have no ids.
/// The *epoch* is a number that you set with HashTable::set_epoch(). Under the LFU policies, a
/// new key's count includes the uses for which a full table has lately refused it.
enum class Policy {
  kLru,         ///< The clock at the key's last use.
  kLfu,         ///< How often the key was used, halved now and then: see Options::lfu_half_life.
  kEpochLru,    ///< The epoch of the last use in the high 32 bits, its clock in the low 32.
  kEpochLfu,    ///< The epoch of the last use in the high 32 bits, an unhalved count in the low 32.
  kCustom,      ///< What the caller gave in Batch::scores.
  kNoEviction,  ///< As kLru, but a full table refuses new keys.
};

/// A table's settings. `capacity` and `dim` are required. A table's constructor throws
/// InvalidArgument for a value that is out of range.
struct Options {
  /// How many keys the table holds. Any number from 1 to kMaxCapacity.
  std::size_t capacity = 0;

  /// The table grows up to this capacity before it evicts or refuses anything. It must be from
  /// `capacity` to kMaxCapacity, or 0 for a table that never grows. Each time, it doubles, or grows
  /// to what the batch needs if that is more.
  std::size_t max_capacity = 0;

  /// How many elements each row has: at least 1, and no more than fit in kMaxRowBytes.
  ///
  /// The table pads a row to a multiple of 32 bytes, because a GPU writes whole sectors of that
  /// size much faster, unless that would lengthen it by more than half. With optimizer state, it
  /// pads the row to a multiple of 16 bytes, appends the state, and pads the total to 32.
  std::size_t dim = 0;

  /// How scores are set, and so which keys a full table evicts.
  Policy policy = Policy::kLru;

  /// Where the table lives and works, and so where the buffers passed to it must be.
  Device device = Device::kGpu;

  /// The CUDA device number of a GPU table; -1 means the one that is current when it is made.
  int gpu = -1;

  /// The most threads that a call on a CPU table uses. 0 follows the process's limits: its cores,
  /// its container's quota and OMP_NUM_THREADS. It is never over 64. All tables share one pool.
  int threads = 0;

  /// Under kLfu, all counts halve after every `lfu_half_life * capacity` uses; 0 means never.
  std::size_t lfu_half_life = 16;

  /// For debugging: a write whose batch sets Batch::distinct waits for the GPU, and throws
  /// InvalidArgument if a key repeats. Such a write cannot be captured in a graph.
  bool check_distinct = false;

  /// Supplies all of the table's memory. Null means default_allocator().
  std::shared_ptr<Allocator> allocator = nullptr;

  /// Lets save_delta() tell what has changed since the last save, for 32 bytes a key.
  bool track_changes = false;

  /// The most bytes of rows, with their padding and optimizer state, to keep in GPU memory (HBM).
  /// The rest are in pinned host memory, and the table moves often used rows to the GPU: see
  /// docs/sizing.md. It may be 0. A growing table fills HBM first. Which rows are where may differ
  /// from run to run, and is not saved.
  std::size_t hbm_budget = kUnlimited;

  /// Seeds the hash of the keys, so that outsiders cannot choose keys that collide and slow the
  /// table. 0 draws a seed at random for each table, and for each load. No result depends on it.
  /// Any other value is saved in checkpoints. The hash is not cryptographic.
  std::uint64_t hash_seed = 0;

  /// Records the epoch of each key's last use, for 4 bytes a key. HashTable::set_epoch() and
  /// HashTable::expire() then work under every policy, and ages count epochs.
  bool track_age = false;

  /// Takes the keys that the table has no room for, and gives them back when a call names them. The
  /// table then loses and refuses nothing, but its calls wait: see store.h and docs/store.md.
  std::shared_ptr<Store> store = nullptr;

  /// Internal: set for a table that goes on from another which had a store.
  std::shared_ptr<const detail::StoreOrigin> store_origin = nullptr;
};

}  // namespace emberkv
