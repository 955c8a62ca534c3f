// The table's calls on batches and pages, written once for both backends. Every call checks its
// arguments, takes the lock, takes its scratch, and only then runs the passes that change things.
#pragma once

#include <algorithm>
#include <exception>

#include "src/table/passes/export.h"
#include "src/table/passes/pins.h"
#include "src/table/passes/read.h"
#include "src/table/passes/remove.h"
#include "src/table/passes/upsert.h"
#include "src/table/whole_table_calls.h"
#include "src/tiers/prefetcher.h"

namespace emberkv::detail {

template <class Backend>
class Table final : public WholeTableCalls<Backend> {
  using Base = WholeTableCalls<Backend>;
  using Queue = typename Backend::Queue;
  using Base::backend_, Base::backing_, Base::element_, Base::memory_, Base::options_,
      Base::storage_;
  using Base::refuse_store, Base::select, Base::set_count;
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
      set_count(guard, request.evicted.count, 0);
      set_count(guard, request.results.missed.count, 0);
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
    if (needs.n == 0) return set_count(guard, out.count, 0);

    const BatchScratch scratch = take_scratch(guard, needs, context.workspace);
    Sweep sweep{root(), needs.n, page.first};
    sweep.flags = scratch.flags;
    select(guard, sweep, selection);
    uint32_t* count = &scratch.counts->selected;
    guard.queue().select(scratch.flags, scratch.selected, count, needs.n, scratch.temporary);
    export_entries(guard.queue(), root(), storage_.layout().row_bytes,
                   SelectedRows{page.first, scratch.selected, count}, needs.n, out);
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

  Prefetcher<Backend> prefetcher_{memory_, kForTable};
};

}  // namespace emberkv::detail
