#include "src/checkpoint/load/extract.h"

#include <algorithm>
#include <string>

namespace emberkv::detail::checkpoint {

Extract::Extract(const Manifest& manifest, const Choice& choice)
    : choice_(choice), table_(&manifest.tables.at(choice.table)) {
  for (const Part& part : table_->parts) {
    if (!part.only_its_share || may_overlap(part.share, choice.share)) parts_.push_back(&part);
  }
}

const Part* Extract::whole_part() const {
  const Part& part = *parts_[0];
  const bool whole = parts_.size() == 1 && part.only_its_share && same(part.share, choice_.share);
  return whole ? &part : nullptr;
}

TableCounters Extract::counters() const {
  TableCounters counters = parts_[0]->counters;
  for (const Part* part : parts_) {
    counters.clock = std::max(counters.clock, part->counters.clock);
    counters.dates.merge(part->counters.dates);
    counters.halvings = std::max(counters.halvings, part->counters.halvings);
    counters.steps = std::max(counters.steps, part->counters.steps);
  }
  return counters;
}

Fetches Extract::fetches(Section section) const {
  Fetches fetches;
  for (const Part* part : parts_) {
    for (const Chunk& chunk : part->sections[section]) {
      if (!chunk.hashes.overlaps(hashes_of(choice_.share))) continue;
      Fetch& fetch = fetches.emplace_back(*table_, *part, section, chunk);
      fetch.share = choice_.share;
      if (!choice_.optimizer_state) fetch.layout.drop(Column::kState);
    }
  }
  return fetches;
}

void check_share(const Share& share) {
  if (is_valid(share)) return;
  throw InvalidArgument("load: options.share is number " + std::to_string(share.index) + " of " +
                        std::to_string(share.count) + ", or its `by` is not a ShareBy");
}

Choice choice_of(const Opened& opened, const LoadOptions& options) {
  check_share(options.share);
  return {find_table(opened.manifest(), options.table, opened.manifest_path()), options.share,
          options.optimizer_state};
}

}  // namespace emberkv::detail::checkpoint
