// A hash table from 64-bit keys to rows of `dim` elements, on a GPU or on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "emberkv/arguments.h"
#include "emberkv/errors.h"
#include "emberkv/options.h"
#include "emberkv/table_core.h"

namespace emberkv {

/// Calls take a batch of keys, and rows as one dense [batch.size, dim] array. They enqueue their
/// work on the stream and return; only those marked "Waits" block the host. Any thread may call on
/// any stream, and the calls act as if run one after another. A call that throws InvalidArgument or
/// OutOfMemory has changed nothing. docs/contract.md has the details.
template <class Value>
class HashTable {
  static_assert(std::is_trivially_copyable_v<Value>, "rows are moved as bytes");

 public:
  /// Waits. Throws DeviceError if the options ask for a GPU that is not there.
  explicit HashTable(const Options& options)
      : core_(detail::TableCore::make(options,
                                      {sizeof(Value), alignof(Value), kElementType<Value>})) {}

  /// For the library's other headers: a handle to a table that exists.
  explicit HashTable(std::shared_ptr<detail::TableCore> core) : core_(std::move(core)) {}

  HashTable(HashTable&&) noexcept = default;
  HashTable& operator=(HashTable&&) noexcept = default;
  HashTable(const HashTable&) = delete;
  HashTable& operator=(const HashTable&) = delete;

  // Reading. These leave scores alone, and may overlap one another.

  /// Copies out the keys' rows. The rows of absent keys are left as they were.
  void find(const Batch& batch, Value* rows, const Results<Value>& results = {},
            const Context& context = {}) const {
    run(Call::kFind, batch, nullptr, rows, results, context);
  }

  /// Reports on the keys without moving rows: for row numbers, addresses or scores.
  void find(const Batch& batch, const Results<Value>& results, const Context& context = {}) const {
    run(Call::kLocate, batch, nullptr, nullptr, results, context);
  }

  void contains(const Batch& batch, bool* found, const Context& context = {}) const {
    detail::Request request{Call::kContains, batch};
    request.found = found;
    core_->run(request, context);
  }

  // Inserting. A new key takes a free row, else a colder key's row, else it is refused. A batch
  // never evicts a key that it names, nor a pinned key. Of a repeated key, the last row counts.

  void insert_or_assign(const Batch& batch, const Value* rows, const Results<Value>& results = {},
                        const Context& context = {}) {
    run(Call::kInsertOrAssign, batch, rows, nullptr, results, context);
  }

  /// As insert_or_assign, and hands back the evicted keys, then the refused ones. `evicted` needs
  /// room for batch.size entries.
  void insert_and_evict(const Batch& batch, const Value* rows, const Entries<Value>& evicted,
                        const Results<Value>& results = {}, const Context& context = {}) {
    core_->run({Call::kInsertAndEvict, batch, rows, nullptr, detail::untyped(results),
                detail::untyped(evicted)},
               context);
  }

  /// `rows` brings the rows that new keys start with, and receives each key's row in the table.
  /// The rows of refused keys are left as they were.
  void find_or_insert(const Batch& batch, Value* rows, const Results<Value>& results = {},
                      const Context& context = {}) {
    run(Call::kFindOrInsert, batch, rows, rows, results, context);
  }

  /// The same without moving rows: new keys start with rows of zero bytes.
  void find_or_insert(const Batch& batch, const Results<Value>& results,
                      const Context& context = {}) {
    run(Call::kLocateOrInsert, batch, nullptr, nullptr, results, context);
  }

  /// For writing back rows that were looked up earlier. Where `accumulate` is true, the row is a
  /// delta, added if the key is in the table. Where it is false, the row is inserted if the key is
  /// not. In the other two cases the row is ignored.
  void accum_or_assign(const Batch& batch, const Value* rows, const bool* accumulate,
                       const Results<Value>& results = {}, const Context& context = {}) {
    detail::Request request{Call::kAccumOrAssign, batch, rows, nullptr, detail::untyped(results)};
    request.accumulate = accumulate;
    core_->run(request, context);
  }

  // Updating. These count as a use of each key that is there. Absent keys stay absent.

  /// Of a repeated key, the last row counts.
  void assign(const Batch& batch, const Value* rows, const Results<Value>& results = {},
              const Context& context = {}) {
    run(Call::kAssign, batch, rows, nullptr, results, context);
  }

  /// Changes scores alone: to batch.scores under Policy::kCustom, else as any use does.
  void assign_scores(const Batch& batch, const Results<Value>& results = {},
                     const Context& context = {}) {
    run(Call::kAssignScores, batch, nullptr, nullptr, results, context);
  }

  /// A find that counts as a use.
  void find_and_update(const Batch& batch, Value* rows, const Results<Value>& results = {},
                       const Context& context = {}) {
    run(Call::kFindAndUpdate, batch, nullptr, rows, results, context);
  }

  /// Adds each delta to its key's row. A key's deltas are summed first, in an order that the batch
  /// fixes; 16-bit floats are summed as float, and integers wrap. element.h lists the types.
  void scatter_add(const Batch& batch, const Value* deltas, const Results<Value>& results = {},
                   const Context& context = {}) {
    run(Call::kScatterAdd, batch, deltas, nullptr, results, context);
  }

  // Pinning. A pinned key keeps its row and address: only clear() removes it.

  /// Adds one pin for each occurrence. A key whose pins would pass kMaxPins is refused.
  void pin(const Batch& batch, const Results<Value>& results = {}, const Context& context = {}) {
    run(Call::kPin, batch, nullptr, nullptr, results, context);
  }

  /// Takes away one pin for each occurrence, as far as the key has any.
  void unpin(const Batch& batch, const Results<Value>& results = {}, const Context& context = {}) {
    run(Call::kUnpin, batch, nullptr, nullptr, results, context);
  }

  // Removing. Each `count` is optional, and receives how many keys went.

  /// An erased key's outcome is kFound; a pinned key's is kRefused.
  void erase(const Batch& batch, Outcome* outcomes = nullptr, const Context& context = {}) {
    run(Call::kErase, batch, nullptr, nullptr, {outcomes}, context);
  }

  void erase_if(const Filter& filter, std::size_t* count = nullptr, Stream stream = nullptr) {
    core_->erase_if({filter}, count, stream);
  }

  /// Erases the keys last used more than `age` ago: in epochs under the epoch policies, and in
  /// ticks of the clock under kLru and kNoEviction. Other policies keep no age, and throw.
  void expire(std::uint64_t age, std::size_t* count = nullptr, Stream stream = nullptr) {
    core_->expire(age, count, stream);
  }

  /// Removes the n coldest unpinned keys, or all if there are fewer. They come out unsorted.
  void evict(std::size_t n, const Entries<Value>& evicted, Stream stream = nullptr) {
    core_->evict(n, detail::untyped(evicted), stream);
  }

  /// Removes every key and pin. The capacity, clock, epoch and statistics stay.
  void clear(Stream stream = nullptr) { core_->clear(stream); }

  // Tiers. These matter only under an Options::hbm_budget that leaves rows in host memory.

  /// Starts to bring these keys' rows into HBM, in place of cold ones. Give it a stream of its own:
  /// its copies then overlap later calls, which cannot see them. The rows change places at the
  /// start of the next prefetch, which may be empty, or of the first call on a batch that has the
  /// same `keys` pointer or the same stream. A row that a call has touched by then stays where it
  /// is.
  void prefetch(const Batch& batch, Stream stream = nullptr) { core_->prefetch(batch, stream); }

  // Scanning.

  /// Copies out the matching keys of one page, by row number; `out` needs room for page.size.
  /// Pages that cover [0, capacity()) give each key once.
  void export_batch(Page page, const Entries<Value>& out, const Filter& filter = {},
                    const Context& context = {}) const {
    core_->export_batch(page, {filter}, detail::untyped(out), context);
  }

  void count_if(const Filter& filter, std::size_t* count, Stream stream = nullptr) const {
    core_->count_if({filter}, count, stream);
  }

  // The table as a whole.

  /// Grows to `capacity` keys, at most max_capacity(). Rows keep their numbers and addresses.
  void reserve(std::size_t capacity, Stream stream = nullptr) { core_->reserve(capacity, stream); }

  /// Sets the epoch that later uses record, under the epoch policies. It starts at 0.
  void set_epoch(std::uint32_t epoch, Stream stream = nullptr) { core_->set_epoch(epoch, stream); }

  /// Waits.
  std::size_t size(Stream stream = nullptr) const { return statistics(stream).size; }

  /// Waits.
  Statistics statistics(Stream stream = nullptr) const { return core_->statistics(stream); }

  std::size_t capacity() const { return core_->capacity(); }
  std::size_t max_capacity() const { return core_->options().max_capacity; }
  std::size_t dim() const { return core_->options().dim; }
  Device device() const { return core_->options().device; }

  /// A Workspace of this size serves every call on up to n keys, and every page of up to n rows.
  /// A smaller one is an error. Calls without a workspace use scratch that the table keeps.
  std::size_t workspace_bytes(std::size_t n) const { return core_->workspace_bytes(n); }

  /// For the library's other headers.
  detail::TableCore& core() const { return *core_; }

 private:
  using Call = detail::Call;

  void run(Call call, const Batch& batch, const Value* rows_in, Value* rows_out,
           const Results<Value>& results, const Context& context) const {
    core_->run({call, batch, rows_in, rows_out, detail::untyped(results)}, context);
  }

  std::shared_ptr<detail::TableCore> core_;
};

}  // namespace emberkv
