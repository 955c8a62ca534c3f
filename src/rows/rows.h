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

struct Rows {
  EMBERKV_SHARED std::byte* address(RowNumber row) const {
    const Chunk chunk = row >= newest.first_row ? newest : older_chunk_of(row);
    return chunk.memory + size_t{row - chunk.first_row} * row_bytes;
  }

  EMBERKV_SHARED Chunk older_chunk_of(RowNumber row) const {
    uint32_t low = 0;
    for (uint32_t high = older_count; high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      if (row < older[middle].first_row) {
        high = middle;
      } else {
        low = middle;
      }
    }
    return older[low];
  }

  Chunk newest;
  Chunk* older;  // In order.
  uint32_t older_count;
  uint32_t row_bytes;
};

}  // namespace emberkv::detail
