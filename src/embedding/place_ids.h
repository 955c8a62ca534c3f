// Finds the address of each id's row. Training follows that with an upsert (see
// src/table/upsert.h) in which each pass serves all tables at once.
#pragma once

#include "src/embedding/step.h"
#include "src/table/upsert.h"

namespace emberkv::detail {

/// The whole grouped batch on its way into the tables.
struct Upsert : Step {
  EMBERKV_SHARED Arrivals arrivals(uint32_t first, uint32_t count) const {
    return {count, record.ids + first, Uses{scores + first, groups.occurrences + first},
            rows + first, outcomes + first};
  }

  EMBERKV_SHARED State& state_at(size_t position) const {
    return *learners[tables[position]].state;
  }

  Groups groups = {};
  RowNumber* rows = nullptr;  // Null for a lookup.
  Outcome* outcomes = nullptr;
  AdmissionScratch admission = {};
};

struct FindId : Upsert {
  EMBERKV_SHARED void operator()(size_t position) const {
    const State& state = state_at(position);
    const RowNumber row = state.index.find(record.ids[position]);
    addresses[position] = row != kNoRow ? state.rows.address(row) : nullptr;
    if (rows == nullptr) return;
    rows[position] = row;
    outcomes[position] = Outcome::kAbsent;  // These two stand unless the position leads.
    groups.occurrences[position] = 1;
  }

  void prefetch(size_t position) const { state_at(position).index.prefetch(record.ids[position]); }
};

struct CountHits : Step {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    const Slice slice = spans.slices[job];
    State& state = *learners[slice.table].state;
    const bool has_tiers = state.rows.sites != nullptr;
    // Those in the host tier count in the high half too.
    const uint64_t both = team.sum(slice.size, [&](size_t i) -> uint64_t {
      const std::byte* address = addresses[slice.first + i];
      if (address == nullptr) return 0;
      return has_tiers && state.rows.in_host_tier(address) ? (uint64_t{1} << 32) + 1 : 1;
    });
    team.finish([&] {
      Counters& counters = state.counters;
      const auto hits = static_cast<uint32_t>(both);
      Tally{&counters.hits, &counters.misses}.add(hits, slice.size);
      if (has_tiers) Tally{&counters.host_hits, &counters.hbm_hits}.add(both >> 32, hits);
    });
  }
};

struct IsNewId : Upsert {
  EMBERKV_SHARED bool operator()(size_t i) const {
    return groups.leader(first + i) == first + i && rows[first + i] == kNoRow;
  }

  uint32_t first;
};

struct UseResidentId : Upsert {
  EMBERKV_SHARED void operator()(size_t r) const {
    const Run run = record.runs.run(r);
    const uint32_t leader = record.runs.leaders[run.begin];
    const RowNumber row = rows[leader];
    State& state = state_at(leader);
    if (run.end - run.begin > 1) groups.occurrences[leader] = run.end - run.begin;
    outcomes[leader] = row != kNoRow ? Outcome::kFound : Outcome::kInserted;
    if (row == kNoRow) return note_miss(state);
    state.pool.record_use(row, arrivals(0, size).uses, leader);
  }
};

struct SettleTable : Upsert {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    const Slice slice = spans.slices[job];
    Learner& learner = learners[slice.table];
    State& state = *learner.state;
    // Even without ids, so that the shares of one table keep the same time.
    if (slice.size == 0) return team.finish([&] { ++state.pool.clock; });
    const Arrivals batch = arrivals(slice.first, slice.size);
    const Sketch::Screening screening = learner.sketch.screen(team, batch);
    settle(team, state, batch, admission.from(slice.first),
           Exits{&state, nullptr, nullptr, {}, nullptr}, [&](const Verdict& /*verdict*/) {
             state.counters.refusals += screening.refused;
             learner.sketch.counted_since_halving = screening.counted_since_halving;
           });
  }
};

/// The plan and the task that link each new id, and fill its row and optimizer state.
struct StartRow : Upsert {
  struct Job {
    std::byte* to;
    Key id;
    const Learner* learner;
  };

  EMBERKV_SHARED Job operator()(size_t position) const {
    if (outcomes[position] != Outcome::kInserted) return {};
    const Learner& learner = learners[tables[position]];
    const RowNumber row = rows[position];
    link_row(learner.state->index, learner.state->pool, record.ids[position], row);
    return {learner.state->rows.address(row), record.ids[position], &learner};
  }

  template <class Crew>
  EMBERKV_SHARED void operator()(const Job& job, const Crew& crew) const {
    const Learner& learner = *job.learner;
    for (uint32_t column = crew.rank; column < learner.dim; column += crew.size) {
      const float value = learner.initial_value(job.id, column);
      if (learner.element_type == ElementType::kFloat32) {
        store_piece(job.to, column, value);
      } else if (learner.element_type == ElementType::kFloat16) {
        store_piece(job.to, column, nearest<Float16>(value));
      } else {
        store_piece(job.to, column, nearest<BFloat16>(value));
      }
    }
    const RowLayout layout = learner.state->rows;
    for (size_t i = crew.rank; i < layout.state_bytes / sizeof(float); i += crew.size) {
      store_piece(job.to + layout.state_offset, i, 0.0F);
    }
  }
};

/// For a HostOrder whose items are positions.
struct TableAt {
  template <class Job>
  EMBERKV_SHARED const Rows& operator()(size_t position, const Job& /*job*/) const {
    return learners[tables[position]].state->rows;
  }

  const Learner* learners;
  const uint32_t* tables;
};

/// `work` is the largest team_work of any table.
template <class Queue>
void upsert_ids(const HostOrder<Queue, TableAt>& order, const Upsert& upsert, size_t work,
                uint32_t widest_dim) {
  if (upsert.size > 0) {
    order.queue.for_each(Extent(upsert.size, upsert.record.runs.count), UseResidentId{upsert});
  }
  order.queue.run_teams(upsert.spans.slice_count, work, SettleTable{upsert});
  order.work_on(upsert.size, widest_dim, StartRow{upsert}, StartRow{upsert});
}

}  // namespace emberkv::detail
