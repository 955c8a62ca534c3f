#pragma once

#include <algorithm>

#include "emberkv/detail/embedding_core.h"
#include "emberkv/detail/table/root.h"
#include "src/backend/backend.h"

namespace emberkv::detail {

/// Where a GPU, which cannot throw, leaves word for the host: 1 + the number of a feature with bad
/// offsets, or one of these.
using Fault = uint32_t;
inline constexpr Fault kNoFault = 0;
inline constexpr Fault kWrongTape = ~Fault{0};
inline constexpr Fault kAbandoned = kWrongTape - 1;  // See Scatter::proceeds.

/// A table as a forward saw it. While its turnover stays the same, so do the rows that were found.
struct TableNote {
  static constexpr uint64_t kStale = ~uint64_t{0};
  static constexpr uint32_t kUncounted = ~uint32_t{0};

  uint64_t turnover;
  uint32_t capacity;
  uint32_t misses;  // Positions whose row is kNoRow.
};

/// What a forward leaves on its tape. The arrays that not every tape has come last.
struct Record {
  Record() = default;
  Record(Arena& arena, size_t n, size_t columns, TapeContents contents)
      : note_count(static_cast<uint32_t>(std::max<size_t>(columns, 256))),
        checksum(arena.take<uint32_t>(1)),
        notes(arena.take<TableNote>(note_count)),
        starts(columns > 0 ? arena.take<uint32_t>(columns + 1) : nullptr),
        sources(columns > 0 ? arena.take<uint32_t>(columns) : nullptr),
        ids(arena.take<Key>(n)),
        output_rows(arena.take<uint32_t>(n)),
        rows(arena.take<RowNumber>(n)),
        factors(contents.factors ? arena.take<float>(n) : nullptr),
        scores(contents.scores ? arena.take<Score>(n) : nullptr),
        uses(contents.uses ? arena.take<uint32_t>(n) : nullptr) {
    if (contents.runs) runs = {arena.take<uint32_t>(n), arena.take<uint32_t>(n)};
  }

  /// Nothing else may be read unless this holds.
  EMBERKV_SHARED bool valid() const { return *checksum == fingerprint; }

  /// Shows that something was wrong with the forward. Memory that is no tape will not have this.
  EMBERKV_SHARED void invalidate() const { poke(checksum, ~fingerprint); }

  /// An invalidated record has been reported already.
  EMBERKV_SHARED void report_if_foreign(Fault* fault) const {
    if (!valid() && *checksum != ~fingerprint) poke(fault, kWrongTape);
  }

  EMBERKV_SHARED void note_table(size_t slice, const Root& root) const {
    if (slice >= note_count) return;
    const uint32_t capacity = root.pool.capacity;
    poke(&notes[slice].turnover, root.turnover());
    poke(&notes[slice].capacity, capacity);
  }

  /// A forward clears the note, and then adds its misses.
  EMBERKV_SHARED void clear_note(size_t slice, uint32_t misses = TableNote::kUncounted) const {
    if (slice < note_count) notes[slice] = {TableNote::kStale, 0, misses};
  }

  EMBERKV_SHARED void note_misses(size_t slice, uint32_t misses) const {
    if (slice < note_count && misses > 0) atomic_add(&notes[slice].misses, misses);
  }

  EMBERKV_SHARED uint32_t noted_misses(size_t slice) const {
    return slice < note_count ? notes[slice].misses : TableNote::kUncounted;
  }

  /// If the table is as the forward saw it, its capacity then; and else 0.
  EMBERKV_SHARED uint32_t fresh_capacity(size_t slice, const Root& root) const {
    if (slice >= note_count) return 0;
    return notes[slice].turnover == root.turnover() ? notes[slice].capacity : 0;
  }

  uint32_t fingerprint = 0;  // Of the call.
  uint32_t note_count = 0;   // A list with more tables than this has no notes on the rest.
  uint32_t* checksum = nullptr;
  TableNote* notes = nullptr;  // By slice.

  // By field, for a flat batch: its first position, and where its ids began in the batch.
  uint32_t* starts = nullptr;
  uint32_t* sources = nullptr;

  // By position. A row is that of the forward's time, and may be another id's by the update.
  Key* ids = nullptr;
  uint32_t* output_rows = nullptr;
  RowNumber* rows = nullptr;
  float* factors = nullptr;
  Score* scores = nullptr;
  uint32_t* uses = nullptr;  // How many occurrences it stands for.

  /// By entry: the positions of each slice, sorted so that those of one id form a run.
  Pairs<uint32_t> runs = {};
};

}  // namespace emberkv::detail
