#pragma once

#include "src/index/index.h"
#include "src/pool/pool.h"
#include "src/rows/rows.h"

namespace emberkv::detail {

struct Counters {
  uint64_t hits;
  uint64_t misses;
  uint64_t inserts;
  uint64_t evictions;
  uint64_t refusals;
};

/// The root of a table, in the table's own memory. Passes reach everything through it, and its
/// address never changes, so a captured graph or a DeviceView stays valid when the table grows.
struct State {
  Index index;
  Rows rows;
  Pool pool;

  /// How many rows the latest call freed. They are the top of the pool's free stack.
  uint32_t just_freed;

  alignas(128) Counters counters;  // Atomics hit these, so they keep off the lines above.
};

}  // namespace emberkv::detail
