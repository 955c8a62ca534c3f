#include "src/checkpoint/load/target.h"

#include <algorithm>
#include <string>

#include "emberkv/detail/table/policy.h"

namespace emberkv::detail::checkpoint {

Target::Target(const Opened& opened, LockedTable& locked, const Choice& choice,
               const LoadOptions& options)
    : opened_(opened),
      locked_(locked),
      options_(options),
      extract_(opened.manifest(), choice),
      by_row_(restores_by_row()) {
  for (const Section section : kSections) {
    const Fetches own = extract_.fetches(section);
    fetches_.insert(fetches_.end(), own.begin(), own.end());
  }
}

bool Target::restores_by_row() const {
  const Part* part = extract_.whole_part();
  if (part == nullptr || !part->has_row_numbers || options_.merge) return false;
  if (locked_.has_store()) return false;
  if (part->counters.capacity > locked_.core.options().max_capacity) return false;
  if (!is_delta()) return true;
  const std::optional<Share>& rows_of = locked_.lineage.position->rows_of;
  return rows_of && same(*rows_of, part->share);
}

/// An id's counters depend on how many there are.
bool Target::takes_admission(const Part& part) const {
  return part.admission_counters == locked_.admission_counters;
}

void Target::plan(const Staging& staging, ProgressMeter& meter) {
  if (by_row_) {
    rows_needed_ = free_position_ = extract_.counters().size;
  } else if (replaces()) {
    find_room({opened_.data(), staging, nullptr, meter}, 0, locked_.core.capacity());
  }
}

void Target::hold(const Staging& staging, ProgressMeter& meter) {
  writer_ = locked_.snapshots->write("load", options_.stream);
  before_ = writer_->counters();
  const Position* position = locked_.lineage.position.get();
  if (is_delta() && (before_.size != position->size || before_.inserts != position->inserts)) {
    opened_.fail("it is a delta, but keys have entered or left the table since its parent");
  }
  if (is_delta() && locked_.core.options().track_changes) {
    strayed_ = position->strayed || writer_->was_written();
  }
  if (by_row_ || replaces()) return;
  find_room({opened_.data(), staging, writer_.get(), meter}, before_.size, before_.capacity);
}

void Target::find_room(KeyCounter key_counter, std::uint64_t size, std::uint64_t capacity) {
  const Fetches entries = extract_.fetches(Section::kEntries);
  if (locked_.has_store() || size + items_in(entries) <= capacity) return;
  size -= key_counter.take_out(extract_.fetches(Section::kErased));
  rows_needed_ = size + key_counter.count_absent(entries);

  const std::uint64_t most = locked_.core.options().max_capacity;
  if (rows_needed_ <= most) return;
  if (!options_.keep_highest) {
    opened_.fail("its table \"" + extract_.table().name + "\" needs room for " +
                 std::to_string(rows_needed_) + " keys, but the table to load holds " +
                 std::to_string(most) +
                 ". Use a larger one or a store, or ask to keep the highest scores, after which it "
                 "takes no deltas");
  }
  cutoff_ = key_counter.cutoff(entries, most - size);
  rows_needed_ = most;
}

void Target::reserve() {
  if (by_row_) return writer_->reserve(extract_.counters().capacity);
  if (rows_needed_ <= before_.capacity) return;
  // As an insert does, so that a long chain of deltas does not grow the table a little each time.
  writer_->reserve(std::min<std::uint64_t>(std::max(rows_needed_, 2 * before_.capacity),
                                           locked_.core.options().max_capacity));
}

void Target::begin() {
  locked_.lineage.forget("a load failed halfway");
  const TableCounters after = counters_after();
  if (replaces()) writer_->clear();
  if (is_delta())
    writer_->halve_scores(after.halvings - std::min(after.halvings, before_.halvings));
  writer_->set_counters(after);
}

TableCounters Target::counters_after() const {
  TableCounters saved = extract_.counters();
  if (!extract_.choice().optimizer_state) {
    saved.steps = replaces() ? 0 : before_.steps;
    saved.lr = before_.lr;
  }
  if (!takes_admission(*extract_.parts()[0])) {
    saved.counted_since_halving = replaces() ? 0 : before_.counted_since_halving;
  }
  if (has_epochs(locked_.core.options()) && !has_epochs(extract_.table().settings.options)) {
    saved.dates = saved.dates.without_epochs();
  }
  const std::uint32_t later_epoch = std::max(saved.dates.epoch, before_.dates.epoch);
  if (options_.merge || before_.knows_time) saved.dates.move_on_to(later_epoch);
  if (!options_.merge) return saved;
  TableCounters own = before_;
  own.clock = std::max(own.clock, saved.clock);
  own.dates.move_on_to(later_epoch);
  if (own.size == 0) own.dates.first_time = 0;
  own.dates.merge(saved.dates);
  own.steps = std::max(own.steps, saved.steps);
  return own;
}

void Target::apply(const Fetch& fetch, const Columns& columns, const Staging& staging) {
  switch (fetch.section) {
    case Section::kErased:
      if (!by_row_) writer_->erase(columns);
      break;
    case Section::kVacated:
      if (by_row_) writer_->vacate(columns);
      break;
    case Section::kEntries:
      by_row_ ? writer_->place(columns) : store(fetch.layout, columns, staging);
      break;
    case Section::kFreeRows:
      if (by_row_) writer_->set_free_rows(free_position_, columns);
      free_position_ += columns.size;
      break;
    case Section::kAdmission:
      if (!takes_admission(*fetch.part)) break;
      writer_->set_admission(columns, options_.merge || extract_.parts().size() > 1);
      break;
    case Section::kRefusals:
      if (by_row_) writer_->set_refusals(columns);
      break;
  }
}

void Target::store(const Layout& layout, Columns columns, const Staging& staging) {
  if (cutoff_) {
    bool* present = staging.flags();
    if (!replaces()) writer_->contains(columns, present);
    layout.keep_if(columns, [&](std::size_t i) {
      return (!replaces() && present[i]) || cutoff_->admits(RankCutoff::rank_of(columns, i));
    });
  }
  writer_->store(columns, options_.merge);
}

void Target::finish(bool whole, bool trains) {
  const bool sound = writer_->finish();
  const TableCounters now = writer_->counters();
  if (!sound || (by_row_ && now.size != rows_needed_)) {
    opened_.fail("the keys and rows of its table \"" + extract_.table().name + "\" do not agree");
  }
  Lineage& lineage = locked_.lineage;
  if (options_.merge) return lineage.forget("a checkpoint was merged into it");
  if (cutoff_) return lineage.forget("its last load left keys out");

  const SavedTable& saved = extract_.table();
  const bool has_it_all = whole && trains == extract_.choice().optimizer_state &&
                          saved.state_dim == locked_.spec.state_dim &&
                          saved.settings.options.policy == locked_.core.options().policy &&
                          saved.settings.options.track_age == locked_.core.options().track_age &&
                          takes_admission(*extract_.parts()[0]);
  lineage.position = std::make_unique<Position>(
      Position{opened_.manifest().link, saved.name, extract_.choice(),
               by_row_ ? std::optional(extract_.parts()[0]->share) : std::nullopt, has_it_all,
               trains, now.size, now.inserts, strayed_});
}

}  // namespace emberkv::detail::checkpoint
