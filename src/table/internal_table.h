// The API that training, checkpoints and the HierarchicalKV layer have for running passes of their
// own on a table. Table, which adds the public calls, is built on it too. A call goes like this:
//
//   CallChecks checks(table, "name");           // Then check every argument.
//   TableGuard guard(table, stream, access);    // Then take all scratch.
//   guard.queue().for_each(n, Pass{table.root(), ...});
//
// A member that takes a guard may only be called while that is held.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include "emberkv/detail/table_core.h"
#include "src/memory/scratch.h"
#include "src/sync/executor.h"
#include "src/table/backing.h"
#include "src/table/calls/checks.h"
#include "src/table/passes/epochs.h"
#include "src/table/storage/storage.h"

namespace emberkv::detail {

template <class Backend>
class InternalTable : public TableCore {
  using InternalStream = typename Backend::InternalStream;

 public:
  /// Keeps other calls off the table, as far as `access` says, and has the queue for the passes.
  class TableGuard : public Executor<Backend>::TableGuard {
   public:
    TableGuard(InternalTable& table, Stream stream, Access access)
        : Executor<Backend>::TableGuard(*table.executor_, stream, access) {}
  };

  /// Spans a public call: makes the table's GPU current, and checks arguments.
  class CallChecks : Backend::Scope, public Checks {
   public:
    CallChecks(const InternalTable& table, const char* name)
        : Backend::Scope(table.backend_, name), Checks(name, table.options_, table.element_) {}

    /// Throws InvalidArgument, which names the obstacle, if a graph is capturing the stream.
    void outside_capture(const TableGuard& guard, const char* obstacle) const {
      if (guard.capturing()) fail(std::string("a graph cannot capture ") + obstacle);
    }
  };

  /// The table must be on this backend.
  static InternalTable& of(TableCore& table) {
    EMBERKV_ASSERT(table.options().device == Backend::kDevice);
    return static_cast<InternalTable&>(table);
  }

  /// The options have been checked.
  InternalTable(const Options& options, const Element& element, const EmbeddingSetup& setup)
      : options_(without_origin(options)),
        element_(element),
        memory_{std::make_shared<TrackingAllocator>(options.allocator), Backend::kMemory},
        executor_(
            setup.sibling != nullptr
                ? static_cast<const InternalTable*>(setup.sibling)->executor_
                : std::make_shared<Executor<Backend>>(options, memory_, sizeof(RootWithTiers))),
        backend_(executor_->backend),
        storage_(memory_, Backend::kSharedMemory,
                 RowLayout(options.dim * element.bytes, setup.state_bytes), options),
        scratch_(memory_) {
    checkpoint_lock =
        setup.sibling != nullptr ? setup.sibling->checkpoint_lock : std::make_shared<TableLock>();
    memory_.allocator->set_table_lock(&executor_->lock);
    const typename Backend::Scope scope(backend_, "HashTable");
    const InternalStream internal(backend_);
    const TableGuard guard(*this, internal.stream(), Access::kWrite);
    storage_.begin(guard.queue(), internal.stream(), options,
                   setup.sibling == nullptr ? executor_->first_root() : nullptr);
    if (options.store != nullptr)
      backing_.emplace(guard, options_, options.store_origin.get(), storage_, memory_);
    internal.wait();
  }

  ~InternalTable() override {
    when_idle([&](Stream stream) {
      if (backing_) backing_->release(stream);
      scratch_.release(stream);
      storage_.release(stream);
    });
  }

  size_t capacity() const override {
    const TableLock::Guard locked(executor_->lock, Access::kRead);
    return capacity_for_keys();
  }

  const Options& options() const override { return options_; }
  Root* root() const override { return storage_.root(); }
  TableLock& lock() const override { return executor_->lock; }

  const Backend& backend() const { return backend_; }
  const Element& element() const { return element_; }

  /// For buffers that count as the table's.
  const MemorySource& memory() const { return memory_; }

  uint64_t hash_seed() const { return storage_.hash_seed(); }
  bool may_have_tiers() const { return storage_.may_have_tiers(); }

  /// The capacity, the layout of the rows and the sizes of the tiers.
  const Storage& storage(const TableGuard& /*guard*/) const { return storage_; }

  /// Null without a store. Its calls wait, so check_may_wait() comes first.
  Backing<Backend>* backing() { return backing_ ? &*backing_ : nullptr; }

  void check_may_wait(const CallChecks& checks, const TableGuard& guard) const {
    if (backing_) checks.outside_capture(guard, "a call on a table with a store, which waits");
  }

  /// Leaves out the rows that a table with a store has added for a large call.
  size_t capacity_for_keys() const { return std::min(storage_.capacity(), options_.max_capacity); }

  /// For destructors: runs release(stream) once all calls have finished.
  template <class Release>
  void when_idle(const Release& release) noexcept {
    executor_->when_idle(release);
  }

  // Scratch, for a guard with Access::kReadAlone or Access::kWrite. Both may throw OutOfMemory.

  /// The table's own, which the next call reuses.
  std::byte* borrow_scratch(const TableGuard& guard, size_t bytes) {
    return borrow(scratch_, guard, bytes);
  }

  /// Enlarges the caller's scratch if need be, in a way that a graph can capture.
  std::byte* borrow(Scratch& scratch, const TableGuard& guard, size_t bytes) {
    if (!guard.capturing()) {
      if (!scratch.holds(bytes)) scratch.grow(bytes, guard.stream());
      return scratch.data();
    }
    if (!scratch.holds(bytes)) {
      // Memory allocated on the captured stream would belong to the graph. Nothing orders the
      // table's own stream after earlier calls, so the old scratch is kept rather than freed on it.
      const InternalStream internal(backend_);
      scratch.keep();
      scratch.grow(bytes, internal.stream());
      internal.wait();
    }
    scratch.keep();
    return scratch.data();
  }

  // Changes, for a guard with Access::kWrite.

  /// Throws InvalidArgument if an insert might wait, and a graph is capturing the stream.
  void check_may_insert(const CallChecks& checks, const TableGuard& guard) const {
    if (!can_grow()) return;
    checks.outside_capture(guard, "a table that may still grow: reserve(max_capacity()) first");
  }

  /// Makes room for those of n keys for which is_new(i) holds; `counter` is scratch. The host keeps
  /// a bound on the size, and waits for the true figure only once that is too high.
  template <class IsNew>
  void grow_to_fit(const TableGuard& guard, size_t n, const IsNew& is_new, uint64_t* counter) {
    if (!can_grow()) return;
    const auto& queue = guard.queue();
    size_t size_after = size_bound_ + n;
    if (size_after > storage_.capacity()) {
      fill(queue, counter, 1, uint64_t{0});
      queue.count(n, is_new, Tally{counter});
      size_after = fetch(queue, counter) + fetch(queue, &root()->pool.size);
    }
    if (size_after > storage_.capacity()) {
      grow_to(guard,
              std::min(options_.max_capacity, std::max(size_after, 2 * storage_.capacity())));
    }
    size_bound_ = size_after;
  }

  /// Does nothing if the table is that large already.
  void grow_to(const TableGuard& guard, size_t capacity) {
    if (capacity > storage_.capacity()) storage_.grow(guard.queue(), guard.stream(), capacity);
  }

  /// Runs passes that end in finish_removal(), and takes their keys out of the store too.
  template <class Passes>
  void remove(const TableGuard& guard, const Passes& passes) {
    backing_ ? backing_->erase(guard, passes) : passes();
  }

  /// Removes every key, pinned or not.
  void empty(const TableGuard& guard) {
    storage_.clear(guard.queue());
    if (backing_) backing_->clear();
  }

  /// Waits.
  Calendar fetch_calendar(const TableGuard& guard) const {
    return fetch(guard.queue(), &storage_.root()->pool).calendar_now();
  }

  /// Sets the clock and the dates to those of a load, which may keep the keys. Waits.
  void load_time(const TableGuard& guard, uint64_t clock, const Dates& dates, bool keeps_keys) {
    Pool* pool = &storage_.root()->pool;
    Calendar loaded = fetch_calendar(guard);
    const Dating dating = loaded.load(dates, clock, keeps_keys);
    if (options_.track_age && dating.has_effect()) {
      if (backing_) backing_->entries().date(dating);
      guard.queue().for_each(storage_.capacity(), DateRow{storage_.root(), dating});
    }
    fill(guard.queue(), &pool->calendar, 1, loaded);
    fill(guard.queue(), &pool->clock, 1, clock);
  }

  /// Gives every row this much state, all zeros. Keys, rows, scores and pins stay as they are.
  virtual void renew_state(const TableGuard& guard, size_t state_bytes) {
    storage_.renew_state(guard.queue(), guard.stream(), state_bytes);
    if (backing_) backing_->entries().renew_state(state_bytes);
  }

  /// Makes ready for a prefetch of n keys.
  void reserve_spares(const TableGuard& guard, PrefetchOwner owner, size_t n) {
    storage_.reserve_spares(guard.queue(), guard.stream(), owner, n);
  }

  /// Keeps later calls from waiting for the multiprocessors that a prefetch is using.
  void leave_room_for_prefetch(const TableGuard& /*guard*/) { backend_.leave_room_for_prefetch(); }

  /// For a call that adds keys without grow_to_fit().
  void set_size_bound(const TableGuard& /*guard*/, size_t size) { size_bound_ = size; }

 protected:
  const Options options_;
  const Element element_;
  const MemorySource memory_;
  const std::shared_ptr<Executor<Backend>> executor_;  // Its lock guards all below.
  Backend& backend_;
  Storage storage_;
  std::optional<Backing<Backend>> backing_;

 private:
  static Options without_origin(Options options) {
    options.store_origin = nullptr;
    return options;
  }

  /// With a store, Backing sees to that.
  bool can_grow() const { return !backing_ && storage_.capacity() < options_.max_capacity; }

  Scratch scratch_;
  size_t size_bound_ = 0;  // Kept up only while the table can grow.
};

}  // namespace emberkv::detail
