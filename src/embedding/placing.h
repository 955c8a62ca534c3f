// Gives each run its row. A step that uses its ids does so by an upsert (see src/table/upsert.h),
// in which each pass serves all tables at once.
#pragma once

#include "src/embedding/step.h"
#include "src/table/upsert.h"

namespace emberkv::detail {

/// The runs on their way into the tables. The arrays are by entry.
struct Upsert : Step {
  EMBERKV_SHARED Arrivals arrivals(const Slice& slice) const {
    const uint32_t first = slice.first;
    return {slice.size, new_ids + first,
            Uses{new_scores != nullptr ? new_scores + first : nullptr, occurrences + first},
            rows + first, outcomes + first};
  }

  /// The row that the forward found is seldom stale, and checking it costs less than a probe.
  EMBERKV_SHARED RowNumber row_now(uint32_t entry, Key id, const State& state) const {
    const Pool& pool = state.pool;
    const RowNumber row = record.runs.keys[entry];
    if (row < pool.capacity) {
      const bool in_use = pool.in_use(row);
      if (pool.keys[row] == id && in_use) return row;
    }
    return state.index.find(id);
  }

  Key* new_ids = nullptr;
  Score* new_scores = nullptr;
  uint32_t* occurrences = nullptr;
  Outcome* outcomes = nullptr;
  AdmissionScratch admission = {};
};

/// Counts the ids that a step would add to one slice's table, which may have to grow first.
struct IsNewId : Upsert {
  EMBERKV_SHARED bool operator()(size_t i) const {
    if (!live()) return false;
    const Slice slice = lineup.slice(slice_number);
    const auto entry = static_cast<uint32_t>(slice.first + i);
    return i < slice.size && leads(entry, slice) && uses_of(entry, slice) > 0 &&
           row_now(entry, *id_of(entry), *learners[slice.table].state) == kNoRow;
  }

  size_t slice_number;
};

/// Also records the use of each id that has a row, and begins the update of each table.
struct FindRows : Upsert {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (i == 0) record.report_if_foreign(fault);
    if (!record.sealed()) return;
    const bool acts = live();
    if (acts && updates && i < lineup.slice_count) begin_update(learners[lineup.slice(i).table]);
    if (i >= lineup.size()) return;

    const auto entry = static_cast<uint32_t>(i);
    const Slice slice = lineup.slice_at(entry);
    RowNumber row = kNoRow;
    Outcome outcome = Outcome::kAbsent;
    if (acts && leads(entry, slice)) {
      State& state = *learners[slice.table].state;
      const Key id = *id_of(entry);
      row = row_now(entry, id, state);
      if (uses_ids)
        outcome = row != kNoRow ? use(entry, slice, state, row) : ask(entry, slice, state, id);
    }
    rows[entry] = row;
    if (uses_ids) outcomes[entry] = outcome;
  }

  EMBERKV_SHARED void begin_update(Learner& learner) const {
    if (learner.role.frozen) return;
    const float lr = rate.on_device != nullptr ? *rate.on_device : rate.value;
    if (learner.role.follows_rate && lr >= 0) learner.rule.lr = lr;
    learner.rule.begin_step(++learner.steps);
  }

  EMBERKV_SHARED Outcome use(uint32_t entry, const Slice& slice, const State& state,
                             RowNumber row) const {
    const Pool& pool = state.pool;
    const bool custom = pool.policy == Policy::kCustom;
    const uint32_t count = pool.counts_uses() || custom ? uses_of(entry, slice) : 1;
    const Score score = custom && count > 0 ? record.scores[record.runs.positions[entry]] : 0;
    pool.record_use(row, {count > 0 ? &score : nullptr, &count}, 0);
    return Outcome::kFound;
  }

  EMBERKV_SHARED Outcome ask(uint32_t entry, const Slice& slice, State& state, Key id) const {
    if (uses_through != nullptr && uses_of(entry, slice) == 0) return Outcome::kAbsent;
    note_miss(state);
    new_ids[entry] = id;
    if (state.pool.policy == Policy::kCustom) {
      new_scores[entry] = record.scores[record.runs.positions[entry]];
    }
    return Outcome::kInserted;
  }

  bool updates;
  Rate rate;
};

/// A team's program for one slice: admits the new ids, starts their rows, and advances the clock.
struct SettleTable : Upsert {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    if (!live()) return;
    const Slice slice = lineup.slice(job);
    Learner& learner = learners[slice.table];
    State& state = *learner.state;
    if (learner.role.frozen) return;
    // Even without ids, so that the shares of one table keep the same time.
    if (slice.size == 0) return team.finish([&] { ++state.pool.clock; });

    const bool plain = state.missed == 0 && !state.pool.counts_uses() && !learner.padding.exists &&
                       uses_through == nullptr && state.rows.sites == nullptr;
    const uint32_t uses = plain ? slice.size : count_occurrences(team, slice);
    const Arrivals batch = arrivals(slice);
    const AdmissionScratch scratch = admission.from(slice.first);
    const Sketch::Screening screening = learner.sketch.screen(team, batch);
    const Verdict verdict =
        admit(team, state, batch, uses, scratch, Exits{&state, nullptr, nullptr, {}, nullptr});
    if (verdict.inserted > 0) start_rows(team, learner, batch, scratch.newcomers, verdict.inserted);
    end_use(team, state, uses, verdict, [&] {
      state.counters.refusals += screening.refused;
      learner.sketch.counted_since_halving = screening.counted_since_halving;
    });
  }

  template <class Team>
  EMBERKV_SHARED uint32_t count_occurrences(Team& team, const Slice& slice) const {
    return static_cast<uint32_t>(team.sum(slice.size, [&](size_t i) -> uint64_t {
      const auto entry = static_cast<uint32_t>(slice.first + i);
      return occurrences[entry] = outcomes[entry] != Outcome::kAbsent ? uses_of(entry, slice) : 0;
    }));
  }

  template <class Team>
  EMBERKV_SHARED static void start_rows(Team& team, const Learner& learner, const Arrivals& batch,
                                        const uint32_t* newcomers, uint32_t count) {
    const State& state = *learner.state;
    const uint32_t crew = Team::kRowThreads;
    team.for_each(count, [&](size_t j) {
      link_row(state.index, state.pool, batch.keys[newcomers[j]], batch.rows[newcomers[j]]);
    });
    team.for_each(size_t{count} * crew, [&](size_t i) {
      const uint32_t entry = newcomers[i / crew];
      std::byte* row = state.rows.address(batch.rows[entry]);
      const auto rank = static_cast<uint32_t>(i % crew);
      if (learner.dim % kWide == 0) {
        start_row<kWide>(learner, batch.keys[entry], row, rank, crew);
      } else {
        start_row<1>(learner, batch.keys[entry], row, rank, crew);
      }
      for (uint32_t s = rank; s < state.rows.state_bytes / sizeof(float); s += crew) {
        store_piece(row + state.rows.state_offset, s, 0.0F);
      }
    });
  }

  template <int kWidth>
  EMBERKV_SHARED static void start_row(const Learner& learner, Key id, std::byte* row,
                                       uint32_t rank, uint32_t crew) {
    for (uint32_t piece = rank; piece < learner.dim / kWidth; piece += crew) {
      AnyPiece<kWidth>::store(row, learner.element_type, piece,
                              learner.initial_piece<kWidth>(id, piece));
    }
  }
};

}  // namespace emberkv::detail
