// Gives each run its row. A step that uses its ids does so by an upsert (see
// src/table/passes/upsert.h), in which each pass serves all tables at once.
#pragma once

#include "src/embedding/passes/grouping.h"
#include "src/table/passes/upsert.h"

namespace emberkv::detail {

/// The runs on their way into the tables. The arrays are by entry.
struct Upsert : Step {
  /// A slice's spare words hold its runs' occurrences, and then its new keys.
  EMBERKV_SHARED ProbedBatch probed_batch(const Slice& slice) const {
    const uint32_t first = slice.first;
    return {slice.size,
            record.ids,
            Uses{new_scores != nullptr ? new_scores + first : nullptr, spare_of(slice)},
            rows + first,
            outcomes + first,
            record.runs.positions + first};
  }

  /// What the forward found holds while the table is `fresh` (see Record::fresh_capacity), except
  /// that a forward which used its ids has inserted some since. Else a check is cheaper than a
  /// probe.
  EMBERKV_SHARED RowNumber row_now(uint32_t entry, const Root& root, uint32_t fresh) const {
    const Pool& pool = root.pool;
    const RowNumber row = record.runs.keys[entry];
    if (row < fresh) return row;
    if (fresh > 0 && uses_ids) return kNoRow;
    const Key id = *id_of(entry);
    if (row < pool.capacity && pool.in_use(row) && pool.keys[row] == id) return row;
    return root.index.find(id);
  }

  Score* new_scores = nullptr;
  Outcome* outcomes = nullptr;
  InsertionScratch insertion = {};
};

/// Counts the ids that a step would add to one slice's table, which may have to grow first.
struct IsNewId : Upsert {
  EMBERKV_SHARED bool operator()(size_t i) const {
    if (!live()) return false;
    const Slice slice = batch_layout.slice(slice_number);
    const auto entry = static_cast<uint32_t>(slice.first + i);
    const Root& root = *trainers[slice.table].root;
    return i < slice.size && leads(entry, slice) && uses_of(entry, slice) > 0 &&
           row_now(entry, root, record.fresh_capacity(slice_number, root)) == kNoRow;
  }

  size_t slice_number;
};

/// For each slice. No step uses the padding's row, and none could bring it back once it had gone.
struct PinPadding : Step {
  EMBERKV_SHARED void operator()(size_t slice) const {
    if (!live()) return;
    const TableTrainer& trainer = trainers[batch_layout.slice(slice).table];
    Pool& pool = trainer.root->pool;
    const RowNumber row = trainer.padding_row();
    if (row == kNoRow || pool.holds[row] != 0) return;
    pool.holds[row] = 1;
    pool.ever_pinned = true;
  }
};

/// What a launch of PlaceRuns does. Each part is optional.
struct Phases {
  bool groups = false;
  bool places = false;   // If the step uses its ids, this also inserts them and advances the clock.
  bool updates = false;  // It begins the update, at this rate.
  Rate rate = {};
};

/// Records the use of a row that the forward found, under a policy that goes by the clock.
struct StampRow {
  EMBERKV_SHARED void operator()(uint32_t key) const {
    if (key >= trusted_keys) return;
    poke(&in_global(scores)[key], clock);
    if (epochs != nullptr) poke(&in_global(epochs)[key], epoch);
  }

  Score* scores;
  uint32_t* epochs;
  Score clock;
  uint32_t epoch;
  uint32_t trusted_keys;
};

/// A team's program for one slice.
struct PlaceRuns : Upsert {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    if (!record.valid()) return team.finish([&] { record.report_if_foreign(fault); });
    const Slice slice = batch_layout.slice(job);
    TableTrainer& trainer = trainers[slice.table];
    Root& root = *trainer.root;
    const bool places = phases.places && live() && !trainer.role.frozen;
    const auto conclude = [&](uint32_t trusted) {
      trusted_keys[job] = trusted;
      if (places) begin_update(trainer);
    };
    if (slice.size == 0) {  // The clock still ticks, so that the shares of one table keep time.
      return team.finish([&] {
        if (places && uses_ids) ++root.pool.clock;
        conclude(0);
      });
    }

    // Most often there is little to do for the runs that the forward found. Their stamps are random
    // writes, which cost least while a sort keeps the threads busy.
    const uint32_t fresh = record.fresh_capacity(job, root);
    const uint32_t trusted = places && !needs_every_run(trainer) ? fresh : 0;
    const uint32_t misses =
        phases.groups || trusted > 0 ? count_misses(team, record, job, slice) : 0;
    const uint32_t hits = trusted > 0 ? slice.size - misses : 0;
    const Pool& pool = root.pool;
    const StampRow stamp{pool.scores, pool.epochs, pool.clock, pool.calendar.use_epoch,
                         uses_ids ? trusted : 0};
    if (phases.groups) {
      group_slice(team, *this, job, slice, misses, stamp);
    } else if (uses_ids) {
      meet_runs(team, record.runs.keys + slice.first, hits, stamp);
    }
    if (!places) return team.finish([&] { conclude(0); });

    const Slice rest{slice.table, slice.first + hits, slice.size - hits};
    const Placed placed = rest.size > 0 ? place_rest(team, rest, trainer, fresh) : Placed{};
    if (!uses_ids) return team.finish([&] { conclude(trusted); });

    InsertCounts counted = placed.counted;
    counted.hits += hits;
    end_use(team, root, hits + placed.uses, counted, [&] {
      root.counters.refusals += placed.screening.refused;
      if (placed.screened)
        trainer.sketch.counted_since_halving = placed.screening.counted_since_halving;
      // A forward's own inserts have taken none of the rows that it found.
      if (!phases.updates && job < record.note_count) record.notes[job].turnover = root.turnover();
      conclude(trusted);
    });
  }

  struct Placed {
    uint32_t uses = 0;
    InsertCounts counted = {};
    bool screened = false;
    Sketch::Screening screening = {};
  };

  template <class Team>
  EMBERKV_SHARED EMBERKV_RARE Placed place_rest(Team& team, Slice rest, const TableTrainer& trainer,
                                                uint32_t fresh) const {
    const uint64_t tally = team.sum(rest.size, [&](size_t i) {
      return find_row(static_cast<uint32_t>(rest.first + i), rest, *trainer.root, fresh);
    });
    const auto uses = static_cast<uint32_t>(tally);
    if (tally >> 32 == 0) return {uses, {uses}};
    const ProbedBatch batch = probed_batch(rest);
    const Sketch::Screening screening = trainer.sketch.screen(team, batch);
    return {uses,
            insert_new_ids(team, trainer, batch,
                           insertion.from(rest.first, spare_of(rest) + rest.size)),
            true, screening};
  }

  EMBERKV_SHARED bool needs_every_run(const TableTrainer& trainer) const {
    if (!uses_ids) return false;
    const Root& root = *trainer.root;
    return !scores_are_clocks(root.pool.policy) || root.rows.locations != nullptr ||
           uses_through != nullptr || trainer.padding_row() != kNoRow;
  }

  /// Returns the run's uses, and in the high half whether its id wants a row.
  EMBERKV_SHARED uint64_t find_row(uint32_t entry, const Slice& slice, const Root& root,
                                   uint32_t fresh) const {
    const bool leader = leads(entry, slice);
    const RowNumber row = leader ? row_now(entry, root, fresh) : kNoRow;
    rows[entry] = row;
    if (!uses_ids) return 0;

    const uint32_t count = leader ? uses_of(entry, slice) : 0;
    spare_of(slice)[entry - slice.first] = count;
    const bool scored = root.pool.policy == Policy::kCustom && count > 0;
    const Score score = scored ? record.scores[record.runs.positions[entry]] : 0;
    if (row != kNoRow) {
      root.pool.record_use(row, {scored ? &score : nullptr, &count}, 0);
      outcomes[entry] = Outcome::kFound;
      return count;
    }
    outcomes[entry] = count > 0 ? Outcome::kInserted : Outcome::kAbsent;
    if (scored) new_scores[entry] = score;
    return count > 0 ? uint64_t{1} << 32 | count : 0;
  }

  EMBERKV_SHARED void begin_update(TableTrainer& trainer) const {
    if (!phases.updates) return;
    const Rate& rate = phases.rate;
    const float lr = rate.on_device != nullptr ? *rate.on_device : rate.value;
    if (trainer.role.follows_rate && lr >= 0) trainer.rule.lr = lr;
    trainer.rule.begin_step(++trainer.steps);
  }

  /// Gives rows to the new ids, as far as they get in, and starts those rows.
  template <class Team>
  EMBERKV_SHARED static InsertCounts insert_new_ids(Team& team, const TableTrainer& trainer,
                                                    const ProbedBatch& batch,
                                                    const InsertionScratch& scratch) {
    Root& root = *trainer.root;
    const EvictionSink sink{&root, nullptr, nullptr, {}, nullptr};
    const InsertCounts counted =
        Insertion<Team, EvictionSink>(team, root.pool, batch, scratch, sink).run();
    constexpr uint32_t kGroupLanes = Team::kRowThreads;
    // Links wait for scattered reads, and rows stream out. Whole warps of the two take turns.
    constexpr uint32_t kLinks = 32;
    constexpr uint32_t kRound = kLinks * (1 + kGroupLanes);
    team.for_each(divide_up(counted.inserted, kLinks) * kRound, [&](size_t item) {
      const auto in_round = static_cast<uint32_t>(item % kRound);
      const size_t j = item / kRound * kLinks +
                       (in_round < kLinks ? in_round : (in_round - kLinks) / kGroupLanes);
      if (j >= counted.inserted) return;
      const uint32_t i = scratch.new_keys[j];
      if (in_round < kLinks) return link_row(root.index, root.pool, batch.key(i), batch.rows[i]);
      std::byte* row = root.rows.address(batch.rows[i]);
      const uint32_t rank = in_round % kGroupLanes;
      if (trainer.dim % kWide == 0) {
        start_row<kWide>(trainer, batch.key(i), row, rank, kGroupLanes);
      } else {
        start_row<1>(trainer, batch.key(i), row, rank, kGroupLanes);
      }
      for (uint32_t s = rank; s < root.rows.state_bytes / sizeof(float); s += kGroupLanes) {
        store_piece(root.rows.state_of(batch.rows[i], row), s, 0.0F);
      }
    });
    return counted;
  }

  template <int kWidth>
  EMBERKV_SHARED static void start_row(const TableTrainer& trainer, Key id, std::byte* row,
                                       uint32_t rank, uint32_t lane_group) {
    const RowStarter starter = trainer.starter_of(id);
    const ElementType type = trainer.element_type;
    const uint32_t pieces = trainer.dim / kWidth;
    for (uint32_t piece = rank; piece < pieces; piece += lane_group) {
      AnyPiece<kWidth>::template store<Reuse::kNever>(in_global(row), type, piece,
                                                      starter.piece<kWidth>(piece));
    }
  }

  Phases phases;
};

}  // namespace emberkv::detail
