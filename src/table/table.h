// The table's calls, written once for both backends. Every call checks its arguments, takes the
// lock, takes its scratch, and only then runs the passes that change things.
#pragma once

#include <algorithm>
#include <exception>
#include <mutex>

#include "src/table/internal_table.h"
#include "src/table/passes/export.h"
#include "src/table/passes/filters.h"
#include "src/table/passes/pins.h"
#include "src/table/passes/read.h"
#include "src/table/passes/remove.h"
#include "src/table/passes/upsert.h"
#include "src/tiers/prefetcher.h"

namespace emberkv::detail {

template <class Backend>
class Table final : public InternalTable<Backend> {
  using Base = InternalTable<Backend>;
  using Queue = typename Backend::Queue;
  using Base::backend_, Base::backing_, Base::element_, Base::memory_, Base::options_,
      Base::storage_;
  using typename Base::CallChecks;
  using typename Base::TableGuard;

 public:
  using Base::Base, Base::root;

  ~Table() override {
    this->lineage.reset();  // A background save's callback may still be using the table.
    this->when_idle([&](Stream stream) { prefetcher_.release(stream); });
  }

  void run(const Request& request, const Context& context) override {
    const CallTraits call = traits_of(request.call);
    const size_t n = request.batch.size;
    CallChecks checks(*this, call.name);
    checks.request(request);
    check_workspace(checks, context.workspace, n);
    checks.buffers(backend_);

    if (prefetcher_.awaits(request.batch.keys, context.stream)) {
      const Access access = call.kind == Kind::kRead ? Access::kReadAlone : Access::kWrite;
      prefetcher_.commit(TableGuard(*this, context.stream, access));
    }

    const ScratchNeeds needs = needs_of(request);
    const TableGuard guard(*this, context.stream,
                           backing_ && !needs.writes ? Access::kFetch : access_for(needs, context));
    if (n == 0) {
      zero(guard, request.evicted.count);
      zero(guard, request.results.missed.count);
      return;
    }
    if (call.inserts()) this->check_may_insert(checks, guard);
    if (call.kind != Kind::kRead && request.batch.distinct && options_.check_distinct) {
      checks.outside_capture(guard, "options.check_distinct, which waits");
    }

    this->check_may_wait(checks, guard);

    const BatchScratch scratch = take_scratch(guard, needs, context.workspace);
    if (backing_) backing_->bring_in(guard, request.batch, call.inserts());
    if (call.kind == Kind::kRead) {
      read_batch(host_order(guard, scratch), root(), storage_.layout().row_bytes, request, scratch);
    } else if (request.scatter != nullptr) {
      scatter_batch(checks, guard, request, scratch);
    } else {
      write_batch(checks, guard, request, scratch);
    }
    if (needs.selects) list_missed(guard.queue(), request, scratch);
  }

  void export_batch(Page page, const Selection& selection, const Entries<void>& out,
                    const Context& context) override {
    CallChecks checks(*this, "export_batch");
    refuse_store(checks, "export_all");
    checks.at_most("page.size", page.size, "kMaxBatch", kMaxBatch);
    checks.at_most("page.first", page.first, "what page.size leaves of a size_t", ~page.size);
    checks.entries(out, page.size);
    checks.filter(selection.filter);
    check_workspace(checks, context.workspace, page.size);
    checks.buffers(backend_);

    ScratchNeeds needs{};
    needs.n =
        std::min(page.size, options_.max_capacity - std::min(page.first, options_.max_capacity));
    needs.selects = true;
    const TableGuard guard(*this, context.stream, access_for(needs, context));
    if (needs.n == 0) return zero(guard, out.count);

    const BatchScratch scratch = take_scratch(guard, needs, context.workspace);
    Sweep sweep{root(), needs.n, page.first};
    sweep.flags = scratch.flags;
    select(guard, sweep, selection);
    uint32_t* count = &scratch.counts->selected;
    guard.queue().select(scratch.flags, scratch.selected, count, needs.n, scratch.temporary);
    export_entries(guard.queue(), root(), storage_.layout().row_bytes,
                   SelectedRows{page.first, scratch.selected, count}, needs.n, out);
  }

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
    zero(guard, count);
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
    if (n == 0) return zero(guard, out.count);
    run_team(guard.queue(), storage_.capacity(), RemoveColdest{root(), static_cast<uint32_t>(n)});
    export_entries(guard.queue(), root(), storage_.layout().row_bytes, FreedRows{}, n, out);
  }

  void clear(Stream stream) override {
    const CallChecks checks(*this, "clear");
    const TableGuard guard(*this, stream, Access::kWrite);
    this->check_may_wait(checks, guard);
    this->empty(guard);
  }

  void prefetch(const Batch& batch, Stream stream) override {
    CallChecks checks(*this, "prefetch");
    checks.at_most("batch.size", batch.size, "kMaxBatch", kMaxBatch);
    checks.array("batch.keys", batch.keys, batch.size, Checks::Usage::kInput,
                 Checks::Need::kRequired);
    checks.buffers(backend_);
    if (!storage_.may_have_tiers() && !backing_) return;
    TableGuard guard(*this, stream, Access::kWrite);
    checks.outside_capture(guard, "a prefetch, which outlasts its call");
    if (backing_) backing_->read_ahead(guard, batch);
    prefetcher_.commit(guard);
    const auto room = static_cast<uint32_t>(std::min(batch.size, storage_.most_moves()));
    if (room == 0) return;

    this->reserve_spares(guard, kForTable, batch.size);
    const Moves& moves =
        prefetcher_.prepare(guard, room, RowShape(storage_.layout().stride, nullptr));
    auto* wanting =
        reinterpret_cast<RowNumber*>(this->borrow_scratch(guard, batch.size * sizeof(RowNumber)));
    const auto n = static_cast<uint32_t>(batch.size);
    run_team(guard.queue(), n, PlanMoves{{root()}, batch.keys, n, wanting, moves, 0, room});
    this->leave_room_for_prefetch(guard);
    prefetcher_.start(guard, stream, batch.keys);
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
    if (options_.track_age) this->check_may_wait(checks, guard);
    this->change_epoch(guard, epoch);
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
    if (has_ages(options_) && ages.count + ages.earlier_count > 0) {
      statistics.victim_age = static_cast<double>(ages.sum + ages.earlier_sum) /
                              static_cast<double>(ages.count + ages.earlier_count);
    }
    return statistics;
  }

  size_t workspace_bytes(size_t n) const override {
    const CallChecks checks(*this, "workspace_bytes");
    checks.at_most("n", n, "kMaxBatch", kMaxBatch);
    return most_scratch_bytes(n);
  }

  void renew_state(const TableGuard& guard, size_t state_bytes) override {
    prefetcher_.commit(guard);
    Base::renew_state(guard, state_bytes);
  }

 private:
  // Scratch.

  ScratchNeeds needs_of(const Request& request) const {
    const CallTraits call = traits_of(request.call);
    ScratchNeeds needs{};
    needs.n = request.batch.size;
    needs.writes = call.kind != Kind::kRead;
    needs.groups = needs.writes && (!request.batch.distinct || options_.check_distinct);
    needs.inserts = call.inserts();
    needs.hands_back = request.evicted.rows != nullptr;
    needs.selects = request.results.missed.count != nullptr;
    needs.rebalances = storage_.may_have_tiers() && call.kind == Kind::kUse;
    needs.sorts_rows =
        needs.rebalances || (storage_.may_have_tiers() && request.rows_out != nullptr);
    if (needs.groups && call.on_hit == OnHit::kAdd) needs.tree_bytes = tree_bytes(needs.n);
    return needs;
  }

  size_t tree_bytes(size_t n) const {
    return SumTree::bytes(n, sum_row_bytes(element_.type, options_.dim));
  }

  static size_t scratch_bytes(const ScratchNeeds& needs) {
    return measure([&](Arena& arena) { BatchScratch::lay_out<Queue>(arena, needs); });
  }

  size_t most_scratch_bytes(size_t n) const {
    return scratch_bytes(ScratchNeeds::most(n, tree_bytes(n), storage_.may_have_tiers())) +
           kAlignment;
  }

  static bool lent(const Workspace& workspace) {
    return workspace.memory != nullptr || workspace.bytes != 0;
  }

  void check_workspace(CallChecks& checks, const Workspace& workspace, size_t n) const {
    if (lent(workspace)) checks.workspace(workspace, n, most_scratch_bytes(n));
  }

  static Access access_for(const ScratchNeeds& needs, const Context& context) {
    if (needs.writes) return Access::kWrite;
    const bool borrows = (needs.selects || needs.sorts_rows) && !lent(context.workspace);
    return borrows ? Access::kReadAlone : Access::kRead;
  }

  BatchScratch take_scratch(const TableGuard& guard, const ScratchNeeds& needs,
                            const Workspace& workspace) {
    if (!needs.writes && !needs.selects && !needs.sorts_rows) return {};
    Arena arena(lent(workspace) ? align_up(workspace.memory)
                                : this->borrow_scratch(guard, scratch_bytes(needs)));
    return BatchScratch::lay_out<Queue>(arena, needs);
  }

  HostOrder<Queue> host_order(const TableGuard& guard, const BatchScratch& scratch) const {
    return {guard.queue(),
            storage_.has_tiers() ? scratch.jobs : JobList(),
            scratch.temporary,
            {&root()->rows}};
  }

  // Writing.

  void write_batch(const CallChecks& checks, const TableGuard& guard, const Request& request,
                   const BatchScratch& scratch) {
    const CallTraits call = traits_of(request.call);
    const Queue& queue = guard.queue();
    const size_t n = request.batch.size;
    const Groups& groups = scratch.grouping.groups;
    if (groups.leaders != nullptr) group_batch(checks, queue, request, scratch);

    const Write write(root(), request, groups, scratch);
    if (call.inserts()) {
      this->grow_to_fit(guard, n, IsNewKey{write, request.accumulate}, &scratch.counts->new_keys);
    }
    if (call.kind == Kind::kUse) {
      use_batch(host_order(guard, scratch), write,
                {storage_.capacity(), options_.dim, storage_.layout(), element_.type}, request,
                scratch);
    } else if (call.kind == Kind::kErase) {
      this->remove(guard, [&] { erase_batch(queue, write); });
    } else {
      queue.for_each(n, ChangePins{write, call.kind == Kind::kPin});
    }
    report_batch(queue, write, storage_.layout().row_bytes, request, scratch);
  }

  /// If the caller's function throws, the write still runs to its end, to let go of its rows.
  void scatter_batch(const CallChecks& checks, const TableGuard& guard, Request request,
                     const BatchScratch& scratch) {
    std::exception_ptr failure;
    const ScatterHook& hook = *request.scatter;
    const auto catching = [&](const Launch& launch, const ScatterTargets& targets) {
      try {
        hook(launch, targets);
      } catch (...) {
        failure = std::current_exception();
      }
    };
    const ScatterHook catching_hook = std::cref(catching);
    request.scatter = &catching_hook;
    write_batch(checks, guard, request, scratch);
    if (failure) std::rethrow_exception(failure);
  }

  void group_batch(const CallChecks& checks, const Queue& queue, const Request& request,
                   const BatchScratch& scratch) const {
    const Batch& batch = request.batch;
    if (!batch.distinct && !traits_of(request.call).combines_runs()) {
      return find_leaders(queue, batch.keys, storage_.hash_seed(), request.few_repeats,
                          scratch.grouping, scratch.temporary);
    }
    group_keys(queue, batch.keys, request.accumulate, Stability::kStable, scratch.grouping,
               scratch.temporary);
    if (!batch.distinct) return;
    const size_t distinct = fetch(queue, scratch.grouping.groups.runs(batch.size).actual);
    if (distinct == batch.size) return;
    checks.fail("batch.distinct is set, but its " + std::to_string(batch.size) +
                " keys have only " + std::to_string(distinct) + " distinct values");
  }

  // Sweeping.

  Sweep whole_table() const { return Sweep::whole_table(root(), storage_.capacity()); }

  static void select(const TableGuard& guard, const Sweep& sweep, const Selection& selection) {
    if (selection.hook != nullptr) return (*selection.hook)(guard.queue().launch(), sweep);
    run_sweep(guard.queue(), sweep, MatchesFilter{selection.filter});
  }

  // Removing.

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
    if (count != nullptr) fill(queue, count, 1, erased);
  }

  // With a store.

  void refuse_store(const CallChecks& checks, const char* way_out) const {
    if (backing_)
      checks.fail(std::string("it cannot reach the keys in the table's store. Use ") + way_out);
  }

  void count_stored(const CallChecks& checks, const MatchesFilter& filter, size_t* count,
                    Stream stream) {
    const TableGuard guard(*this, stream, Access::kReadAlone);
    this->check_may_wait(checks, guard);
    const StoredEntries::Cursor next = this->backing()->scan(guard);
    size_t matches = 0;
    while (const StoredEntry* entry = next())
      matches += filter.matches(entry->key, entry->score) ? 1 : 0;
    fill(guard.queue(), count, 1, matches);
  }

  static void zero(const TableGuard& guard, size_t* count) {
    if (count != nullptr) fill(guard.queue(), count, 1, size_t{0});
  }

  Prefetcher<Backend> prefetcher_{memory_, kForTable};
  ForkSafe<std::mutex> reading_mutex_;
};

}  // namespace emberkv::detail
