// One table of a replica: an index and rows, and nothing else on the device. The host hands out the
// row numbers, so the device needs no list of keys or of free rows.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "emberkv/detail/table/root.h"
#include "src/batch/leader_slots.h"
#include "src/memory/buffer.h"
#include "src/rows/copy.h"
#include "src/serving/serving_core.h"

namespace emberkv::detail {

struct RowNumbers {
  size_t in_use() const { return next - free.size(); }

  RowNumber take() {
    if (free.empty()) return static_cast<RowNumber>(next++);
    const RowNumber row = free.back();
    free.pop_back();
    return row;
  }

  size_t next = 0;
  std::vector<RowNumber> free;
};

enum class Edit : uint8_t { kNone, kErase, kInsert, kAssign };

/// Changes that are ready on the device. The arrays are by key, but for the rows.
struct Edits {
  Index index;
  Rows table;
  size_t size;
  size_t erased;
  Key* keys = nullptr;
  RowNumber* numbers = nullptr;
  Edit* kinds = nullptr;
  std::byte* rows = nullptr;
};

namespace serving {

struct Locate : Edits {
  EMBERKV_SHARED void operator()(size_t i) const { numbers[i] = index.find(keys[i]); }
  void prefetch(size_t i) const { index.prefetch(keys[i]); }
};

struct Unlink : Edits {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (kinds[i] == Edit::kErase) index.unlink(keys[i], numbers[i]);
  }
};

struct NoKeyRepeats {
  EMBERKV_SHARED bool operator()(RowNumber /*other*/) const { return false; }
};

struct Link : Edits {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (kinds[i] == Edit::kInsert) index.link(keys[i], numbers[i], NoKeyRepeats{});
  }
  void prefetch(size_t i) const { index.prefetch(keys[i]); }
};

struct PlaceRow : Edits {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    if (kinds[erased + j] == Edit::kNone) return {};
    return {table.address(numbers[erased + j]), rows + j * table.stride};
  }
};

/// For each slot of the old index.
struct Relink {
  EMBERKV_SHARED void operator()(size_t i) const {
    const Bucket& bucket = from.buckets[i / kSlots];
    const uint32_t tag = bucket.tags[i % kSlots];
    if (tag != 0) to.link(bucket.keys[i % kSlots], ~tag, NoKeyRepeats{});
  }

  Index from;
  Index to;
};

}  // namespace serving

template <class Queue>
void apply_edits(const Queue& queue, const Edits& edits) {
  queue.for_each(edits.erased, serving::Unlink{edits});
  queue.for_each(edits.size, serving::Link{edits});
  copy_rows<Direction::kIntoTable>(queue, edits.size - edits.erased,
                                   RowShape(edits.table.stride, nullptr), serving::PlaceRow{edits});
}

/// Which of the keys are the last of their value.
inline std::vector<bool> last_occurrences(const Key* keys, size_t n, uint64_t salt) {
  std::vector<uint32_t> words(3 * n);
  const LeaderSlots slots{words.data() + n, words.data(), static_cast<uint32_t>(n)};
  for (size_t i = n; i-- > 0;) slots.claim(i, {keys, salt});
  std::vector<bool> last(n);
  for (size_t i = 0; i < n; ++i) last[i] = slots.leader(i) == i;
  return last;
}

class ServingStorage {
 public:
  ServingStorage() = default;

  template <class Queue>
  ServingStorage(const Queue& queue, const MemorySource& memory, Stream stream, size_t capacity,
                 uint32_t row_bytes) {
    capacity = std::max<size_t>(capacity, 1);
    index_.bucket_count = Index::buckets_for(capacity);
    index_.seed = mix_bits(std::random_device()());
    rows_.row_bytes = rows_.stride = row_bytes;
    rows_.direct.places = static_cast<uint32_t>(capacity);
    const auto lay_out = [&](Arena& arena) {
      index_.buckets = arena.take<Bucket>(index_.bucket_count);
      rows_.direct.memory = arena.take<std::byte>(capacity * row_bytes);
    };
    allocate_laid_out(memory, lay_out, stream, "a replica's table").swap(memory_);
    fill(queue, reinterpret_cast<Bytes16*>(index_.buckets),
         index_.bucket_count * sizeof(Bucket) / sizeof(Bytes16), Bytes16{});
  }

  /// It has no keys yet, and room for the other's rows, which keep their numbers.
  template <class Queue>
  void copy_from(const Queue& queue, const ServingStorage& other, size_t rows_in_use) {
    queue.for_each(size_t{other.index_.bucket_count} * kSlots,
                   serving::Relink{other.index_, index_});
    queue.copy_and_wait(rows_.direct.memory, other.rows_.direct.memory, rows_in_use * rows_.stride);
  }

  void swap(ServingStorage& other) noexcept {
    memory_.swap(other.memory_);
    std::swap(index_, other.index_);
    std::swap(rows_, other.rows_);
  }

  void release(Stream stream) noexcept { memory_.release(stream); }

  size_t capacity() const { return rows_.direct.places; }
  const Index& index() const { return index_; }
  const Rows& rows() const { return rows_; }

 private:
  Buffer memory_;
  Index index_{};
  Rows rows_{};
};

}  // namespace emberkv::detail
