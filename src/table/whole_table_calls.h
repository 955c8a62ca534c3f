// The table's calls that take no batch: they count, remove or describe what the whole table holds.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>

#include "src/table/internal_table.h"
#include "src/table/passes/export.h"
#include "src/table/passes/filters.h"
#include "src/table/passes/remove.h"

namespace emberkv::detail {

template <class Backend>
class WholeTableCalls : public InternalTable<Backend> {
  using Base = InternalTable<Backend>;
  using Queue = typename Backend::Queue;

 public:
  using Base::Base, Base::root;
  using typename Base::CallChecks;
  using typename Base::TableGuard;

  void count_if(const Selection& selection, size_t* count, Stream stream) override {
    CallChecks checks(*this, "count_if");
    checks.filter(selection.filter);
    checks.count(count, true);
    checks.buffers(backend_);
    if (selection.hook != nullptr) refuse_store(checks, "a Filter, or export_all");
    if (backing_) return count_stored(checks, MatchesFilter{selection.filter}, count, stream);
    const TableGuard guard(*this, stream, Access::kRead);
    Sweep sweep = whole_table();
    sweep.count = count;
    set_count(guard, count, 0);
    select(guard, sweep, selection);
  }

  void erase_if(const Selection& selection, size_t* count, Stream stream) override {
    CallChecks checks(*this, "erase_if");
    checks.filter(selection.filter);
    if (selection.hook == nullptr)
      return remove_if(checks, MatchesFilter{selection.filter}, count, stream);
    refuse_store(checks, "a Filter, or export_all and erase");
    const TableGuard guard = guard_for_removal(checks, count, stream);
    remove_marked(guard, count, [&](const Sweep& sweep) { select(guard, sweep, selection); });
  }

  void expire(uint64_t age, size_t* count, Stream stream) override {
    CallChecks checks(*this, "expire");
    if (!has_ages(options_)) {
      checks.fail("the scores of this table's policy hold no age: make it with track_age");
    }
    remove_if(checks, OlderThan{age}, count, stream);
  }

  void for_each(const SweepHook& hook, Stream stream) override {
    const CallChecks checks(*this, "for_each");
    refuse_store(checks, "export_all and assign");
    const TableGuard guard(*this, stream, Access::kWrite);
    hook(guard.queue().launch(), whole_table());
  }

  void evict(size_t n, const Entries<void>& out, Stream stream) override {
    CallChecks checks(*this, "evict");
    refuse_store(checks, "erase_if with a range of scores");
    n = std::min(n, options_.max_capacity);
    checks.entries(out, n);
    checks.buffers(backend_);
    const TableGuard guard(*this, stream, Access::kWrite);
    if (n == 0) return set_count(guard, out.count, 0);
    run_team(guard.queue(), storage_.capacity(), RemoveColdest{root(), static_cast<uint32_t>(n)});
    export_entries(guard.queue(), root(), storage_.layout().row_bytes, FreedRows{}, n, out);
  }

  void clear(Stream stream) override {
    const CallChecks checks(*this, "clear");
    const TableGuard guard(*this, stream, Access::kWrite);
    this->check_may_wait(checks, guard);
    this->empty(guard);
  }

  void reserve(size_t capacity, Stream stream) override {
    const CallChecks checks(*this, "reserve");
    checks.at_most("capacity", capacity, "max_capacity()", options_.max_capacity);
    const TableGuard guard(*this, stream, Access::kWrite);
    if (capacity <= storage_.capacity()) return;
    checks.outside_capture(guard, "growth, which allocates");
    this->grow_to(guard, capacity);
  }

  void set_epoch(uint32_t epoch, Stream stream) override {
    const CallChecks checks(*this, "set_epoch");
    if (!has_epochs(options_)) {
      checks.fail("only tables with track_age or an epoch policy have epochs");
    }
    const TableGuard guard(*this, stream, Access::kWrite);
    if (backing_ && options_.track_age) {
      this->check_may_wait(checks, guard);
      const Dating dating = this->fetch_calendar(guard).dating_for(epoch);
      if (dating.has_effect()) backing_->entries().date(dating);
    }
    run_team(guard.queue(), options_.track_age ? team_work(1, storage_.capacity()) : 1,
             SetEpoch{root(), epoch});
  }

  void forget_epoch(Stream stream) override {
    if (!has_epochs(options_)) return;
    const TableGuard guard(*this, stream, Access::kWrite);
    const Pool pool = fetch(guard.queue(), &root()->pool);
    Dates dates = Dates{}.without_epochs();
    if (pool.calendar_now().knows_time()) dates.move_on_to(pool.calendar.epoch);
    this->load_time(guard, pool.clock, dates, false);
  }

  Calendar calendar(Stream stream) override {
    return this->fetch_calendar(TableGuard(*this, stream, Access::kRead));
  }

  void set_calendar(const Calendar& calendar, Stream stream) override {
    const TableGuard guard(*this, stream, Access::kWrite);
    fill(guard.queue(), &root()->pool.calendar, 1, calendar);
  }

  EntryCursor export_all(Stream stream) override {
    const CallChecks checks(*this, "export_all");
    if (!backing_) checks.fail("the table has no store: use export_batch");
    const TableGuard guard(*this, stream, Access::kReadAlone);
    this->check_may_wait(checks, guard);
    return backing_->export_all(guard, {this->executor_, &this->lock()});
  }

  std::shared_ptr<const StoreOrigin> hand_over(Stream stream) override {
    const CallChecks checks(*this, "hand_over");
    const TableGuard guard(*this, stream, Access::kWrite);
    this->check_may_wait(checks, guard);
    if (!backing_) checks.fail("the table has no store");
    return std::make_shared<StoreOrigin>(this->backing()->flush(guard));
  }

  Statistics statistics(Stream stream) override {
    const CallChecks checks(*this, "size or statistics");
    this->lock().check(Access::kRead);  // The mutex's holder may be waiting for this thread's call.
    const std::scoped_lock lock(reading_mutex_);
    Statistics statistics;
    size_t stride = 0;
    const Queue queue = [&] {
      const TableGuard guard(*this, stream, Access::kRead);
      checks.outside_capture(guard, "a call that waits");
      guard.queue().for_each(1, CopyStatistics{root()});
      statistics.capacity = this->capacity_for_keys();
      if (backing_) statistics.store = backing_->statistics();
      statistics.hbm_tier.capacity = storage_.hbm_capacity();
      statistics.host_tier.capacity = storage_.capacity() - storage_.hbm_capacity();
      statistics.device_bytes = memory_.allocator->held(MemoryKind::kDevice);
      statistics.pinned_bytes = memory_.allocator->held(MemoryKind::kPinned);
      statistics.host_bytes = memory_.allocator->held(MemoryKind::kHost);
      stride = storage_.layout().stride;
      return guard.queue();
    }();

    // The lock is released, so this wait holds up no other thread's calls.
    const StatisticsCopy statistics_copy = fetch(queue, &root()->statistics_copy);
    statistics.size = statistics_copy.size + statistics.store.size;
    statistics.hits = statistics_copy.counters.hits;
    statistics.misses = statistics_copy.counters.misses;
    statistics.inserts = statistics_copy.counters.inserts;
    statistics.evictions = statistics_copy.counters.evictions;
    statistics.refusals = statistics_copy.counters.refusals;
    statistics.skipped_updates = statistics_copy.counters.skipped_updates;
    statistics.hbm_tier.hits = statistics_copy.counters.hbm_hits;
    statistics.host_tier.hits = statistics_copy.counters.host_hits;
    statistics.hbm_tier.bytes_moved_in = statistics.host_tier.bytes_moved_in =
        statistics_copy.counters.swaps * stride;
    const VictimAges& ages = statistics_copy.counters.victim_ages;
    const bool time_passes = has_epochs(options_) ? statistics_copy.epoch > 0 : has_ages(options_);
    if (time_passes && ages.count + ages.earlier_count > 0) {
      statistics.victim_age = static_cast<double>(ages.sum + ages.earlier_sum) /
                              static_cast<double>(ages.count + ages.earlier_count);
    }
    return statistics;
  }

 protected:
  using Base::backend_, Base::backing_, Base::memory_, Base::options_, Base::storage_;

  static void select(const TableGuard& guard, const Sweep& sweep, const Selection& selection) {
    if (selection.hook != nullptr) return (*selection.hook)(guard.queue().launch(), sweep);
    run_sweep(guard.queue(), sweep, MatchesFilter{selection.filter});
  }

  void refuse_store(const CallChecks& checks, const char* way_out) const {
    if (backing_)
      checks.fail(std::string("it cannot reach the keys in the table's store. Use ") + way_out);
  }

  static void set_count(const TableGuard& guard, size_t* count, size_t value) {
    if (count != nullptr) fill(guard.queue(), count, 1, value);
  }

 private:
  Sweep whole_table() const { return Sweep::whole_table(root(), storage_.capacity()); }

  void count_stored(const CallChecks& checks, const MatchesFilter& filter, size_t* count,
                    Stream stream) {
    const TableGuard guard(*this, stream, Access::kReadAlone);
    this->check_may_wait(checks, guard);
    const StoredEntries::Cursor next = this->backing()->scan(guard);
    size_t matches = 0;
    while (const StoredEntry* entry = next())
      matches += filter.matches(entry->key, entry->score) ? 1 : 0;
    set_count(guard, count, matches);
  }

  TableGuard guard_for_removal(CallChecks& checks, size_t* count, Stream stream) {
    checks.count(count, false);
    checks.buffers(backend_);
    return TableGuard(*this, stream, Access::kWrite);
  }

  template <class Mark>
  void remove_marked(const TableGuard& guard, size_t* count, const Mark& mark) {
    Sweep sweep = whole_table();
    sweep.mark = true;
    try {
      mark(sweep);
    } catch (...) {
      guard.queue().for_each(sweep.rows, Unmark{root()});
      throw;
    }
    run_team(guard.queue(), storage_.capacity(), RemoveMarked{root(), count});
  }

  template <class Test>
  void remove_if(CallChecks& checks, const Test& test, size_t* count, Stream stream) {
    const TableGuard guard = guard_for_removal(checks, count, stream);
    const auto& queue = guard.queue();
    this->check_may_wait(checks, guard);
    this->remove(guard, [&] {
      remove_marked(guard, count, [&](const Sweep& sweep) { run_sweep(queue, sweep, test); });
    });
    if (!backing_) return;
    const size_t erased = fetch(queue, &root()->just_freed) + backing_->erase_stored(guard, test);
    set_count(guard, count, erased);
  }

  ForkSafe<std::mutex> reading_mutex_;
};

}  // namespace emberkv::detail
