// HierarchicalKV's calls, written once for both backends. One of them may lock the native
// table several times, so the layer has a lock of its own, which keeps other threads from coming
// between.
#pragma once

#include <atomic>
#include <memory>

#include "src/merlin/batch_call.h"
#include "src/merlin/pages.h"
#include "src/merlin/staging.h"
#include "src/sync/table_lock.h"

namespace emberkv::detail {

struct IsPinned {
  EMBERKV_SHARED bool operator()(const Root& root, RowNumber row) const {
    return root.pool.holds[row] != 0;
  }
};

template <class Backend>
class MerlinTable final : public MerlinCore {
  using CallChecks = typename InternalTable<Backend>::CallChecks;
  using Guard = TableLock::Guard;
  using Need = Checks::Need;
  using Usage = Checks::Usage;

 public:
  explicit MerlinTable(const MerlinSetup& setup)
      : setup_(setup),
        sizing_(Sizing::of(setup.options)),
        table_(std::make_unique<NativeTable<Backend>>(setup, sizing_)) {
    setup_.options.device_id = table_->core().options().gpu;
    set_capacity(sizing_.capacity);
  }

  size_t run(const MerlinRequest& request, Stream stream) override {
    if (request.batch.size == 0 && request.missed_count == nullptr) return 0;
    const bool reads = traits_of(request.call).kind == Kind::kRead;
    const Guard locked(lock_, reads && is_native(request) ? Access::kRead : Access::kWrite);
    return run_batch(request, stream);
  }

  void unlock(const Batch& batch, Key* const* locks, bool* unlocked, Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    CallChecks checks(table_->internal(), "unlock_keys");
    checks.array("keys", batch.keys, batch.size, Usage::kInput, Need::kRequired);
    checks.array("locked_key_ptrs", locks, batch.size, Usage::kInput, Need::kRequired);
    checks.array("succeededs", unlocked, batch.size, Usage::kOutput, Need::kOptional);
    checks.buffers(table_->internal().backend());
    const Unlock pass{table_->root(), batch.keys, locks, unlocked};
    table_->guard(stream).queue().for_each(batch.size, pass);
  }

  void clear(Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    table_->core().clear(stream);
    size_bound_ = 0;
  }

  size_t export_page(Page page, const ScanHook& hook, const MerlinEntries& out, size_t* count,
                     Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    CallChecks checks(table_->internal(), "export_batch");
    const Scan scan = scan_of(page);
    const CallerScores<void> scores{out.scores, setup_.narrow_scores};
    checks.at_most("n", scan.page.size, "kMaxBatch", kMaxBatch);
    // The buffers need room only for the keys that match, so their sizes are unknown.
    checks.count(count, false);
    checks.array("keys", out.keys, 1, Usage::kOutput, Need::kOptional);
    checks.array("values", static_cast<std::byte*>(out.rows), 1, Usage::kOutput, Need::kOptional);
    scores.check(checks, "scores", 1, Usage::kOutput);
    checks.buffers(table_->internal().backend());
    if (scan.page.size > 0) {
      return export_scan(*table_, scan, hook, {count, out.keys, out.rows}, scores, stream);
    }
    if (count != nullptr) fill(table_->guard(stream).queue(), count, 1, size_t{0});
    return 0;
  }

  void count_if(const ScanHook& hook, size_t* count, Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    const CallChecks checks(table_->internal(), "size_if");
    const FlaggedRows<Backend> flagged(*table_, sizing_.capacity, hook, stream);
    table_->core().count_if(flagged.selection(), count, stream);
  }

  size_t erase_if(const ScanHook& hook, Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    const CallChecks checks(table_->internal(), "erase_if");
    const FlaggedRows<Backend> flagged(*table_, sizing_.capacity, hook, stream);
    table_->core().erase_if(flagged.selection(), flagged.spare_count(), stream);
    return fetch(table_->guard(stream).queue(), flagged.spare_count());
  }

  void for_each(Page page, const ScanHook& hook, Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    const CallChecks checks(table_->internal(), "for_each");
    const auto guard = table_->guard(stream);
    fill(guard.queue(), &table_->root()->pool.shortlist, 1, Shortlist{});  // It may write scores.
    hook(scan_of(page), stream);
  }

  size_t save(const FileAccess& write, size_t workspace, Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    const CallChecks checks(table_->internal(), "save");
    const Staging<Backend> staging(*table_, checks, setup_.narrow_scores, workspace,
                                   sizing_.capacity, stream);
    return export_all(staging, setup_.narrow_scores, stream, [&](size_t n) {
      const size_t written = write(n, staging.download(n));
      if (written >= n) return;
      checks.fail("the file took " + std::to_string(written) + " of " + std::to_string(n) +
                  " entries");
    });
  }

  size_t load(const FileAccess& read, size_t workspace, Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    const CallChecks checks(table_->internal(), "load");
    const Staging<Backend> staging(*table_, checks, setup_.narrow_scores, workspace,
                                   sizing_.last_capacity(), stream);
    const MerlinEntries& entries = staging.on_device();
    MerlinRequest request{{Call::kInsertOrAssign, {entries.keys}, entries.rows}, Scoring::kAsGiven};
    request.scores_in = entries.scores;
    size_t total = 0;
    while ((request.batch.size = staging.upload(read, checks)) > 0) {
      run_batch(request, stream);
      total += request.batch.size;
    }
    return total;
  }

  size_t size(Stream stream) override {
    const Guard locked(lock_, Access::kRead);
    return table_->core().statistics(stream).size;
  }

  size_t capacity() const noexcept override { return capacity_; }

  void reserve(size_t capacity, Stream stream) override {
    const Guard locked(lock_, Access::kWrite);
    grow(sizing_.capacity_to_reserve(capacity), stream);
  }

  /// A native table's maximum is fixed, so the keys move to another table.
  void set_max_capacity(size_t max_capacity) override {
    const Guard locked(lock_, Access::kWrite);
    if (max_capacity < sizing_.capacity) return;
    Sizing sizing = sizing_;
    sizing.max_capacity = max_capacity;
    if (sizing.last_capacity() != sizing_.last_capacity()) {
      table_ = copy_with(sizing);
      size_bound_ = sizing.capacity;
    }
    sizing_ = sizing;
  }

 private:
  size_t run_batch(const MerlinRequest& request, Stream stream) {
    if (is_native(request)) {
      table_->core().run(request, stream);
      return 0;
    }
    BatchCall<Backend> call(*table_, setup_, request);
    if (traits_of(request.call).inserts()) make_room(request.batch.size, stream);
    return call.run(stream);
  }

  /// Waits for the true size only when the host's bound on it calls for growth.
  void make_room(size_t n, Stream stream) {
    if (sizing_.capacity_for_keys(size_bound_ + n) > sizing_.capacity) {
      size_bound_ = table_->core().statistics(stream).size;
      grow(sizing_.capacity_for_keys(size_bound_ + n), stream);
    }
    size_bound_ = std::min(size_bound_ + n, sizing_.capacity);
  }

  void grow(size_t capacity, Stream stream) {
    if (capacity == sizing_.capacity) return;
    table_->core().reserve(capacity, stream);
    set_capacity(capacity);
  }

  void set_capacity(size_t capacity) {
    capacity_ = sizing_.capacity = capacity;
    order_ = OffsetOrder::even(capacity);
  }

  Scan scan_of(Page page) const {
    page.first = std::min(page.first, sizing_.capacity);
    page.size = std::min(page.size, sizing_.capacity - page.first);
    return {table_->root(), order_, page, nullptr};
  }

  /// Calls take(n) each time it has put n entries in the staging, and returns their total.
  template <class Take>
  size_t export_all(const Staging<Backend>& staging, bool narrow_scores, Stream stream,
                    const Take& take) {
    const MerlinEntries& out = staging.on_device();
    const size_t keys = table_->core().statistics(stream).size;
    size_t total = 0;
    for (size_t first = 0; total < keys && first < sizing_.capacity; first += staging.size()) {
      Scan scan = scan_of({first, staging.size()});
      scan.order = OffsetOrder::in_order(sizing_.capacity);  // Fewer pages, and fuller ones.
      const size_t n = export_scan(*table_, scan, {}, {nullptr, out.keys, out.rows},
                                   {out.scores, narrow_scores}, stream);
      if (n > 0) take(n);
      total += n;
    }
    return total;
  }

  std::unique_ptr<NativeTable<Backend>> copy_with(const Sizing& sizing) {
    constexpr size_t kStagingBytes = 2 * kMaxRowBytes;
    const CallChecks checks(table_->internal(), "set_max_capacity");
    if (count_locked() > 0) checks.fail("keys are locked, and this call would move their rows");
    auto copy = std::make_unique<NativeTable<Backend>>(setup_, sizing);
    const Staging<Backend> staging(*table_, checks, false, kStagingBytes, sizing.capacity, nullptr);
    const MerlinEntries& entries = staging.on_device();
    export_all(staging, false, nullptr, [&](size_t n) {
      const Batch batch{entries.keys, n, static_cast<const Score*>(entries.scores), true};
      copy->core().run({Call::kInsertOrAssign, batch, entries.rows}, {});
    });
    return copy;
  }

  size_t count_locked() {
    const auto guard = table_->guard(nullptr);
    Sweep sweep = Sweep::whole_table(table_->root(), sizing_.capacity);
    table_->borrow(guard, [&](Arena& arena) { sweep.count = arena.take<uint64_t>(1); });
    fill(guard.queue(), sweep.count, 1, uint64_t{0});
    run_sweep(guard.queue(), sweep, IsPinned{});
    return fetch(guard.queue(), sweep.count);
  }

  std::atomic<size_t> capacity_{0};

  TableLock lock_;  // Guards all below.
  MerlinSetup setup_;
  Sizing sizing_;
  OffsetOrder order_{};
  size_t size_bound_ = 0;
  std::unique_ptr<NativeTable<Backend>> table_;
};

}  // namespace emberkv::detail
