// What a reader and a writer share: the table's lock, its numbers, and the baseline.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>

#include "emberkv/errors.h"
#include "src/checkpoint/snapshot/changes.h"
#include "src/table/internal_table.h"

namespace emberkv::detail {

/// Some of the table's memory, which any thread may free while the table lives.
template <class Backend>
std::shared_ptr<std::byte> take_shared(InternalTable<Backend>& table, MemoryKind kind, size_t bytes,
                                       const char* purpose) {
  const typename Backend::InternalStream internal(table.backend());
  const std::shared_ptr<Buffer> buffer(
      new Buffer(table.memory().of_kind(kind), bytes, internal.stream(), purpose),
      [&backend = table.backend()](Buffer* used) {
        const typename Backend::InternalStream on_its_gpu(backend);
        delete used;
      });
  internal.wait();
  return {buffer, buffer->data()};
}

template <class Backend>
class Session {
  std::optional<typename Backend::InternalStream> closing_;  // First, so that it outlives `guard_`.

 public:
  using Table = InternalTable<Backend>;
  using TableGuard = typename Table::TableGuard;

  /// A caller may hold sessions on several tables and run its own code between their calls, so each
  /// call makes the table's GPU current for itself.
  struct Scope : Backend::Scope {
    explicit Scope(const Session& session)
        : Backend::Scope(session.table.backend(), session.call_) {}
  };

  Session(Table& table, const Training& training, const char* call, Stream stream, Access access)
      : table(table), training(training), guard_(take_guard(table, stream, access)), call_(call) {
    typename Table::CallChecks(table, call).outside_capture(guard(), "a call that waits");
  }

  /// For the owner's destructor: makes the table's GPU current until it is unlocked.
  void begin_closing() noexcept { closing_.emplace(table.backend()); }

  const TableGuard& guard() const { return *guard_; }
  const typename Backend::Queue& queue() const { return guard().queue(); }
  const RowLayout& layout() const { return table.storage(guard()).layout(); }
  Root* root() const { return table.root(); }
  size_t capacity() const { return table.storage(guard()).capacity(); }
  size_t blocks() const { return divide_up(training.admission_counters, kBlockCounters); }

  /// How many row, block or slot numbers a section's items are among.
  size_t numbers_of(Section section) const {
    if (section == Section::kRefusals) return table.storage(guard()).refusal_slots();
    return section == Section::kAdmission ? blocks() : capacity();
  }

  /// `total` is scratch.
  size_t count(const IsWanted& wanted, uint64_t* total) const {
    fill(queue(), total, 1, uint64_t{0});
    queue().count(numbers_of(wanted.query.section), wanted, Tally{total});
    return fetch(queue(), total);
  }

  template <class LayOut>
  Buffer take_scratch(const LayOut& lay_out) const {
    return allocate_laid_out(table.memory(), lay_out, guard().stream(), "a checkpoint's scratch");
  }

  TableCounters counters() const {
    const Scope scope(*this);
    const Pool pool = fetch(queue(), &root()->pool);
    Calendar calendar = pool.calendar_now();
    const bool needs_first_time =
        scores_have_epochs(pool.policy) || (calendar.lacks_ages() && !may_be_date(calendar.epoch));
    if (!needs_first_time) calendar.first_time = 0;
    TableCounters counters{pool.capacity,
                           pool.size,
                           fetch(queue(), &root()->counters.inserts),
                           pool.clock,
                           pool.uses_since_decay,
                           pool.halvings,
                           static_cast<const Dates&>(calendar),
                           calendar.knows_time()};
    if (const auto* backing = table.backing()) {
      counters.capacity = table.capacity_for_keys();
      counters.size += backing->statistics().size;
      counters.store_owner = backing->entries().owner();
    }
    if (training.steps == nullptr) return counters;
    counters.steps = fetch(queue(), training.steps);
    counters.counted_since_halving = fetch(queue(), training.counted_since_halving);
    counters.lr = fetch(queue(), training.lr);
    return counters;
  }

  /// From now on, changes are those since `rows`.
  void compare_with(RowBaseline& rows) {
    rows_ = &rows;
    if (table.backing() != nullptr) return;
    const auto saved_rows = [](auto& memory) { return reinterpret_cast<SavedRow*>(memory.get()); };
    if (rows.capacity < capacity()) {
      auto larger = take_shared(table, Backend::kMemory, capacity() * sizeof(SavedRow),
                                "a publisher's fingerprints");
      queue().for_each(capacity(),
                       ExtendBaseline{saved_rows(rows.memory), rows.capacity, saved_rows(larger)});
      queue().wait();
      rows = {larger, capacity()};
    }
    published_ = saved_rows(rows.memory);
  }

  Compared compared() const { return {root(), published_}; }
  bool has_baseline() const { return rows_ != nullptr || table.options().track_changes; }

  /// For a table with a store.
  std::shared_ptr<StoreBaseline>& store_baseline() const {
    return rows_ != nullptr ? rows_->of_store : table.backing()->baseline;
  }

  void compare(Comparison comparison) const {
    compare_rows(queue(), compared(), capacity(), layout(), comparison);
  }

  void set_baseline(Comparison comparison) const {
    if (!has_baseline()) return;
    const Scope scope(*this);
    if (auto* backing = table.backing()) {
      store_baseline() = backing->begin_baseline(guard());
    } else {
      compare(comparison);
    }
    if (rows_ == nullptr) {
      queue().for_each(std::max<size_t>(blocks(), 1), AcceptTheRest{root(), training});
    }
    queue().wait();
  }

  Table& table;
  const Training training;

 private:
  /// The tables of an Embeddings have one lock between them, which a thread's sessions share.
  static std::shared_ptr<TableGuard> take_guard(Table& table, Stream stream, Access access) {
    thread_local std::map<const Backend*, std::weak_ptr<TableGuard>> taken;
    for (auto each = taken.begin(); each != taken.end();) {
      each = each->second.expired() ? taken.erase(each) : std::next(each);
    }
    std::weak_ptr<TableGuard>& own = taken[&table.backend()];
    std::shared_ptr<TableGuard> guard = own.lock();
    if (guard == nullptr) own = guard = std::make_shared<TableGuard>(table, stream, access);
    return guard;
  }

  std::shared_ptr<TableGuard> guard_;
  const char* call_;
  RowBaseline* rows_ = nullptr;
  SavedRow* published_ = nullptr;
};

}  // namespace emberkv::detail
