// The scratch of a call on features. All of it is taken before the call's first write.
#pragma once

#include <algorithm>

#include "src/embedding/tiers.h"
#include "src/embedding/update.h"

namespace emberkv::detail {

inline bool sorts(StepKind kind) {
  return kind == StepKind::kForward || kind == StepKind::kDeferredUpdate;
}

struct StepScratch {
  /// The record goes on the tape if there is one.
  template <class Queue>
  static StepScratch lay_out(Arena& arena, const Lineup& lineup, StepKind kind, Tape tape,
                             size_t widest_dim, const TieredTables& tiered) {
    const size_t n = lineup.size();
    StepScratch scratch{{Step(arena, lineup)}};
    Upsert& upsert = scratch.upsert;
    Arena on_tape(static_cast<std::byte*>(tape.memory));
    upsert.record = Record(tape.memory != nullptr ? on_tape : arena, n);
    if (kind != StepKind::kBackward) upsert.tables = arena.take<uint32_t>(n);
    if (kind == StepKind::kPrefetch) {
      scratch.rebalance.wanting = arena.take<RowNumber>(n);
      return scratch;
    }
    if (sorts(kind)) {
      scratch.search = LeaderSearch(upsert.record.runs, arena);
      scratch.for_grouping =
          Temporary::take(arena, std::max(Queue::sort_ranks_bytes(n), Queue::select_bytes(n)));
    }
    if (kind == StepKind::kForward) {
      upsert.scores = arena.take<Score>(n);
      upsert.groups.leaders = scratch.search.leaders;
      upsert.groups.occurrences = arena.take<uint32_t>(n);
      upsert.rows = arena.take<RowNumber>(n);
      upsert.outcomes = arena.take<Outcome>(n);
      upsert.admission = AdmissionScratch(arena, n);
      if (tiered.possible) scratch.rebalance = RebalanceScratch(arena, n);
    }
    if (kind == StepKind::kLookup || kind == StepKind::kForward) {
      upsert.addresses = arena.take<const std::byte*>(n);
      scratch.staging = arena.take<std::byte>(n * StageRow::pitch_for(tiered.rows));
    } else {
      upsert.terms = arena.take<Term>(n);
      scratch.blocks = arena.take<std::byte>(SumTree::bytes(n, widest_dim * sizeof(float)));
    }
    constexpr size_t kJobBytes =
        std::max({sizeof(Transfer), sizeof(StartRow::Job), sizeof(PlanUpdate::Job)});
    if (tiered.possible) {
      scratch.jobs = JobList(arena, whole_hands(n), kJobBytes);
      scratch.for_jobs = Temporary::take(arena, Queue::temporary_bytes(whole_hands(n)));
    }
    return scratch;
  }

  Upsert upsert;  // For any call but a forward, all but its Step is null.
  LeaderSearch search = {};
  Temporary for_grouping = {};
  std::byte* blocks = nullptr;

  // For tables with two tiers.
  JobList jobs = {};
  Temporary for_jobs = {};
  RebalanceScratch rebalance = {};
  std::byte* staging = nullptr;
};

}  // namespace emberkv::detail
