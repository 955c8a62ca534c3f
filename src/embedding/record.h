#pragma once

#include "emberkv/embedding_core.h"
#include "src/backend/backend.h"

namespace emberkv::detail {

/// Where a GPU, which cannot throw, leaves word for the host: 1 + the number of a feature with bad
/// offsets, or one of these.
using Fault = uint32_t;
inline constexpr Fault kNoFault = 0;
inline constexpr Fault kWrongTape = ~Fault{0};

/// What a forward leaves on its tape. The arrays that not every tape has come last.
struct Record {
  Record() = default;
  Record(Arena& arena, size_t n, size_t columns, TapeContents contents)
      : seal(arena.take<uint32_t>(1)),
        starts(columns > 0 ? arena.take<uint32_t>(columns + 1) : nullptr),
        sources(columns > 0 ? arena.take<uint32_t>(columns) : nullptr),
        ids(arena.take<Key>(n)),
        lines(arena.take<uint32_t>(n)),
        rows(arena.take<RowNumber>(n)),
        factors(contents.factors ? arena.take<float>(n) : nullptr),
        scores(contents.scores ? arena.take<Score>(n) : nullptr),
        uses(contents.uses ? arena.take<uint32_t>(n) : nullptr) {
    if (contents.runs) runs = {arena.take<uint32_t>(n), arena.take<uint32_t>(n)};
  }

  /// Nothing else may be read unless this holds.
  EMBERKV_SHARED bool sealed() const { return *seal == fingerprint; }

  /// Shows that something was wrong with the forward. Memory that is no tape will not have this.
  EMBERKV_SHARED void spoil() const { poke(seal, ~fingerprint); }

  /// A spoiled record has been reported already.
  EMBERKV_SHARED void report_if_foreign(Fault* fault) const {
    if (!sealed() && *seal != ~fingerprint) poke(fault, kWrongTape);
  }

  uint32_t fingerprint = 0;  // Of the call.
  uint32_t* seal = nullptr;

  // By field, for a flat batch: its first position, and where its ids began in the batch.
  uint32_t* starts = nullptr;
  uint32_t* sources = nullptr;

  // By position. A row is that of the forward's time, and may be another id's by the update.
  Key* ids = nullptr;
  uint32_t* lines = nullptr;
  RowNumber* rows = nullptr;
  float* factors = nullptr;
  Score* scores = nullptr;
  uint32_t* uses = nullptr;  // How many occurrences it stands for.

  /// By entry: the positions of each slice, sorted so that those of one id form a run.
  Pairs<uint32_t> runs = {};
};

}  // namespace emberkv::detail
