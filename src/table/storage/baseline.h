// What a table held when it was last saved, under Options::track_changes.
//
// A delta is found by comparing the table with this, and not by marking rows as they are written.
// So tracking costs the calls nothing, and it also sees writes through addresses, views and graphs.
#pragma once

#include "emberkv/detail/backend/portable.h"
#include "emberkv/types.h"

namespace emberkv::detail {

/// One row number's past.
struct SavedRow {
  /// As in an empty table.
  EMBERKV_SHARED static SavedRow unused(RowNumber row) { return {0, 0, 0, row, false, false}; }

  Key key;
  Score score;
  uint64_t fingerprint;  // Of the row, its state, its pins and its epoch.
  RowNumber free_row;    // What the free stack had at this position; kNoRow below its top.
  bool in_use;
  bool changed;  // Scratch for a save.
};

}  // namespace emberkv::detail
