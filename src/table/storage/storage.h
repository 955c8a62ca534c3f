// Owns a table's memory, and lays it out. A new table is an empty one that grows from capacity 0.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <random>
#include <vector>

#include "src/backend/backend.h"
#include "src/memory/buffer.h"
#include "src/rows/copy.h"
#include "src/table/storage/growth.h"

namespace emberkv::detail {

class Storage {
 public:
  /// Rows beyond the budget get memory of the `host_tier` kind, and all else comes from `source`.
  Storage(MemorySource source, MemoryKind host_tier, const RowLayout& layout,
          const Options& options)
      : source_(std::move(source)),
        host_tier_(host_tier),
        policy_(options.policy),
        track_age_(options.track_age),
        track_changes_(options.track_changes && options.store == nullptr),
        hash_seed_(mix_bits(options.hash_seed != 0 ? options.hash_seed : random_seed())),
        hbm_budget_(options.hbm_budget),
        max_capacity_(options.store != nullptr ? kMaxCapacity : options.max_capacity) {
    set_layout(layout);
  }

  Root* root() const { return root_; }
  const RowLayout& layout() const { return layout_; }
  uint64_t hash_seed() const { return hash_seed_; }
  size_t capacity() const { return capacity_; }
  size_t refusal_slots() const { return Pool::refusal_slots_for(policy_, capacity_); }
  size_t hbm_capacity() const { return std::min(capacity_, most_in_hbm_); }
  bool has_tiers() const { return capacity_ > most_in_hbm_; }

  /// Only renew_state() changes this, and reading it needs no lock.
  bool may_have_tiers() const { return may_have_tiers_; }

  /// Without `room` for the Root, it allocates some.
  template <class Queue>
  void begin(const Queue& queue, Stream stream, const Options& options, std::byte* room) {
    if (room == nullptr)
      Buffer(source_, sizeof(RootWithTiers), stream, "a table").swap(root_memory_);
    root_ = reinterpret_cast<RootWithTiers*>(room != nullptr ? room : root_memory_.data());
    queue.for_each(1, storage::Begin{root(), layout_, options.policy, options.lfu_half_life});
    grow(queue, stream, options.capacity);
  }

  /// Rebuilds the index and copies the pool. Rows stay where they are, and new ones get slabs.
  template <class Queue>
  void grow(const Queue& queue, Stream stream, size_t capacity) {
    Extension more = allocate(stream, layout_, capacity_, capacity);
    install(queue, stream, more, capacity);
  }

  /// Moves the rows to new memory, and gives each this many zeros of state. No prefetch may be
  /// under way.
  template <class Queue>
  void renew_state(const Queue& queue, Stream stream, size_t state_bytes) {
    const RowLayout layout(layout_.row_bytes, state_bytes);
    Extension all = allocate(stream, layout, 0, capacity_);
    const storage::Relocate relocate{root(), layout, all.in_hbm.data(), all.in_host.data(),
                                     static_cast<uint32_t>(all.in_hbm.size() / layout.stride)};
    copy_rows<Direction::kIntoTable>(queue, capacity_, RowShape(layout.row_bytes, nullptr),
                                     relocate);
    if (layout.state_follows()) {
      copy_rows<Direction::kIntoTable>(queue, capacity_, RowShape(layout.cleared_bytes(), nullptr),
                                       storage::ZeroState{relocate});
    }
    queue.for_each(1, storage::ForgetPlaces{root(), layout});
    queue.wait();  // Pinned memory is freed at once.

    release_rows(stream);
    set_layout(layout);
    install(queue, stream, all, capacity_);
  }

  /// Gives an owner, which has no prefetch under way, spare places for a batch of n keys.
  template <class Queue>
  void reserve_spares(const Queue& queue, Stream stream, PrefetchOwner owner, size_t n) {
    SpareList& list = spares_[owner];
    const size_t most = most_moves();
    if (!has_tiers() || std::min(n, most) <= list.count) return;
    storage::MoreSpares more{root(), owner, {}, {}};
    more.spares.count = static_cast<uint32_t>(std::min(std::max(n, list.count / 2 * 3), most));
    Buffer arrays = allocate_arrays(
        [&](Arena& arena) {
          more.spares.places = arena.take<uint32_t>(more.spares.count);
          more.slabs.list = arena.take<Slab>(slabs_.size() + 2);
        },
        stream, "a prefetch");
    Buffer in_host =
        allocate_rows(source_.of_kind(host_tier_),
                      (more.spares.count - list.count) * layout_.stride, stream, "a prefetch");
    more.slabs.in_host = keep(in_host);

    queue.for_each(more.spares.count, storage::ListSpare{more});
    queue.for_each(1, storage::InstallSpares{more});
    list.buffer.swap(arrays);
    arrays.release(stream);
    list.count = more.spares.count;
  }

  /// How many rows one prefetch can move. The limit keeps every place within 32 bits.
  size_t most_moves() const {
    return std::min({hbm_capacity(), capacity_ - hbm_capacity(), kMaxBatch / kPrefetchOwners});
  }

  template <class Queue>
  void clear(const Queue& queue) const {
    queue.for_each(Extent(bucket_count_, &root()->index.bucket_count),
                   storage::EmptyBucket{root()});
    queue.for_each(Extent(capacity_, &root()->pool.capacity), storage::ResetRow{root()});
    forget_refusals(queue);
  }

  template <class Queue>
  void forget_refusals(const Queue& queue) const {
    queue.for_each(Extent(refusal_slots(), &root()->pool.refusal_slots),
                   storage::ForgetRefusal{root()});
  }

  void release(Stream stream) noexcept {
    release_rows(stream);
    arrays_.release(stream);
    root_memory_.release(stream);
  }

 private:
  static uint64_t random_seed() {
    std::random_device source;
    return uint64_t{source()} << 32 | source();
  }

  struct SpareList {
    Buffer buffer;
    size_t count = 0;
  };

  /// New bookkeeping for a whole table, and memory for its last rows.
  struct Extension {
    storage::Growth growth;
    Buffer in_hbm;
    Buffer arrays;
    Buffer in_host;
  };

  size_t rows_in_budget(const RowLayout& layout) const {
    return std::min(hbm_budget_ / layout.stride, max_capacity_);
  }

  void set_layout(const RowLayout& layout) {
    layout_ = layout;
    most_in_hbm_ = rows_in_budget(layout);
    may_have_tiers_ = most_in_hbm_ < max_capacity_;
  }

  /// For the rows from `first` to `capacity`: in HBM as far as the budget goes.
  Extension allocate(Stream stream, const RowLayout& layout, size_t first, size_t capacity) {
    const size_t hbm_slots = rows_in_budget(layout);
    storage::Growth growth{};
    growth.root = root();
    growth.index.bucket_count = Index::buckets_for(capacity);
    growth.index.seed = hash_seed_;
    growth.pool.capacity = static_cast<uint32_t>(capacity);
    growth.pool.refusal_slots = Pool::refusal_slots_for(policy_, capacity);
    const auto lay_out = [&](Arena& arena) {
      growth.index.buckets = arena.take<Bucket>(growth.index.bucket_count);
      growth.pool.keys = arena.take<Key>(capacity);
      growth.pool.scores = arena.take<Score>(capacity);
      growth.pool.holds = arena.take<uint32_t>(capacity);
      growth.pool.free_rows = arena.take<RowNumber>(capacity);
      growth.pool.refusals = arena.take<uint64_t>(growth.pool.refusal_slots);
      growth.slabs.list = arena.take<Slab>(slabs_.size() + 2);
      if (track_age_) growth.pool.epochs = arena.take<uint32_t>(capacity);
      if (track_changes_) growth.saved_rows = arena.take<SavedRow>(capacity);
      if (layout.state_is_apart()) growth.states_apart = arena.take<float>(capacity);
      if (capacity <= hbm_slots) return;
      growth.locations = arena.take<RowLocation>(capacity);
      growth.hbm_slots = arena.take<HbmSlot>(hbm_slots);
      growth.hbm_slot_count = static_cast<uint32_t>(hbm_slots);
    };
    growth.first_new_row = static_cast<uint32_t>(first);

    // The host's rows come last, because pinning them takes far longer than the rest takes to fail.
    const size_t more_in_hbm = std::min(capacity, hbm_slots) - std::min(first, hbm_slots);
    Buffer in_hbm =
        allocate_rows(source_, more_in_hbm * layout.stride, stream,
                      hbm_slots < max_capacity_ ? "the rows within hbm_budget" : "rows");
    Buffer arrays = allocate_arrays(lay_out, stream, "the index and the pool");
    Buffer in_host =
        allocate_rows(source_.of_kind(host_tier_), (capacity - first - more_in_hbm) * layout.stride,
                      stream, "the rows beyond hbm_budget");
    return {growth, std::move(in_hbm), std::move(arrays), std::move(in_host)};
  }

  template <class Queue>
  void install(const Queue& queue, Stream stream, Extension& more, size_t capacity) {
    storage::Growth& growth = more.growth;
    growth.slabs.in_hbm = keep(more.in_hbm);
    growth.slabs.in_host = keep(more.in_host);

    fill(queue, reinterpret_cast<uint64_t*>(growth.index.buckets),
         growth.index.bucket_count * sizeof(Bucket) / sizeof(uint64_t), uint64_t{0});
    fill(queue, growth.pool.refusals, growth.pool.refusal_slots, uint64_t{0});
    queue.for_each(capacity, storage::CarryOver{growth});
    queue.for_each(1, storage::Install{growth});

    arrays_.swap(more.arrays);
    more.arrays.release(stream);
    capacity_ = capacity;
    bucket_count_ = growth.index.bucket_count;
  }

  void release_rows(Stream stream) noexcept {
    for (Buffer& slab : slabs_) slab.release(stream);
    slabs_.clear();
    places_ = 0;
    for (SpareList& list : spares_) {
      list.buffer.release(stream);
      list.count = 0;
    }
  }

  template <class LayOut>
  Buffer allocate_arrays(const LayOut& lay_out, Stream stream, const char* purpose) {
    slabs_.reserve(slabs_.size() + 2);  // So that keep() cannot fail.
    return allocate_laid_out(source_, lay_out, stream, purpose);
  }

  static Buffer allocate_rows(const MemorySource& source, size_t bytes, Stream stream,
                              const char* purpose) {
    return bytes > 0 ? Buffer(source, bytes, stream, purpose) : Buffer();
  }

  Slab keep(Buffer& rows) {
    const Slab slab{rows.data(), places_, static_cast<uint32_t>(rows.size() / layout_.stride)};
    places_ += slab.places;
    if (slab.places > 0) slabs_.push_back(std::move(rows));
    return slab;
  }

  const MemorySource source_;
  const MemoryKind host_tier_;
  const Policy policy_;
  const bool track_age_;
  const bool track_changes_;  // With a store, Backing does that.
  const uint64_t hash_seed_;
  const size_t hbm_budget_;
  const size_t max_capacity_;  // With a store, a large call may need rows beyond the options'.

  RowLayout layout_{};
  size_t most_in_hbm_ = 0;
  std::atomic<bool> may_have_tiers_ = false;
  size_t capacity_ = 0;
  size_t bucket_count_ = 0;
  uint32_t places_ = 0;
  Root* root_ = nullptr;
  Buffer root_memory_;
  Buffer arrays_;
  std::vector<Buffer> slabs_;
  std::array<SpareList, kPrefetchOwners> spares_;
};

}  // namespace emberkv::detail
