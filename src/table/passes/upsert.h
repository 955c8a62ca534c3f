// The calls that use keys: inserting, assigning and adding. Their passes, in order:
//
//   UseResident   Probe; record the use of each key that is there, and move its row.
//   (add_deltas)  For the calls that combine a key's occurrences.
//   AssignRows    Give new keys rows, unlink the victims, and advance the clock.
//   CopyEvicted   Copy out the rows that leave, before they are overwritten.
//   LinkNewKey    Link each new key and write its row.
//   ClearState    For tables whose rows have any.
//   Rebalance     For tables with two tiers.
#pragma once

#include "src/table/passes/combine.h"
#include "src/table/passes/write.h"

namespace emberkv::detail {

struct UseResident : Write {
  EMBERKV_SHARED CopyJob operator()(size_t position) const {
    const bool wants_row = inserts && (accumulate == nullptr || !accumulate[position]);
    RowNumber row = kNoRow;
    if (!look_up(position, wants_row ? Outcome::kInserted : Outcome::kAbsent, row)) {
      if (groups.leader(position) == position) note_miss(*root);
      return {};
    }
    std::byte* in_table = root->rows.address(row);
    const size_t offset = position * root->rows.row_bytes;
    root->pool.record_use(row, batch.uses, position);
    if (on_hit == OnHit::kAssign) return {in_table, in + offset};
    if (on_hit == OnHit::kCopyOut) return {out + offset, in_table};
    return {};
  }

  void prefetch(size_t position) const { root->index.prefetch(batch.keys[position]); }

  OnHit on_hit;
  bool inserts;
  const bool* accumulate;
  const std::byte* in;
  std::byte* out;
};

/// Hears from the pool of the keys that end up outside the table.
struct EvictionSink {
  EMBERKV_SHARED void evict_score(uint32_t j, RowNumber row, Score score) const {
    if (out.scores != nullptr) out.scores[j] = score;
    root->counters.victim_ages.note(j, root->pool, row, score);
  }

  EMBERKV_SHARED void evict_key(uint32_t j, RowNumber row, Key key) const {
    if (out.keys != nullptr) hand_back(j, key, root->rows.address(row));
    root->index.unlink(key, row);
  }

  EMBERKV_SHARED void refuse(uint32_t j, uint32_t position, Score score) const {
    if (out.keys == nullptr) return;
    if (out.scores != nullptr) out.scores[j] = score;
    hand_back(j, batch_keys[position], batch_rows + size_t{position} * root->rows.row_bytes);
  }

  EMBERKV_SHARED void hand_back(uint32_t j, Key key, const std::byte* row) const {
    out.keys[j] = key;
    if (out.rows != nullptr) evicted_rows[j] = row;
  }

  Root* root;
  const Key* batch_keys;
  const std::byte* batch_rows;
  Entries<void> out;
  const std::byte** evicted_rows;
};

/// A team's last passes for a batch that stands for this many uses. also() runs once, as part of
/// the final step.
template <class Team, class Also>
EMBERKV_SHARED void end_use(Team& team, Root& root, uint32_t uses, const InsertCounts& counted,
                            const Also& also) {
  Pool& pool = root.pool;
  const bool decays = pool.decay_is_due(uses);
  if (decays) {
    team.for_each(pool.capacity, [&](size_t row) { pool.scores[row] /= 2; });
    team.for_each(pool.refusal_slots,
                  [&](size_t slot) { pool.refusals[slot] = Refusal::halved(pool.refusals[slot]); });
  }

  team.finish([&] {
    pool.size += counted.inserted - counted.evicted;
    EMBERKV_ASSERT(pool.size <= pool.capacity);
    pool.uses_since_decay = decays ? 0 : pool.uses_since_decay + uses;
    if (decays) ++pool.halvings;
    if (pool.undercuts_shortlist()) pool.shortlist.forget();
    ++pool.clock;

    Counters& counters = root.counters;
    counters.hits += counted.hits;
    counters.misses += uses - counted.hits;
    counters.inserts += counted.inserted;
    counters.evictions += counted.evicted;
    counters.refusals += counted.refused;
    if (counted.evicted > 0) counters.victim_ages.end_call(counted.evicted);
    also();
  });
}

struct AssignRows : Write {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    // If every key was there, the team need never meet. kLfu cannot skip that, because the last
    // step changes what tells whether its counts decay.
    const bool meets = root->missed != 0 || root->pool.policy == Policy::kLfu;
    const InsertCounts counted =
        meets ? Insertion<Team, EvictionSink>(team, root->pool, batch, scratch, sink).run()
              : InsertCounts{batch.size};
    end_use(team, *root, batch.size, counted, [&] {
      if (meets) root->missed = 0;
      counts->inserted = counted.inserted;
      counts->handed_back = counted.evicted + counted.refused;
      if (sink.out.count != nullptr) *sink.out.count = counts->handed_back;
    });
  }

  InsertionScratch scratch;
  EvictionSink sink;
  CallCounts* counts;
};

struct CopyEvicted : EvictionSink {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    return {static_cast<std::byte*>(out.rows) + j * root->rows.row_bytes, evicted_rows[j]};
  }
};

/// Its items are the new keys or, without their list, all positions: it then assigns to hits too.
struct LinkNewKey : Write {
  EMBERKV_SHARED CopyJob operator()(size_t i) const {
    const size_t position = new_keys != nullptr ? new_keys[i] : i;
    const Outcome outcome = batch.outcomes[position];
    if (outcome != Outcome::kInserted && outcome != Outcome::kFound) return {};
    const RowNumber row = batch.rows[position];
    const CopyJob job{root->rows.address(row),
                      in != nullptr ? in + position * root->rows.row_bytes : nullptr};
    if (outcome == Outcome::kInserted) link_row(root->index, root->pool, batch.keys[position], row);
    return job;
  }

  const std::byte* in;
  const uint32_t* new_keys;
};

struct ClearState : Write {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    return {root->rows.state_of(batch.rows[new_keys[j]]), nullptr};
  }

  const uint32_t* new_keys;
};

/// What the host knows of a table.
struct TableShape {
  size_t capacity;
  size_t dim;
  RowLayout layout;
  ElementType element_type;
};

template <class Queue>
void use_batch(const HostOrder<Queue>& order, const Write& write, const TableShape& table,
               const Request& request, const BatchScratch& scratch) {
  const Queue& queue = order.queue;
  const CallTraits call = traits_of(request.call);
  const size_t n = request.batch.size;
  const auto* in = static_cast<const std::byte*>(request.rows_in);
  auto* out = static_cast<std::byte*>(request.rows_out);
  const RowShape shape(table.layout.row_bytes, in, out);
  const RowShape assigned = shape.padded_to(table.layout.assigned_bytes());

  const UseResident use{write, call.on_hit, call.inserts(), request.accumulate, in, out};
  // With two tiers each pass that moves rows costs a sort, so hits wait to go with the new keys.
  const bool assigns_late = order.sorts() && call.on_hit == OnHit::kAssign && call.inserts();
  if (call.on_hit == OnHit::kAssign && !assigns_late) {
    order.template copy<Direction::kIntoTable>(n, assigned, use);
  } else if (call.on_hit == OnHit::kCopyOut) {
    order.template copy<Direction::kOutOfTable>(n, shape, use);
  } else {
    queue.for_each(n, use);
  }

  const PlanRun runs{write.root, write.groups, write.batch.rows};
  if (call.on_hit == OnHit::kAdd) {
    const Deltas deltas{in, request.accumulate, write.groups.positions, shape.bytes};
    const SumTree tree(n, write.groups.run_numbers, scratch.tree,
                       sum_row_bytes(table.element_type, table.dim));
    add_deltas(order, runs, deltas, tree, table.element_type);
  } else if (call.on_hit == OnHit::kCallHook) {
    run_hook(order, runs, n, *request.scatter);
  }

  const EvictionSink sink{write.root, request.batch.keys, in, request.evicted,
                          scratch.evicted_rows};
  run_team(queue, team_work(n, table.capacity),
           AssignRows{write, scratch.insertion, sink, scratch.counts});
  if (request.evicted.rows != nullptr) {
    order.template copy<Direction::kOutOfTable>(
        Extent(n, &scratch.counts->handed_back),
        RowShape(table.layout.row_bytes, in, request.evicted.rows), CopyEvicted{sink});
  }
  const Extent inserted(n, &scratch.counts->inserted);
  const uint32_t* new_keys = scratch.insertion.new_keys;
  if (call.inserts()) {
    order.template copy<Direction::kIntoTable>(
        assigns_late ? Extent(n) : inserted, assigned,
        LinkNewKey{write, in, assigns_late ? nullptr : new_keys});
  }
  if (call.inserts() && table.layout.state_bytes > 0) {
    const RowShape tail(table.layout.cleared_bytes(), nullptr);
    order.template copy<Direction::kIntoTable>(inserted, tail, ClearState{write, new_keys});
  }
  if (order.sorts()) {
    run_team(queue, n, Rebalance{{write.root}, write.batch, scratch.rebalance});
    order.transfer(n, RowShape(table.layout.stride, nullptr), scratch.rebalance);
  }
}

/// Counts the keys that an inserting call would add, for a table that may have to grow first.
struct IsNewKey : Write {
  EMBERKV_SHARED bool operator()(size_t position) const {
    if (accumulate != nullptr && accumulate[position]) return false;
    return groups.leader(position) == position && root->index.find(batch.keys[position]) == kNoRow;
  }

  const bool* accumulate;
};

}  // namespace emberkv::detail
