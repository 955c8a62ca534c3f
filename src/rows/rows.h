// Where each row's bytes are. Growth adds a chunk, so a row never moves.
#pragma once

#include "emberkv/types.h"
#include "src/backend/portable.h"

namespace emberkv::detail {

/// The rows from `first_row` up to the next chunk's.
struct Chunk {
  std::byte* memory;
  RowNumber first_row;
};

/// A row may be followed by *state*: bytes that calls on the table do not show, and that are zero
/// for a new key. Optimizers keep theirs there, so that it goes wherever the row goes.
struct RowLayout {
  RowLayout() = default;
  RowLayout(size_t row, size_t state)
      : row_bytes(static_cast<uint32_t>(row)),
        state_bytes(static_cast<uint32_t>(state)),
        state_offset(static_cast<uint32_t>(divide_up(row, 16) * 16)),
        stride(state == 0 ? row_bytes
                          : static_cast<uint32_t>(divide_up(state_offset + state, 32) * 32)) {}

  uint32_t row_bytes;
  uint32_t state_bytes;
  uint32_t state_offset;
  uint32_t stride;
};

struct Rows : RowLayout {
  EMBERKV_SHARED std::byte* address(RowNumber row) const {
    const Chunk chunk = row >= newest.first_row ? newest : older_chunk_of(row);
    return chunk.memory + size_t{row - chunk.first_row} * stride;
  }

  EMBERKV_SHARED Chunk older_chunk_of(RowNumber row) const {
    return older[last_not_above(older_count, row, [&](uint32_t c) { return older[c].first_row; })];
  }

  Chunk newest;
  Chunk* older;  // In order.
  uint32_t older_count;
};

}  // namespace emberkv::detail
