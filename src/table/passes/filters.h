// The library's own tests for a sweep, and for the keys in a store.
#pragma once

#include "emberkv/arguments.h"
#include "emberkv/detail/table/sweep.h"
#include "src/store/stored_entries.h"

namespace emberkv::detail {

struct MatchesFilter : Filter {
  EMBERKV_SHARED bool operator()(const Root& root, RowNumber row) const {
    return matches(root.pool.keys[row], root.pool.scores[row]);
  }

  bool operator()(const StoredEntry& entry, const Pool& /*pool*/) const {
    return matches(entry.key, entry.score);
  }

  EMBERKV_SHARED bool matches(Key key, Score score) const {
    return score >= min_score && score <= max_score && key >= min_key && key <= max_key &&
           (key & key_mask) == key_pattern;
  }
};

struct OlderThan {
  EMBERKV_SHARED bool operator()(const Root& root, RowNumber row) const {
    return root.pool.age(row, root.pool.scores[row]) > age;
  }

  bool operator()(const StoredEntry& entry, const Pool& pool) const {
    return pool.age_of(entry.score, entry.epoch) > age;
  }

  uint64_t age;
};

}  // namespace emberkv::detail
