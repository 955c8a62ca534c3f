// What a table owns, and how a call gets the use of it: its turn, scratch and room for new keys.
#pragma once

#include <algorithm>
#include <string>

#include "emberkv/table_core.h"
#include "src/memory/scratch.h"
#include "src/table/checks.h"
#include "src/table/storage.h"
#include "src/table/table_lock.h"

namespace emberkv::detail {

template <class Backend>
class TableBase : public TableCore {
  using Aside = typename Backend::Aside;

 public:
  /// A call's right to the table, among host threads and then among streams.
  class Turn : TableLock::Guard, public Backend::Turn {
   public:
    Turn(TableBase& table, Stream stream, Access access)
        : TableLock::Guard(table.lock_, access), Backend::Turn(table.backend_, stream, access) {}
  };

  /// Spans a public call.
  class Entry : Backend::Scope, public Checks {
   public:
    Entry(const TableBase& table, const char* name)
        : Backend::Scope(table.backend_, name), Checks(name, table.options_, table.element_) {}

    void outside_capture(const Turn& turn, const char* obstacle) const {
      if (turn.capturing()) fail(std::string("a graph cannot capture ") + obstacle);
    }
  };

  /// The options have been checked.
  TableBase(const Options& options, const Element& element, size_t state_bytes)
      : options_(options),
        element_(element),
        layout_(options.dim * element.bytes, state_bytes),
        backend_(options),
        memory_{std::make_shared<Ledger>(options.allocator), Backend::kMemory},
        storage_(memory_, Backend::kSharedMemory, layout_, options),
        scratch_(memory_) {
    const typename Backend::Scope scope(backend_, "HashTable");
    const Aside aside(backend_);
    std::byte* team_memory = storage_.allocate_root(backend_.team_bytes(), aside.stream());
    backend_.set_team_memory(team_memory);
    const Turn turn(*this, aside.stream(), Access::kWrite);
    fill(turn.queue(), team_memory, backend_.team_bytes(), std::byte{0});
    storage_.begin(turn.queue(), aside.stream(), options);
    aside.wait();
  }

  ~TableBase() override {
    when_idle([&](Stream stream) {
      scratch_.release(stream);
      storage_.release(stream);
    });
  }

  size_t capacity() const override {
    const TableLock::Guard guard(lock_, Access::kRead);
    return storage_.capacity();
  }

  const Options& options() const override { return options_; }
  State* state() const override { return storage_.state(); }
  const Backend& backend() const { return backend_; }
  const Element& element() const { return element_; }
  const RowLayout& layout() const { return layout_; }
  const MemorySource& memory() const { return memory_; }
  size_t capacity(const Turn& /*turn*/) const { return storage_.capacity(); }

  /// For destructors: runs release(stream) once all calls have finished.
  template <class Release>
  void when_idle(const Release& release) noexcept {
    const TableLock::Guard guard(lock_, Access::kWrite);
    const Aside aside(backend_);
    backend_.wait_for_calls();
    release(aside.stream());
    aside.try_to_wait();
  }

  // The rest is for a call that has a turn to write.

  Storage& storage(const Turn& /*turn*/) { return storage_; }

  std::byte* borrow_scratch(const Turn& turn, size_t bytes) {
    return borrow(scratch_, turn, bytes);
  }

  std::byte* borrow(Scratch& scratch, const Turn& turn, size_t bytes) {
    if (!turn.capturing()) {
      if (!scratch.holds(bytes)) scratch.grow(bytes, turn.stream());
      return scratch.data();
    }
    if (!scratch.holds(bytes)) {
      // Memory allocated on the captured stream would belong to the graph. Nothing orders the
      // table's own stream after earlier calls, so the old scratch is kept rather than freed on it.
      const Aside aside(backend_);
      scratch.keep();
      scratch.grow(bytes, aside.stream());
      aside.wait();
    }
    scratch.keep();
    return scratch.data();
  }

  void check_may_insert(const Entry& entry, const Turn& turn) const {
    if (!can_grow()) return;
    entry.outside_capture(turn, "a table that may still grow: reserve(max_capacity()) first");
  }

  /// Makes room for those of n keys for which is_new(i) holds; `counter` is scratch. The host keeps
  /// a bound on the size, and waits for the true figure only once that is too high.
  template <class IsNew>
  void grow_to_fit(const Turn& turn, size_t n, const IsNew& is_new, uint64_t* counter) {
    if (!can_grow()) return;
    const auto& queue = turn.queue();
    size_t size_after = size_bound_ + n;
    if (size_after > storage_.capacity()) {
      fill(queue, counter, 1, uint64_t{0});
      queue.count(n, is_new, Tally{counter});
      size_after = fetch(queue, counter) + fetch(queue, &state()->pool.size);
    }
    if (size_after > storage_.capacity()) {
      grow_to(turn, std::min(options_.max_capacity, std::max(size_after, 2 * storage_.capacity())));
    }
    size_bound_ = size_after;
  }

  void grow_to(const Turn& turn, size_t capacity) {
    if (capacity > storage_.capacity()) storage_.grow(turn.queue(), turn.stream(), capacity);
  }

  /// Makes ready for a prefetch of n keys.
  void reserve_spares(const Turn& turn, Courier courier, size_t n) {
    storage_.reserve_spares(turn.queue(), turn.stream(), courier, n);
  }
  void leave_room_aside(const Turn& /*turn*/) { backend_.leave_room_aside(); }

  /// For a call that adds keys without grow_to_fit().
  void set_size_bound(const Turn& /*turn*/, size_t size) { size_bound_ = size; }

 protected:
  const Options options_;
  const Element element_;
  const RowLayout layout_;
  Backend backend_;
  const MemorySource memory_;

  mutable TableLock lock_;  // Guards all below.
  Storage storage_;

 private:
  bool can_grow() const { return storage_.capacity() < options_.max_capacity; }

  Scratch scratch_;
  size_t size_bound_ = 0;  // Kept up only while the table can grow.
};

}  // namespace emberkv::detail
