// Replaces a step's record and gradients by one position and one sum for each distinct id, so that
// the memory of a long accumulation follows those.
#pragma once

#include "src/embedding/passes/gradients.h"

namespace emberkv::detail {

/// A team's program that numbers the runs of one slice, in `rows`, and counts them. It goes by
/// their last positions, which do not depend on the rows that the ids have.
struct NumberRuns : Step {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    const Slice slice = record.valid() ? batch_layout.slice(job) : Slice{};
    uint32_t* leaders = spare_of(slice);  // By position: its entry if that leads, and else kNoRow.
    team.for_each(slice.size, [&](size_t i) {
      const auto entry = static_cast<uint32_t>(slice.first + i);
      leaders[record.runs.positions[entry] - slice.first] = leads(entry, slice) ? entry : kNoRow;
    });
    const uint64_t count = team.scan(
        slice.size, [&](size_t i) -> uint64_t { return leaders[i] != kNoRow ? 1 : 0; },
        [&](size_t i, uint64_t, uint64_t before) {
          rows[leaders[i]] = static_cast<uint32_t>(before);
        });
    team.finish([&] { counts[job] = count; });
  }

  uint64_t* counts;  // By slice.
};

/// `folded` has a field for each slice of the step.
struct FoldId : Step {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (i == 0) *to.checksum = to.fingerprint;
    to.clear_note(i);
    if (!record.valid() || i >= batch_layout.size()) return;
    const auto entry = static_cast<uint32_t>(i);
    const uint32_t s = batch_layout.fields[batch_layout.field_at(entry)].slice;
    const Slice slice = batch_layout.slice(s);
    if (!leads(entry, slice)) return;
    const uint32_t position = folded.starts[s] + rows[entry];
    ids[position] = to.ids[position] = *id_of(entry);
    to.output_rows[position] = rows[entry];
    to.rows[position] = kNoRow;
    to.scores[position] =
        record.scores != nullptr ? record.scores[record.runs.positions[entry]] : 0;
    to.uses[position] = uses_of(entry, slice);
  }

  Positions folded;
  Record to;
  Key* ids;
};

/// A place for StoreSum.
struct FoldedRow {
  EMBERKV_SHARED std::byte* operator()(uint32_t slice, uint32_t entry) const {
    return sums[slice].row(numbers[entry]);
  }

  const uint32_t* numbers;
  const AnyMatrix* sums;
};

}  // namespace emberkv::detail
