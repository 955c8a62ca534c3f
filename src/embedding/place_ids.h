// Finds the address of each id's row. For training, this is an upsert (see
// src/table/upsert.h) in which each pass serves all tables at once.
#pragma once

#include "src/embedding/step.h"
#include "src/table/upsert.h"

namespace emberkv::detail {

struct FindId : Step {
  EMBERKV_SHARED void operator()(size_t position) const {
    const State& state = *learners[tables[position]].state;
    const RowNumber row = state.index.find(record.ids[position]);
    addresses[position] = row != kNoRow ? state.rows.address(row) : nullptr;
  }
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

template <class Queue>
void find_ids(const Queue& queue, const Lineup& lineup, const Step& step) {
  queue.for_each(step.size, FindId{step});
  queue.run_teams(step.spans.slice_count, lineup.longest_slice(), CountHits{step});
}

/// The whole grouped batch on its way into the tables.
struct Upsert : Step {
  EMBERKV_SHARED Arrivals arrivals(uint32_t first, uint32_t count) const {
    return {count, record.ids + first, Uses{scores + first, groups.occurrences + first},
            rows + first, outcomes + first};
  }

  EMBERKV_SHARED Write write_at(size_t position) const {
    return {learners[tables[position]].state, arrivals(0, size), groups};
  }

  Groups groups = {};
  RowNumber* rows = nullptr;
  Outcome* outcomes = nullptr;
  AdmissionScratch admission = {};
};

struct IsNewId : Upsert {
  EMBERKV_SHARED bool operator()(size_t i) const {
    return IsNewKey{write_at(first + i), nullptr}(first + i);
  }

  uint32_t first;
};

/// Item i is two things: a position, which needs an outcome even if it does not lead; and a run, so
/// that the probes are not spread thinly among the repeats.
struct UseResidentId : Upsert {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (groups.leader(i) != i) {
      outcomes[i] = Outcome::kAbsent;
      groups.occurrences[i] = 1;
    }
    if (i >= *record.runs.count) return;
    const Run run = record.runs.run(i);
    const uint32_t leader = record.runs.leaders[run.begin];
    groups.occurrences[leader] = run.end - run.begin;
    UseResident{write_at(leader), OnHit::kKeep, true, nullptr, nullptr, nullptr}(leader);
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
    const Outcome outcome = outcomes[position];
    const Learner& learner = learners[tables[position]];
    const RowNumber row = rows[groups.leader(position)];
    std::byte* address = row != kNoRow ? learner.state->rows.address(row) : nullptr;
    addresses[position] = address;
    if (outcome != Outcome::kInserted) return {};
    link_row(learner.state->index, learner.state->pool, record.ids[position], row);
    return {address, record.ids[position], &learner};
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
  order.queue.for_each(upsert.size, UseResidentId{upsert});
  order.queue.run_teams(upsert.spans.slice_count, work, SettleTable{upsert});
  order.work_on(upsert.size, widest_dim, StartRow{upsert}, StartRow{upsert});
}

}  // namespace emberkv::detail
