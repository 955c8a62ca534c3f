// The table, written once for both backends. Every call checks its arguments, takes its turn, takes
// its scratch, and only then runs the passes that change things.
#pragma once

#include <algorithm>

#include "emberkv/table_core.h"
#include "src/memory/scratch.h"
#include "src/table/checks.h"
#include "src/table/export.h"
#include "src/table/pins.h"
#include "src/table/read.h"
#include "src/table/remove.h"
#include "src/table/storage.h"
#include "src/table/sweep.h"
#include "src/table/table_lock.h"
#include "src/table/upsert.h"

namespace emberkv::detail {

template <class Backend>
class Table final : public TableCore {
  using Queue = typename Backend::Queue;
  using Aside = typename Backend::Aside;

 public:
  /// The options have been checked.
  Table(const Options& options, const Element& element)
      : options_(options),
        element_(element),
        row_bytes_(options.dim * element.bytes),
        backend_(options),
        memory_{options.allocator, Backend::kMemory},
        storage_(memory_, row_bytes_),
        scratch_(memory_) {
    const typename Backend::Scope scope(backend_, "HashTable");
    const Aside aside(backend_);
    backend_.set_team_memory(storage_.allocate_root(backend_.team_bytes(), aside.stream()));
    storage_.begin(Turn(*this, aside.stream(), Access::kWrite).queue(), aside.stream(), options);
    aside.wait();
  }

  ~Table() override {
    const Aside aside(backend_);
    backend_.wait_for_calls();
    scratch_.release(aside.stream());
    storage_.release(aside.stream());
    aside.try_to_wait();
  }

  void run(const Request& request, const Context& context) override {
    const CallTraits call = traits_of(request.call);
    const size_t n = request.batch.size;
    Entry entry(*this, call.name);
    entry.request(request);
    check_workspace(entry, context.workspace, n);
    entry.buffers(backend_);

    const ScratchNeeds needs = needs_of(request);
    const Turn turn(*this, context.stream, access_for(needs, context));
    if (n == 0) {
      zero(turn, request.evicted.count);
      zero(turn, request.results.missed.count);
      return;
    }
    if (call.inserts() && can_grow()) {
      entry.outside_capture(turn, "a table that may still grow: reserve(max_capacity()) first");
    }
    if (call.kind != Kind::kRead && request.batch.distinct && options_.check_distinct) {
      entry.outside_capture(turn, "options.check_distinct, which waits");
    }

    const BatchScratch scratch = take_scratch(turn, needs, context.workspace);
    if (call.kind == Kind::kRead) {
      read_batch(turn.queue(), state(), row_bytes_, request, scratch);
    } else {
      write_batch(entry, turn, request, scratch);
    }
    if (needs.selects) list_missed(turn.queue(), request, scratch);
  }

  void export_batch(Page page, const Selection& selection, const Entries<void>& out,
                    const Context& context) override {
    Entry entry(*this, "export_batch");
    entry.at_most("page.size", page.size, "kMaxBatch", kMaxBatch);
    entry.at_most("page.first", page.first, "what page.size leaves of a size_t", ~page.size);
    entry.entries(out, page.size);
    entry.filter(selection.filter);
    check_workspace(entry, context.workspace, page.size);
    entry.buffers(backend_);

    ScratchNeeds needs{};
    needs.n =
        std::min(page.size, options_.max_capacity - std::min(page.first, options_.max_capacity));
    needs.selects = true;
    const Turn turn(*this, context.stream, access_for(needs, context));
    if (needs.n == 0) return zero(turn, out.count);

    const BatchScratch scratch = take_scratch(turn, needs, context.workspace);
    Sweep sweep{state(), needs.n, page.first};
    sweep.flags = scratch.flags;
    select(turn, sweep, selection);
    uint32_t* count = &scratch.counts->selected;
    turn.queue().select(scratch.flags, scratch.selected, count, needs.n, scratch.temporary);
    export_entries(turn.queue(), state(), row_bytes_,
                   SelectedRows{page.first, scratch.selected, count}, needs.n, out);
  }

  void count_if(const Selection& selection, size_t* count, Stream stream) override {
    Entry entry(*this, "count_if");
    entry.filter(selection.filter);
    entry.count(count, true);
    entry.buffers(backend_);
    const Turn turn(*this, stream, Access::kRead);
    Sweep sweep = whole_table();
    sweep.count = count;
    zero(turn, count);
    select(turn, sweep, selection);
  }

  void erase_if(const Selection& selection, size_t* count, Stream stream) override {
    Entry entry(*this, "erase_if");
    entry.filter(selection.filter);
    remove_marked(entry, count, stream,
                  [&](const Turn& turn, const Sweep& sweep) { select(turn, sweep, selection); });
  }

  void expire(uint64_t age, size_t* count, Stream stream) override {
    Entry entry(*this, "expire");
    if (options_.policy == Policy::kLfu || options_.policy == Policy::kCustom) {
      entry.fail("the scores of this table's policy hold no age; erase_if takes a range of scores");
    }
    remove_marked(entry, count, stream, [&](const Turn& turn, const Sweep& sweep) {
      run_sweep(turn.queue(), sweep, OlderThan{age});
    });
  }

  void for_each(const SweepHook& hook, Stream stream) override {
    const Entry entry(*this, "for_each");
    const Turn turn(*this, stream, Access::kWrite);
    hook(turn.queue().launch(), whole_table());
  }

  void evict(size_t n, const Entries<void>& out, Stream stream) override {
    Entry entry(*this, "evict");
    n = std::min(n, options_.max_capacity);
    entry.entries(out, n);
    entry.buffers(backend_);
    const Turn turn(*this, stream, Access::kWrite);
    if (n == 0) return zero(turn, out.count);
    turn.queue().run_team(storage_.capacity(), RemoveColdest{state(), static_cast<uint32_t>(n)});
    export_entries(turn.queue(), state(), row_bytes_, FreedRows{}, n, out);
  }

  void clear(Stream stream) override {
    const Entry entry(*this, "clear");
    storage_.clear(Turn(*this, stream, Access::kWrite).queue());
  }

  void reserve(size_t capacity, Stream stream) override {
    const Entry entry(*this, "reserve");
    entry.at_most("capacity", capacity, "max_capacity()", options_.max_capacity);
    const Turn turn(*this, stream, Access::kWrite);
    if (capacity <= storage_.capacity()) return;
    entry.outside_capture(turn, "growth, which allocates");
    storage_.grow(turn.queue(), turn.stream(), capacity);
  }

  void set_epoch(uint32_t epoch, Stream stream) override {
    const Entry entry(*this, "set_epoch");
    if (options_.policy != Policy::kEpochLru && options_.policy != Policy::kEpochLfu) {
      entry.fail("only Policy::kEpochLru and Policy::kEpochLfu have epochs");
    }
    fill(Turn(*this, stream, Access::kWrite).queue(), &state()->pool.epoch, 1, epoch);
  }

  Statistics statistics(Stream stream) override {
    const Entry entry(*this, "size or statistics");
    const Turn turn(*this, stream, Access::kRead);
    entry.outside_capture(turn, "a call that waits");
    const State copy = turn.queue().fetch(state());
    const Counters& counts = copy.counters;
    Statistics statistics{copy.pool.size, copy.pool.capacity, counts.hits,    counts.misses,
                          counts.inserts, counts.evictions,   counts.refusals};
    const bool on_gpu = memory_.kind == MemoryKind::kDevice;
    (on_gpu ? statistics.device_bytes : statistics.host_bytes) = memory_.bytes_held;
    return statistics;
  }

  size_t capacity() const override {
    const TableLock::Guard guard(lock_, Access::kRead);
    return storage_.capacity();
  }

  size_t workspace_bytes(size_t n) const override {
    const Entry entry(*this, "workspace_bytes");
    entry.at_most("n", n, "kMaxBatch", kMaxBatch);
    return most_scratch_bytes(n);
  }

  const Options& options() const override { return options_; }
  State* state() const override { return storage_.state(); }

 private:
  /// A call's right to the table, among host threads and then among streams.
  class Turn : TableLock::Guard, public Backend::Turn {
   public:
    Turn(Table& table, Stream stream, Access access)
        : TableLock::Guard(table.lock_, access), Backend::Turn(table.backend_, stream, access) {}
  };

  /// Spans a public call.
  class Entry : Backend::Scope, public Checks {
   public:
    Entry(const Table& table, const char* name)
        : Backend::Scope(table.backend_, name), Checks(name, table.options_, table.element_) {}

    void outside_capture(const Turn& turn, const char* obstacle) const {
      if (turn.capturing()) fail(std::string("a graph cannot capture ") + obstacle);
    }
  };

  // Scratch.

  ScratchNeeds needs_of(const Request& request) const {
    const CallTraits call = traits_of(request.call);
    ScratchNeeds needs{};
    needs.n = request.batch.size;
    needs.writes = call.kind != Kind::kRead;
    needs.groups = needs.writes && (!request.batch.distinct || options_.check_distinct);
    needs.admits = call.inserts();
    needs.hands_back = request.evicted.rows != nullptr;
    needs.selects = request.results.missed.count != nullptr;
    if (needs.groups && call.on_hit == OnHit::kAdd) needs.tree_bytes = tree_bytes(needs.n);
    return needs;
  }

  size_t tree_bytes(size_t n) const { return Deltas::tree_bytes(n, element_.type, options_.dim); }

  static size_t scratch_bytes(const ScratchNeeds& needs) {
    return measure([&](Arena& arena) { BatchScratch::lay_out<Queue>(arena, needs); });
  }

  size_t most_scratch_bytes(size_t n) const {
    return scratch_bytes(ScratchNeeds::most(n, tree_bytes(n))) + kAlignment;
  }

  static bool lent(const Workspace& workspace) {
    return workspace.memory != nullptr || workspace.bytes != 0;
  }

  void check_workspace(Entry& entry, const Workspace& workspace, size_t n) const {
    if (lent(workspace)) entry.workspace(workspace, n, most_scratch_bytes(n));
  }

  /// A read that borrows the table's scratch cannot overlap another call.
  static Access access_for(const ScratchNeeds& needs, const Context& context) {
    const bool borrows = needs.selects && !lent(context.workspace);
    return needs.writes || borrows ? Access::kWrite : Access::kRead;
  }

  BatchScratch take_scratch(const Turn& turn, const ScratchNeeds& needs,
                            const Workspace& workspace) {
    if (!needs.writes && !needs.selects) return {};
    Arena arena(lent(workspace) ? align_up(workspace.memory)
                                : own_scratch(turn, scratch_bytes(needs)));
    return BatchScratch::lay_out<Queue>(arena, needs);
  }

  std::byte* own_scratch(const Turn& turn, size_t bytes) {
    if (!turn.capturing()) {
      if (!scratch_.holds(bytes)) scratch_.grow(bytes, turn.stream());
      return scratch_.data();
    }
    if (!scratch_.holds(bytes)) {
      // Memory allocated on the captured stream would belong to the graph. Nothing orders the
      // table's own stream after earlier calls, so the old scratch is kept rather than freed on it.
      const Aside aside(backend_);
      scratch_.keep();
      scratch_.grow(bytes, aside.stream());
      aside.wait();
    }
    scratch_.keep();
    return scratch_.data();
  }

  // Writing.

  void write_batch(const Entry& entry, const Turn& turn, const Request& request,
                   const BatchScratch& scratch) {
    const CallTraits call = traits_of(request.call);
    const Queue& queue = turn.queue();
    const size_t n = request.batch.size;
    const Groups& groups = scratch.grouping.groups;
    if (groups.leaders != nullptr) {
      group_keys(queue, request.batch.keys, request.accumulate,
                 call.combines_runs() ? Stability::kStable : Stability::kAnyOrder, scratch.grouping,
                 scratch.temporary);
      const size_t distinct = request.batch.distinct ? queue.fetch(groups.runs(n).actual) : n;
      if (distinct < n) {
        entry.fail("batch.distinct is set, but its " + std::to_string(n) + " keys have only " +
                   std::to_string(distinct) + " distinct values");
      }
    }

    const Write write(state(), request, groups, scratch);
    if (call.inserts() && can_grow())
      grow_to_fit(turn, IsNewKey{write, request.accumulate}, scratch);
    if (call.kind == Kind::kUse) {
      use_batch(queue, write, {storage_.capacity(), options_.dim, row_bytes_, element_.type},
                request, scratch);
    } else if (call.kind == Kind::kErase) {
      erase_batch(queue, write);
    } else {
      queue.for_each(n, ChangePins{write, call.kind == Kind::kPin});
    }
    report_batch(queue, write, row_bytes_, request, scratch);
  }

  bool can_grow() const { return storage_.capacity() < options_.max_capacity; }

  /// The host keeps a bound on the size, and waits for the true figure only once that is too high.
  void grow_to_fit(const Turn& turn, const IsNewKey& is_new, const BatchScratch& scratch) {
    const Queue& queue = turn.queue();
    size_t size_after = size_bound_ + is_new.batch.size;
    if (size_after > storage_.capacity()) {
      uint64_t* new_keys = &scratch.counts->new_keys;
      zero(turn, new_keys);
      queue.count(is_new.batch.size, is_new, Tally{new_keys});
      size_after = queue.fetch(new_keys) + queue.fetch(&state()->pool.size);
    }
    if (size_after > storage_.capacity()) {
      storage_.grow(queue, turn.stream(),
                    std::min(options_.max_capacity, std::max(size_after, 2 * storage_.capacity())));
    }
    size_bound_ = size_after;
  }

  // Sweeping.

  Sweep whole_table() const { return Sweep::whole_table(state(), storage_.capacity()); }

  static void select(const Turn& turn, const Sweep& sweep, const Selection& selection) {
    if (selection.hook != nullptr) return (*selection.hook)(turn.queue().launch(), sweep);
    run_sweep(turn.queue(), sweep, MatchesFilter{selection.filter});
  }

  template <class Mark>
  void remove_marked(Entry& entry, size_t* count, Stream stream, const Mark& mark) {
    entry.count(count, false);
    entry.buffers(backend_);
    const Turn turn(*this, stream, Access::kWrite);
    Sweep sweep = whole_table();
    sweep.mark = true;
    mark(turn, sweep);
    turn.queue().run_team(storage_.capacity(), RemoveMarked{state(), count});
  }

  static void zero(const Turn& turn, size_t* count) {
    if (count != nullptr) fill(turn.queue(), count, 1, size_t{0});
  }

  const Options options_;
  const Element element_;
  const size_t row_bytes_;
  Backend backend_;

  mutable TableLock lock_;  // Guards all below.
  MemorySource memory_;
  Storage storage_;
  Scratch scratch_;
  size_t size_bound_ = 0;  // Kept up only while the table can grow.
};

}  // namespace emberkv::detail
