// An update of a replica. All that takes long is done aside, on a stream of its own, so that the
// commit keeps readers out only to move the changed rows, or to swap two pointers.
#pragma once

#include <deque>
#include <optional>

#include "emberkv/errors.h"
#include "src/embedding/trainer/table_trainer.h"
#include "src/serving/storage.h"
#include "src/sync/executor.h"

namespace emberkv::detail {

/// What the readers and an update share. The executor's lock guards it.
template <class Backend>
struct ServedTables {
  struct Table {
    RowEncoding encoding;
    ServingStorage storage = {};
    RowNumbers numbers = {};
  };

  ServedTables(const Options& options, size_t count)
      : options(options),
        memory{std::make_shared<TrackingAllocator>(options.allocator), Backend::kMemory},
        executor(options, memory, measure([&](Arena& arena) { lay_out(arena, count); })) {
    Arena arena(executor.first_root());
    lay_out(arena, count);
  }

  void lay_out(Arena& arena, size_t count) {
    roots = arena.take<Root>(count);
    on_device = arena.take<TableTrainer>(count);
  }

  // The pooling pass reaches a table through these, as it does in training.
  Root* roots = nullptr;
  TableTrainer* on_device = nullptr;

  const Options options;
  const MemorySource memory;
  Executor<Backend> executor;
  std::deque<Table> tables;
};

template <class Backend>
class UpdateOn final : public ServingUpdate {
  using Queue = typename Backend::Queue;

 public:
  explicit UpdateOn(ServedTables<Backend>& served)
      : served_(served),
        internal_(served.executor.backend),
        runner_(on_one_thread(served.options), false),
        staged_(served.tables.size()) {}

  void replace(size_t table, size_t capacity) override {
    run([&](const Queue& queue) { set_aside(queue, table, capacity); });
    staged_[table].numbers.emplace();
  }

  void change(size_t table, const Changes& changes) override {
    if (changes.size == 0) return;
    if (changes.size > kMaxBatch) {
      throw InvalidArgument("update: a delta has more than kMaxBatch keys of one table");
    }
    Staged& staged = staged_[table];
    RowNumbers& numbers =
        staged.numbers ? *staged.numbers : staged.numbers.emplace(served_.tables[table].numbers);
    run([&](const Queue& queue) {
      const size_t rows_before = numbers.next;
      stage(queue, table, changes, numbers);
      const size_t needed = numbers.next;
      if (needed > storage_of(table).capacity()) grow(queue, table, rows_before, needed);
      staged.edits.index = storage_of(table).index();
      staged.edits.table = storage_of(table).rows();
      if (!staged.storage) return;
      apply_edits(queue, std::exchange(staged.edits, {}));
      queue.wait();
    });
  }

  void set_unseen(size_t table, const EmbeddingTable& settings, uint64_t seed) override {
    staged_[table].trainer = TableTrainer::for_reading(settings, served_.roots + table, seed);
  }

  void commit(Stream stream) override {
    internal_.wait();
    {
      const typename Executor<Backend>::TableGuard guard(served_.executor, stream, Access::kWrite);
      if (guard.capturing()) throw InvalidArgument("update: a graph cannot capture it");
      for (size_t t = 0; t < staged_.size(); ++t) commit(guard.queue(), t);
    }
    runner_.run(stream, nullptr, [](const Queue& queue) { queue.wait(); });
  }

 private:
  /// After the commit it has the old storage, which no reader is using any more.
  struct Staged {
    std::optional<ServingStorage> storage;
    std::optional<RowNumbers> numbers;
    std::optional<TableTrainer> trainer;
    Edits edits = {};
    Buffer memory;
  };

  /// On the CPU, the readers keep the rest.
  static Options on_one_thread(Options options) {
    options.threads = 1;
    return options;
  }

  template <class Work>
  void run(const Work& work) {
    runner_.run(internal_.stream(), nullptr, work);
  }

  const ServingStorage& storage_of(size_t table) const {
    const std::optional<ServingStorage>& staged = staged_[table].storage;
    return staged ? *staged : served_.tables[table].storage;
  }

  ServingStorage new_storage(const Queue& queue, size_t table, size_t capacity) const {
    if (capacity > kMaxCapacity) throw InvalidArgument("update: a table outgrows kMaxCapacity");
    return {queue, served_.memory, internal_.stream(), capacity,
            served_.tables[table].encoding.bytes};
  }

  void set_aside(const Queue& queue, size_t table, size_t capacity) {
    staged_[table].storage.emplace(new_storage(queue, table, capacity));
  }

  void grow(const Queue& queue, size_t table, size_t rows_in_use, size_t needed) {
    const size_t roomy = std::min(rows_in_use + rows_in_use / 8, kMaxCapacity);
    ServingStorage larger = new_storage(queue, table, std::max(needed, roomy));
    larger.copy_from(queue, storage_of(table), rows_in_use);
    staged_[table].storage.emplace(std::move(larger));
  }

  /// Copies the changes to the device, and gives each key its row number.
  void stage(const Queue& queue, size_t table, const Changes& changes, RowNumbers& pool) {
    Staged& staged = staged_[table];
    const size_t n = changes.size;
    const size_t bytes = (n - changes.erased) * served_.tables[table].encoding.bytes;
    Edits& edits = staged.edits = {storage_of(table).index(), {}, n, changes.erased};
    const auto lay_out = [&](Arena& arena) {
      edits.keys = arena.take<Key>(n);
      edits.numbers = arena.take<RowNumber>(n);
      edits.kinds = arena.take<Edit>(n);
      edits.rows = arena.take<std::byte>(bytes);
    };
    allocate_laid_out(served_.memory, lay_out, internal_.stream(), "an update").swap(staged.memory);
    queue.copy_and_wait(edits.keys, changes.keys, n * sizeof(Key));
    if (bytes > 0) queue.copy_and_wait(edits.rows, changes.rows, bytes);
    queue.for_each(n, serving::Locate{edits});
    std::vector<RowNumber> numbers(n);
    queue.copy_and_wait(numbers.data(), edits.numbers, n * sizeof(RowNumber));

    const std::vector<bool> counts = last_occurrences(changes.keys, n, edits.index.seed);
    std::vector<Edit> kinds(n, Edit::kNone);
    for (size_t i = 0; i < n; ++i) {
      const bool present = numbers[i] != kNoRow;
      if (!counts[i] || (i < changes.erased && !present)) continue;
      kinds[i] = i < changes.erased ? Edit::kErase : present ? Edit::kAssign : Edit::kInsert;
      if (kinds[i] == Edit::kErase) pool.free.push_back(numbers[i]);
      if (kinds[i] == Edit::kInsert) numbers[i] = pool.take();
    }
    queue.copy_and_wait(edits.numbers, numbers.data(), n * sizeof(RowNumber));
    queue.copy_and_wait(edits.kinds, kinds.data(), n);
  }

  void commit(const Queue& queue, size_t t) {
    Staged& staged = staged_[t];
    auto& table = served_.tables[t];
    if (staged.edits.size > 0) apply_edits(queue, staged.edits);
    if (staged.numbers) std::swap(table.numbers, *staged.numbers);
    if (staged.trainer) fill(queue, served_.on_device + t, 1, *staged.trainer);
    if (!staged.storage) return;
    table.storage.swap(*staged.storage);
    fill(queue, &served_.roots[t].index, 1, table.storage.index());
    fill(queue, &served_.roots[t].rows, 1, table.storage.rows());
  }

  ServedTables<Backend>& served_;
  const typename Backend::InternalStream internal_;  // It must outlive the buffers.
  typename Backend::Runner runner_;
  std::deque<Staged> staged_;
};

}  // namespace emberkv::detail
