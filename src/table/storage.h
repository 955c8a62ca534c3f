// Owns a table's memory, and lays it out. A new table is an empty one that grows from capacity 0.
#pragma once

#include <vector>

#include "emberkv/options.h"
#include "src/backend/backend.h"
#include "src/memory/buffer.h"
#include "src/table/state.h"

namespace emberkv::detail {

namespace storage {

struct EmptyBucket {
  EMBERKV_SHARED void operator()(size_t i) const { state->index.buckets[i] = {}; }

  State* state;
};

struct ResetRow {
  EMBERKV_SHARED void operator()(size_t row) const {
    Pool& pool = state->pool;
    pool.reset(static_cast<RowNumber>(row));
    if (row != 0) return;
    pool.size = 0;
    pool.ever_pinned = false;
  }

  State* state;
};

/// The arrays of a larger table. The old ones stay whole until Install has run.
struct Growth {
  State* state;
  Index index;
  Pool pool;  // Only its arrays and capacity.
  Trace* traces;
  Chunk* older_chunks;
  std::byte* new_chunk;
};

struct CarryOver : Growth {
  EMBERKV_SHARED void operator()(size_t i) const {
    const auto row = static_cast<RowNumber>(i);
    const Pool& old = state->pool;
    if (traces != nullptr) {
      traces[row] = row < old.capacity ? state->baseline.traces[row] : Trace::unused(row);
    }
    if (row >= old.capacity) return pool.reset(row);
    pool.scores[row] = old.scores[row];
    pool.holds[row] = old.holds[row];
    pool.free_rows[row] = old.free_rows[row];
    if (!old.in_use(row)) return;
    pool.keys[row] = old.keys[row];
    link_row(index, old, old.keys[row], row);
  }
};

struct Install : Growth {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    Rows& rows = state->rows;
    Pool& installed = state->pool;
    for (uint32_t c = 0; c < rows.older_count; ++c) older_chunks[c] = rows.older[c];
    if (installed.capacity > 0) older_chunks[rows.older_count++] = rows.newest;
    rows.older = older_chunks;
    rows.newest = {new_chunk, installed.capacity};

    state->baseline.traces = traces;
    state->index = index;
    installed.keys = pool.keys;
    installed.scores = pool.scores;
    installed.holds = pool.holds;
    installed.free_rows = pool.free_rows;
    installed.capacity = pool.capacity;
  }
};

struct Begin {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    memset(static_cast<void*>(state), 0, sizeof(State));
    static_cast<RowLayout&>(state->rows) = layout;
    state->pool.policy = policy;
    state->pool.half_life = half_life;
    state->pool.clock = 1;
  }

  State* state;
  RowLayout layout;
  Policy policy;
  uint64_t half_life;
};

}  // namespace storage

class Storage {
 public:
  Storage(MemorySource source, const RowLayout& layout, const Options& options)
      : source_(std::move(source)), layout_(layout), track_changes_(options.track_changes) {}

  State* state() const { return reinterpret_cast<State*>(root_.data()); }
  size_t capacity() const { return capacity_; }

  /// Allocates the State, and returns `extra_bytes` beside it for the backend.
  std::byte* allocate_root(size_t extra_bytes, Stream stream) {
    Buffer(source_, sizeof(State) + extra_bytes, stream, "a table").swap(root_);
    return root_.data() + sizeof(State);
  }

  template <class Queue>
  void begin(const Queue& queue, Stream stream, const Options& options) {
    queue.for_each(1, storage::Begin{state(), layout_, options.policy, options.lfu_half_life});
    grow(queue, stream, options.capacity);
  }

  /// Rebuilds the index and copies the pool. Rows stay where they are, and new ones get a chunk.
  template <class Queue>
  void grow(const Queue& queue, Stream stream, size_t capacity) {
    storage::Growth growth{};
    growth.state = state();
    growth.index.bucket_count = Index::buckets_for(capacity);
    growth.pool.capacity = static_cast<uint32_t>(capacity);
    const auto lay_out = [&](Arena& arena) {
      growth.index.buckets = arena.take<Bucket>(growth.index.bucket_count);
      growth.pool.keys = arena.take<Key>(capacity);
      growth.pool.scores = arena.take<Score>(capacity);
      growth.pool.holds = arena.take<uint32_t>(capacity);
      growth.pool.free_rows = arena.take<RowNumber>(capacity);
      if (track_changes_) growth.traces = arena.take<Trace>(capacity);
      growth.older_chunks = arena.take<Chunk>(chunks_.size());
    };

    chunks_.reserve(chunks_.size() + 1);
    Buffer chunk(source_, (capacity - capacity_) * layout_.stride, stream, "rows");
    Buffer arrays(source_, measure(lay_out), stream, "the index and the pool");
    Arena arena(arrays.data());
    lay_out(arena);
    growth.new_chunk = chunk.data();

    fill(queue, reinterpret_cast<uint64_t*>(growth.index.buckets),
         growth.index.bucket_count * sizeof(Bucket) / sizeof(uint64_t), uint64_t{0});
    queue.for_each(capacity, storage::CarryOver{growth});
    queue.for_each(1, storage::Install{growth});

    chunks_.push_back(std::move(chunk));
    arrays_.swap(arrays);
    arrays.release(stream);
    capacity_ = capacity;
    bucket_count_ = growth.index.bucket_count;
  }

  template <class Queue>
  void clear(const Queue& queue) const {
    queue.for_each(Extent(bucket_count_, &state()->index.bucket_count),
                   storage::EmptyBucket{state()});
    queue.for_each(Extent(capacity_, &state()->pool.capacity), storage::ResetRow{state()});
  }

  void release(Stream stream) noexcept {
    for (Buffer& chunk : chunks_) chunk.release(stream);
    arrays_.release(stream);
    root_.release(stream);
  }

 private:
  MemorySource source_;
  RowLayout layout_;
  bool track_changes_;
  size_t capacity_ = 0;
  size_t bucket_count_ = 0;
  Buffer root_;
  Buffer arrays_;
  std::vector<Buffer> chunks_;
};

}  // namespace emberkv::detail
