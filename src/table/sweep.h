// One pass over row numbers that tests each key, for counting, exporting or erasing by predicate.
#pragma once

#include "emberkv/arguments.h"
#include "src/backend/backend.h"
#include "src/table/state.h"

namespace emberkv::detail {

/// The rows to test, and what to do about those that match.
struct Sweep {
  /// The device supplies the capacity, in case a captured sweep is replayed after growth.
  static Sweep whole_table(State* state, size_t capacity) {
    return {state, Extent(capacity, &state->pool.capacity)};
  }

  State* state;
  Extent rows;
  size_t first_row = 0;

  uint64_t* count = nullptr;  // Add them up.
  uint8_t* flags = nullptr;   // Flag each, counting from `first_row`.
  bool mark = false;          // Mark each for removal, unless it is pinned.
};

template <class Test>
struct SweepRow {
  EMBERKV_SHARED bool operator()(size_t i) const {
    const Pool& pool = sweep.state->pool;
    const auto row = static_cast<RowNumber>(sweep.first_row + i);
    const bool matches =
        sweep.first_row + i < pool.capacity && pool.in_use(row) && test(*sweep.state, row);
    if (sweep.flags != nullptr) sweep.flags[i] = matches ? 1 : 0;
    if (sweep.mark && matches && pool.holds[row] == 0) pool.holds[row] = Pool::kMarked;
    return matches;
  }

  Sweep sweep;
  Test test;
};

/// test(state, row) is called once for each row that has a key.
template <class Passes, class Test>
void run_sweep(const Passes& passes, const Sweep& sweep, const Test& test) {
  passes.count(sweep.rows, SweepRow<Test>{sweep, test}, Tally{sweep.count});
}

struct MatchesFilter : Filter {
  EMBERKV_SHARED bool operator()(const State& state, RowNumber row) const {
    const Key key = state.pool.keys[row];
    const Score score = state.pool.scores[row];
    return score >= min_score && score <= max_score && key >= min_key && key <= max_key &&
           (key & key_mask) == key_pattern;
  }
};

struct OlderThan {
  EMBERKV_SHARED bool operator()(const State& state, RowNumber row) const {
    return state.pool.age(row) > age;
  }

  uint64_t age;
};

}  // namespace emberkv::detail
