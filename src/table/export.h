// Copies out the keys, scores and rows of a list of row numbers.
#pragma once

#include "emberkv/arguments.h"
#include "src/rows/copy.h"
#include "src/table/state.h"

namespace emberkv::detail {

/// The rows that a sweep of a page selected.
struct SelectedRows {
  EMBERKV_SHARED uint32_t size(const State& /*state*/) const { return *count; }
  EMBERKV_SHARED RowNumber at(const State& /*state*/, size_t j) const {
    return static_cast<RowNumber>(first_row + offsets[j]);
  }

  size_t first_row;
  const uint32_t* offsets;
  const uint32_t* count;
};

/// The rows that this call just freed, which still hold what they held.
struct FreedRows {
  EMBERKV_SHARED static uint32_t size(const State& state) { return state.just_freed; }
  EMBERKV_SHARED static RowNumber at(const State& state, size_t j) {
    return state.pool.next_free(state.just_freed - 1 - j);
  }
};

template <class List>
struct ExportEntry {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    if (j == 0) *out.count = list.size(*state);
    if (j >= list.size(*state)) return {};
    const RowNumber row = list.at(*state, j);
    out.keys[j] = state->pool.keys[row];
    if (out.scores != nullptr) out.scores[j] = state->pool.scores[row];
    if (out.rows == nullptr) return {};
    return {static_cast<std::byte*>(out.rows) + j * state->rows.row_bytes,
            state->rows.address(row)};
  }

  const State* state;
  List list;
  Entries<void> out;
};

/// The list has at most `most` rows, and `most` is not 0.
template <class Queue, class List>
void export_entries(const Queue& queue, const State* state, size_t row_bytes, const List& list,
                    size_t most, const Entries<void>& out) {
  copy_rows<Direction::kOutOfTable>(queue, most, RowShape(row_bytes, out.rows),
                                    ExportEntry<List>{state, list, out});
}

}  // namespace emberkv::detail
