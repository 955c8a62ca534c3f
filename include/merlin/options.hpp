// What is chosen when a table with HierarchicalKV's interface is made.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nv::merlin {

/// What a score means. A full table evicts low scores first.
struct EvictStrategy {
  enum EvictStrategyEnum {
    kLru = 0,         ///< The GPU's timer at the last use, in nanoseconds. Calls take no scores.
    kLfu = 1,         ///< The sum of the scores that calls gave. It never decays.
    kEpochLru = 2,    ///< The epoch in the high 32 bits, the timer / 2^20 in the low 32.
    kEpochLfu = 3,    ///< The epoch in the high 32 bits, the sum in the low 32.
    kCustomized = 4,  ///< The score that the last call gave.
  };
};

/// The epoch of a table that has none yet.
inline constexpr std::uint64_t IGNORED_GLOBAL_EPOCH = ~std::uint64_t{0};

enum class TableMode { kThroughput = 0, kMemory = 1 };

struct MemoryPoolOptions {
  std::size_t max_stock = 4;
  std::size_t max_pending = 16;
};

struct HashTableOptions {
  /// Rounded up: to whole buckets if the table cannot double, and else to a power of two.
  std::size_t init_capacity = 0;

  /// The table doubles as long as that stays within this.
  std::size_t max_capacity = 0;

  /// The most bytes of rows to keep in GPU memory. The rest live in pinned host memory. If all
  /// rows fit, their padding may go beyond it.
  std::size_t max_hbm_for_vectors = 0;

  /// A power of two, at least 8. It only rounds the capacity.
  std::size_t max_bucket_size = 128;

  std::size_t dim = 64;

  /// The table doubles before a batch that, if all its keys were new, would fill it beyond this.
  float max_load_factor = 0.5F;

  int block_size = 128;      ///< No effect.
  int io_block_size = 1024;  ///< No effect.

  /// The GPU, which init() makes current; -1 means the current one.
  int device_id = -1;

  // The rest have no effect.
  bool io_by_cpu = false;
  bool use_constant_memory = false;
  int reserved_key_start_bit = 0;
  std::size_t num_of_buckets_per_alloc = 1;
  bool api_lock = true;
  TableMode table_mode = TableMode::kThroughput;
  MemoryPoolOptions device_memory_pool = {};
  MemoryPoolOptions host_memory_pool = {};
};

}  // namespace nv::merlin
