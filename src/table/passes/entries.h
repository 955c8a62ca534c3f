// Copies whole entries out of a table and back in: for its store, and for checkpoints.
#pragma once

#include "emberkv/detail/table/root.h"
#include "src/rows/copy.h"
#include "src/store/columns.h"

namespace emberkv::detail {

/// The row numbers first + offsets[j] or, without offsets, first + j.
struct RowList {
  EMBERKV_SHARED RowNumber operator[](size_t j) const {
    return static_cast<RowNumber>(first + (offsets != nullptr ? offsets[j] : j));
  }

  size_t first;
  const uint32_t* offsets;
};

struct EntryTransfer {
  Root* root;
  RowList list;
  Columns columns;
  size_t at;  // In the columns.
};

/// Writes an entry's small columns, and plans the copy of its row. A free row has only its `pins`,
/// which are Pool::kFree.
struct ReadEntry : EntryTransfer {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    const Pool& pool = root->pool;
    const RowNumber row = list[j];
    const size_t i = at + j;
    columns.numbers[i] = row;
    columns.pins[i] = pool.holds[row];
    if (!pool.in_use(row)) return {};
    columns.keys[i] = pool.keys[row];
    columns.scores[i] = pool.scores[row];
    if (columns.epochs != nullptr) columns.epochs[i] = pool.epochs[row];
    return {columns.rows + i * root->rows.row_bytes, root->rows.address(row)};
  }
};

struct ReadState : EntryTransfer {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    const Rows& rows = root->rows;
    if (!root->pool.in_use(list[j])) return {};
    return {columns.state + (at + j) * rows.state_bytes, rows.state_of(list[j])};
  }
};

template <class Queue>
void read_entries(const Queue& queue, const RowLayout& layout, const EntryTransfer& transfer,
                  size_t n) {
  const Columns& to = transfer.columns;
  copy_rows<Direction::kOutOfTable>(queue, n, RowShape(layout.row_bytes, to.rows),
                                    ReadEntry{transfer});
  if (layout.state_bytes == 0 || to.state == nullptr) return;
  copy_rows<Direction::kOutOfTable>(queue, n, RowShape(layout.state_bytes, to.state),
                                    ReadState{transfer});
}

/// Plans the copy of an entry's row or state into the table, and links its key if that is new.
struct WriteEntry {
  EMBERKV_SHARED CopyJob operator()(size_t i) const {
    const Outcome outcome = outcomes != nullptr ? outcomes[i] : Outcome::kInserted;
    if (outcome != Outcome::kInserted && outcome != Outcome::kFound) return {};
    const Rows& table = root->rows;
    std::byte* row = table.address(rows[i]);
    if (part == Part::kState) {
      return {table.state_of(rows[i], row),
              entries.state != nullptr ? entries.state + i * table.state_bytes : nullptr};
    }
    if (outcome == Outcome::kInserted) link_row(root->index, root->pool, entries.keys[i], rows[i]);
    return {row, entries.rows + i * table.row_bytes};
  }

  void prefetch(size_t i) const {
    if (part == Part::kRow) root->index.prefetch(entries.keys[i]);
  }

  Root* root;
  Columns entries;
  const RowNumber* rows;    // The pool lists each under its key already.
  const Outcome* outcomes;  // If null, all are new.
  enum class Part { kRow, kState } part = Part::kRow;
};

template <class Queue>
void write_entries(const Queue& queue, const RowLayout& layout, WriteEntry pass) {
  const Columns& from = pass.entries;
  copy_rows<Direction::kIntoTable>(queue, from.size, RowShape(layout.row_bytes, from.rows), pass);
  if (layout.state_bytes == 0) return;
  pass.part = WriteEntry::Part::kState;
  copy_rows<Direction::kIntoTable>(queue, from.size, RowShape(layout.state_bytes, from.state),
                                   pass);
}

}  // namespace emberkv::detail
