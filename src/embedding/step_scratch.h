// The scratch of a call on features. All of it is taken before the call's first write.
#pragma once

#include <algorithm>

#include "src/embedding/place_ids.h"

namespace emberkv::detail {

inline bool sorts(StepKind kind) {
  return kind == StepKind::kForward || kind == StepKind::kDeferredUpdate;
}

struct StepScratch {
  /// The record goes on the tape if there is one.
  static StepScratch lay_out(Arena& arena, const Lineup& lineup, StepKind kind, Tape tape,
                             size_t widest_dim, size_t temporary_bytes) {
    const size_t n = lineup.size();
    StepScratch scratch{{Step(arena, lineup)}};
    Upsert& upsert = scratch.upsert;
    Arena on_tape(static_cast<std::byte*>(tape.memory));
    upsert.record = Record(tape.memory != nullptr ? on_tape : arena, n);
    if (kind != StepKind::kBackward) upsert.tables = arena.take<uint32_t>(n);
    if (sorts(kind)) {
      scratch.search = LeaderSearch(upsert.record.runs, arena);
      scratch.temporary = {arena.take<std::byte>(temporary_bytes), temporary_bytes};
    }
    if (kind == StepKind::kForward) {
      upsert.scores = arena.take<Score>(n);
      upsert.groups.leaders = scratch.search.leaders;
      upsert.groups.occurrences = arena.take<uint32_t>(n);
      upsert.rows = arena.take<RowNumber>(n);
      upsert.outcomes = arena.take<Outcome>(n);
      upsert.admission = AdmissionScratch(arena, n);
    }
    if (kind == StepKind::kLookup || kind == StepKind::kForward) {
      upsert.addresses = arena.take<const std::byte*>(n);
    } else {
      upsert.terms = arena.take<Term>(n);
      scratch.blocks = arena.take<std::byte>(SumTree::bytes(n, widest_dim * sizeof(float)));
    }
    return scratch;
  }

  Upsert upsert;  // For any call but a forward, only its Step is filled in.
  LeaderSearch search = {};
  Temporary temporary = {};
  std::byte* blocks = nullptr;
};

}  // namespace emberkv::detail
