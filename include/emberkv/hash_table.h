// A hash table from 64-bit keys to rows of `dim` elements, on a GPU or on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "emberkv/arguments.h"
#include "emberkv/detail/table_core.h"
#include "emberkv/errors.h"
#include "emberkv/options.h"
#include "emberkv/store.h"

namespace emberkv {

/// Maps 64-bit keys to rows of dim() elements, and evicts the keys with the lowest scores once it
/// is full. `Value` is any trivially copyable type.
///
/// Buffers: a `rows` or `deltas` argument is one dense [batch.size, dim()] array. Every buffer,
/// counts included, must be memory that the table's device can address: see arguments.h.
///
/// Waiting: a call on a GPU table enqueues its work on the stream and returns, unless its comment
/// or Options::check_distinct says that it waits. A call on a CPU table has finished when it
/// returns. Any thread may call on any stream, and the calls act as if run one after another.
/// Part of the work may run on an internal stream, which yours then waits for. In Nsight, each call
/// on a GPU table appears as an NVTX range.
///
/// Errors: a call's own comment lists only what it throws beyond these.
/// - InvalidArgument: a required buffer is null; a buffer is misaligned or overlaps an output; a
///   GPU table is given ordinary host memory or another GPU's; a batch or page is larger than
///   kMaxBatch; Batch::scores does not suit the policy; a Workspace is too small; or the stream is
///   being captured in a CUDA graph and the call may wait or grow the table.
/// - OutOfMemory: the allocator cannot supply scratch memory, or the memory to grow.
/// - DeviceError: CUDA reports a failure, or one was pending on the calling thread.
/// - StoreError, or what a Store of your own throws: Options::store has failed. No key is lost.
/// - Error: the call would deadlock, as one made from inside the table's allocator would.
///
/// After InvalidArgument or OutOfMemory the table is as it was. docs/contract.md has the details.
template <class Value>
class HashTable {
  static_assert(std::is_trivially_copyable_v<Value>, "rows are moved as bytes");

 public:
  /// Makes an empty table and allocates memory for all options.capacity keys. Waits for the GPU.
  /// Throws InvalidArgument if an option is out of range, and DeviceError if the options ask for a
  /// GPU that is missing or unusable.
  explicit HashTable(const Options& options)
      : core_(detail::TableCore::make(options,
                                      {sizeof(Value), alignof(Value), kElementType<Value>})) {}

  /// Internal: makes a handle to a table that already exists.
  explicit HashTable(std::shared_ptr<detail::TableCore> core) : core_(std::move(core)) {}

  /// A table can be moved but not copied. A moved-from table may only be assigned to or destroyed.
  /// Destroying a table waits for its enqueued calls and for its background save.
  HashTable(HashTable&&) noexcept = default;
  HashTable& operator=(HashTable&&) noexcept = default;
  HashTable(const HashTable&) = delete;
  HashTable& operator=(const HashTable&) = delete;

  // Reading. These calls change no score. They may run at the same time as one another, except
  // that a find which lists its missed keys, or copies rows from a table with some in host memory,
  // needs a Workspace to do so.

  /// Copies each key's row into `rows`. Where a key is absent, `rows` is left as it was.
  void find(const Batch& batch, Value* rows, const Results<Value>& results = {},
            const Context& context = {}) const {
    run(Call::kFind, batch, nullptr, rows, results, context);
  }

  /// Looks the keys up and writes only `results`. Use it to get row numbers, addresses or scores
  /// without copying rows.
  void find(const Batch& batch, const Results<Value>& results, const Context& context = {}) const {
    run(Call::kLocate, batch, nullptr, nullptr, results, context);
  }

  /// Writes batch.size flags to `found`: true where the key is in the table.
  void contains(const Batch& batch, bool* found, const Context& context = {}) const {
    detail::Request request{Call::kContains, batch};
    request.found = found;
    core_->run(request, context);
  }

  // Inserting. A new key takes a free row. In a full table it evicts a key whose score is no higher
  // than its own, or else it is refused, which is an Outcome and not an error. A batch never evicts
  // a key that it names, nor a pinned key. If a key repeats, its last row counts.
  //
  // While capacity() is below max_capacity(), an insert grows the table rather than evict. It then
  // waits for the GPU whenever the batch might not fit, and cannot be captured in a graph.

  /// Stores each key with its row from `rows`. A key that is already in the table is overwritten.
  void insert_or_assign(const Batch& batch, const Value* rows, const Results<Value>& results = {},
                        const Context& context = {}) {
    run(Call::kInsertOrAssign, batch, rows, nullptr, results, context);
  }

  /// Does the same as insert_or_assign(), and writes to `evicted` the keys that were evicted,
  /// followed by those that were refused. `evicted` needs room for batch.size entries.
  void insert_and_evict(const Batch& batch, const Value* rows, const Entries<Value>& evicted,
                        const Results<Value>& results = {}, const Context& context = {}) {
    core_->run({Call::kInsertAndEvict, batch, rows, nullptr, detail::untyped(results),
                detail::untyped(evicted)},
               context);
  }

  /// Reads the keys that are in the table and inserts the others. On entry `rows` holds the rows
  /// that new keys start with; afterwards it holds each key's row in the table. Where a key is
  /// refused, `rows` is left as it was.
  void find_or_insert(const Batch& batch, Value* rows, const Results<Value>& results = {},
                      const Context& context = {}) {
    run(Call::kFindOrInsert, batch, rows, rows, results, context);
  }

  /// Inserts the absent keys with rows whose bytes are all zero, and writes only `results`. Use it
  /// to get row numbers or addresses without copying rows.
  void find_or_insert(const Batch& batch, const Results<Value>& results,
                      const Context& context = {}) {
    run(Call::kLocateOrInsert, batch, nullptr, nullptr, results, context);
  }

  /// Writes back rows that were looked up earlier. `accumulate` has batch.size flags. Where a flag
  /// is true, the row is a delta, which is added if the key is in the table. Where it is false, the
  /// row is inserted if the key is absent. In the other two cases the row is ignored. Throws
  /// InvalidArgument if kElementType<Value> is kOpaque.
  void accum_or_assign(const Batch& batch, const Value* rows, const bool* accumulate,
                       const Results<Value>& results = {}, const Context& context = {}) {
    detail::Request request{Call::kAccumOrAssign, batch, rows, nullptr, detail::untyped(results)};
    request.accumulate = accumulate;
    core_->run(request, context);
  }

  // Updating. These calls count as a use of each key that is in the table, and so update its score.
  // They insert nothing.

  /// Overwrites each key's row with its row from `rows`. If a key repeats, its last row counts.
  void assign(const Batch& batch, const Value* rows, const Results<Value>& results = {},
              const Context& context = {}) {
    run(Call::kAssign, batch, rows, nullptr, results, context);
  }

  /// Updates the keys' scores and leaves their rows alone. Under Policy::kCustom the new scores are
  /// batch.scores, which is required; under other policies they change as for any use.
  void assign_scores(const Batch& batch, const Results<Value>& results = {},
                     const Context& context = {}) {
    run(Call::kAssignScores, batch, nullptr, nullptr, results, context);
  }

  /// Copies each key's row into `rows` as find() does, and also updates its score, so that keys
  /// which are read often stay in the table.
  void find_and_update(const Batch& batch, Value* rows, const Results<Value>& results = {},
                       const Context& context = {}) {
    run(Call::kFindAndUpdate, batch, nullptr, rows, results, context);
  }

  /// Adds each row of `deltas` to its key's row. The deltas of a repeated key are summed first, in
  /// an order that depends only on the batch. 16-bit floats are summed as float, and integers wrap.
  /// Throws InvalidArgument if kElementType<Value> is kOpaque.
  void scatter_add(const Batch& batch, const Value* deltas, const Results<Value>& results = {},
                   const Context& context = {}) {
    run(Call::kScatterAdd, batch, deltas, nullptr, results, context);
  }

  // Pinning. A pinned key is never evicted or erased, and its row keeps its address. Only clear()
  // removes it.

  /// Adds one pin to a key for each time that the batch names it. Absent keys are skipped. A key
  /// that would have more than kMaxPins gets none, and is reported as kRefused with no row.
  /// If you need a row's address, take it from this call's `results`: another thread could evict
  /// the key between an earlier lookup and the pin.
  void pin(const Batch& batch, const Results<Value>& results = {}, const Context& context = {}) {
    run(Call::kPin, batch, nullptr, nullptr, results, context);
  }

  /// Removes one pin from a key for each time that the batch names it, stopping at zero.
  void unpin(const Batch& batch, const Results<Value>& results = {}, const Context& context = {}) {
    run(Call::kUnpin, batch, nullptr, nullptr, results, context);
  }

  // Removing. All but erase() go through the whole table.

  /// Removes the keys, except pinned ones. If `outcomes` is set, it receives batch.size values:
  /// kFound for an erased key, kRefused for a pinned one, and kAbsent for the others.
  void erase(const Batch& batch, Outcome* outcomes = nullptr, const Context& context = {}) {
    run(Call::kErase, batch, nullptr, nullptr, {outcomes}, context);
  }

  /// Removes the unpinned keys that match `filter`. If `count` is set, it receives how many. Throws
  /// InvalidArgument if filter.key_pattern has bits outside filter.key_mask.
  void erase_if(const Filter& filter, std::size_t* count = nullptr, Stream stream = nullptr) {
    core_->erase_if({filter}, count, stream);
  }

  /// Removes the unpinned keys last used more than `age` ago. That counts epochs with
  /// Options::track_age or under an epoch policy, and else ticks of the clock (see Policy). If
  /// `count` is set, it receives how many. Without `track_age`, it throws InvalidArgument under
  /// kLfu and kCustom, whose scores hold no age.
  void expire(std::uint64_t age, std::size_t* count = nullptr, Stream stream = nullptr) {
    core_->expire(age, count, stream);
  }

  /// Removes the `n` unpinned keys with the lowest scores, or all if there are fewer, and writes
  /// them to `evicted`, unsorted. `evicted` needs room for min(n, max_capacity()) entries. Throws
  /// InvalidArgument if the table has a store.
  void evict(std::size_t n, const Entries<Value>& evicted, Stream stream = nullptr) {
    core_->evict(n, detail::untyped(evicted), stream);
  }

  /// Removes every key and pin. The capacity, clock, epoch and statistics stay.
  void clear(Stream stream = nullptr) { core_->clear(stream); }

  // Prefetching. With Options::store, it waits to learn which keys are absent, and starts to read
  // those from the store. The rest applies if Options::hbm_budget leaves some rows in host memory.

  /// Starts to copy these keys' rows from host memory to GPU memory, where they replace rarely used
  /// rows. It reads only batch.keys, and changes no call's result. Give it a stream of its own, so
  /// that the copies overlap later calls.
  ///
  /// The table switches to the copies at the next prefetch, which may be empty, or at the first
  /// call on a batch that has the same `keys` pointer or the same stream. A row that a call has
  /// touched by then stays where it is.
  ///
  /// It displaces no row of the previous two prefetches, and leaves in host memory what does not
  /// fit. It moves cold rows too, and is not a use. Starting it and switching to the copies are
  /// writes, which a graph or a DeviceView must not overlap. To order a stream after them without
  /// waiting for the copies, make an empty call on that stream.
  ///
  /// Waits when it must allocate pinned memory, which is the first time that it gets a batch this
  /// large. It cannot be captured in a graph.
  void prefetch(const Batch& batch, Stream stream = nullptr) { core_->prefetch(batch, stream); }

  // Scanning. These calls change no score. They throw InvalidArgument if filter.key_pattern has
  // bits outside filter.key_mask.

  /// Writes to `out` the keys of `page` that match `filter`, in order of row number. `out` needs
  /// room for page.size entries. Pages that cover [0, capacity()) give each key once, if no key is
  /// inserted or removed between them. Throws InvalidArgument with a store: use export_all().
  void export_batch(Page page, const Entries<Value>& out, const Filter& filter = {},
                    const Context& context = {}) const {
    core_->export_batch(page, {filter}, detail::untyped(out), context);
  }

  /// For a table with a store: calls visit(key, score, row) on the host for each of its keys, in no
  /// fixed order. Waits. Throws Error if the table is written to meanwhile, and InvalidArgument if
  /// it has no store.
  template <class Visit>
  void export_all(const Visit& visit, Stream stream = nullptr) const {
    const detail::EntryCursor next = core_->export_all(stream);
    Key key = 0;
    Score score = 0;
    std::vector<Value> row(dim());
    while (next({nullptr, &key, row.data(), &score}, 1) > 0)
      visit(key, score, std::as_const(row).data());
  }

  /// Writes to `count` how many keys match `filter`.
  void count_if(const Filter& filter, std::size_t* count, Stream stream = nullptr) const {
    core_->count_if({filter}, count, stream);
  }

  // The table as a whole.

  /// Grows the table to hold `capacity` keys, or does nothing if it already can. Rows keep their
  /// numbers and addresses. Waits if it grows past Options::hbm_budget. Throws InvalidArgument if
  /// `capacity` is more than max_capacity().
  void reserve(std::size_t capacity, Stream stream = nullptr) { core_->reserve(capacity, stream); }

  /// Sets the epoch that later uses record, such as the Unix time in seconds. It starts at 0.
  /// Throws InvalidArgument without Options::track_age or an epoch policy.
  ///
  /// Keys that were used before the first date count as used then, and not in 1970. "Ages" in
  /// docs/contract.md says what a date is, and which epoch the keys get around a load.
  void set_epoch(std::uint32_t epoch, Stream stream = nullptr) { core_->set_epoch(epoch, stream); }

  /// Waits for the stream, and returns how many keys are in the table.
  std::size_t size(Stream stream = nullptr) const { return statistics(stream).size; }

  /// Waits for the stream, and returns the table's size, counters and memory use.
  Statistics statistics(Stream stream = nullptr) const { return core_->statistics(stream); }

  /// How many keys the table can hold without growing.
  std::size_t capacity() const { return core_->capacity(); }

  /// The capacity at which the table stops growing. It equals capacity() if the table cannot grow.
  std::size_t max_capacity() const { return core_->options().max_capacity; }

  /// How many elements each row has.
  std::size_t dim() const { return core_->options().dim; }

  /// Whether the table runs on a GPU or on the CPU.
  Device device() const { return core_->options().device; }

  /// Returns the size of a Workspace that serves any call on up to `n` keys, and any page of up to
  /// `n` rows. Throws InvalidArgument if `n` is more than kMaxBatch.
  std::size_t workspace_bytes(std::size_t n) const { return core_->workspace_bytes(n); }

  /// Internal: the untyped table, for the library's other headers.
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
