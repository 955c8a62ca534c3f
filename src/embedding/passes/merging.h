// Makes one record of several, for a step on more than one backward.
#pragma once

#include "src/embedding/passes/step.h"

namespace emberkv::detail {

/// What a backward has kept, as the device sees it.
struct KeptRecord {
  Record record;
  bool uses_ids;
};

/// Where a field of the merged record comes from.
struct Source {
  uint32_t kept;
  uint32_t field;
  Range positions;  // For a list. A flat batch has them on its record.
};

struct Merge : Step {
  EMBERKV_SHARED Range positions_of(size_t field) const {
    const Source source = sources[field];
    const Record& from = kept[source.kept].record;
    if (!from.valid()) return {};
    if (from.starts == nullptr) return source.positions;
    return {from.starts[source.field], from.starts[source.field + 1]};
  }

  const KeptRecord* kept;
  uint32_t kept_count;
  const Source* sources;  // By field.
};

/// A team's program that gives each field its positions, and makes the record valid if all were.
struct BeginMerge : Merge {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    const uint64_t invalid = team.sum(kept_count, [&](size_t i) -> uint64_t {
      kept[i].record.report_if_foreign(fault);
      return kept[i].record.valid() ? 0 : 1;
    });
    team.for_each(batch_layout.slice_count, [&](size_t s) {
      record.clear_note(s);
      record.note_table(s, *trainers[batch_layout.fields[batch_layout.slices[s]].table].root);
    });
    // A scan skips items whose value is 0, so each counts itself in the high half.
    const uint64_t total = team.scan(
        batch_layout.field_count,
        [&](size_t k) {
          const Range own = positions_of(k);
          return uint64_t{1} << 32 | (own.end - own.begin);
        },
        [&](size_t k, uint64_t, uint64_t before) {
          record.starts[k] = static_cast<uint32_t>(before);
        });
    team.finish([&] {
      record.starts[batch_layout.field_count] = static_cast<uint32_t>(total);
      *record.checksum = record.fingerprint;
      if (invalid > 0) record.invalidate();
    });
  }
};

/// The forwards may have seen the tables at different times, so each id is looked up again.
struct MergeId : Merge {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (i >= batch_layout.size()) return;
    const auto position = static_cast<uint32_t>(i);
    const uint32_t k = batch_layout.field_at(position);
    const KeptRecord& own = kept[sources[k].kept];
    const Record& from = own.record;
    const uint32_t there = positions_of(k).begin + (position - batch_layout.starts[k]);
    const Key id = record.ids[position] = from.ids[there];
    record.rows[position] = trainers[batch_layout.fields[k].table].root->index.find(id);
    record.output_rows[position] = from.output_rows[there];
    if (record.factors != nullptr)
      record.factors[position] = from.factors != nullptr ? from.factors[there] : 1;
    if (record.scores != nullptr)
      record.scores[position] = from.scores != nullptr ? from.scores[there] : 0;
    if (record.uses == nullptr) return;
    record.uses[position] = own.uses_ids ? (from.uses != nullptr ? from.uses[there] : 1) : 0;
  }
};

template <class Queue>
void merge_records(const Queue& queue, const Merge& merge, size_t most_ids) {
  run_team(queue, merge.batch_layout.field_count, BeginMerge{merge});
  queue.for_each(most_ids, MergeId{merge});
}

}  // namespace emberkv::detail
