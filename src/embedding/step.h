// What the passes of one call share: the lineup on the device, the tape, and scratch.
#pragma once

#include "src/batch/groups.h"
#include "src/embedding/learner.h"
#include "src/embedding/lineup.h"

namespace emberkv::detail {

/// What a forward leaves for its backward. Rows are not among it: by then they may be other ids'.
struct Record {
  /// Shows that something was wrong with the forward, and has been reported.
  static constexpr uint32_t kSpoiled = 0;

  Record() = default;
  Record(Arena& arena, size_t n)
      : seal(arena.take<uint32_t>(1)), origins(arena.take<Origin>(n)), runs(arena, n) {}

  uint32_t* seal = nullptr;   // The lineup's fingerprint, or kSpoiled.
  Origin* origins = nullptr;  // By position.
  Runs runs;
};

/// A row to be summed: an id's embedding going forward, and its gradient going back.
struct alignas(16) Term {
  const std::byte* row;  // Null for an id that is not in its table.
  float factor;
  uint32_t table;
};

/// Where a GPU, which cannot throw, leaves word for the host: 1 + the number of a feature with bad
/// offsets, or one of these.
using Fault = uint32_t;
inline constexpr Fault kNoFault = 0;
inline constexpr Fault kWrongTape = ~Fault{0};

enum class StepKind { kLookup, kForward, kBackward, kDeferredUpdate };

struct Step {
  /// Takes the arrays that every call needs.
  Step(Arena& arena, const Lineup& lineup)
      : spans{arena.take<Span>(lineup.spans().size()), arena.take<Slice>(lineup.slices().size()),
              static_cast<uint32_t>(lineup.spans().size()),
              static_cast<uint32_t>(lineup.slices().size())},
        size(static_cast<uint32_t>(lineup.size())),
        lines(static_cast<uint32_t>(lineup.lines())),
        terms(arena.take<Term>(size)),
        counter(arena.take<uint64_t>(1)),
        live_runs(arena.take<uint32_t>(1)) {}

  /// Of many threads that find a fault, one reports it.
  EMBERKV_SHARED void spoil(Fault why) const {
    const bool first =
        atomic_compare_swap(record.seal, fingerprint, Record::kSpoiled) == fingerprint;
    if (first && why != kNoFault) *fault = why;
  }

  Spans spans;
  uint32_t size;
  uint32_t lines;
  Term* terms;  // By position going forward, and by entry going back.
  uint64_t* counter;
  uint32_t* live_runs;  // How many runs get an update: all, or none.

  Learner* learners = nullptr;
  Fault* fault = nullptr;
  uint32_t fingerprint = 0;
  Record record;

  // By position, for the calls that read ids.
  Key* ids = nullptr;
  uint32_t* tables = nullptr;
  Score* scores = nullptr;  // For the tables that take them.
};

template <class T, size_t kCount>
struct StoreItems {
  EMBERKV_SHARED void operator()(size_t i) const { to[i] = items[i]; }

  T* to;
  T items[kCount];
};

/// Items travel as a pass's arguments. A copy would have to wait for the stream, or read host
/// memory that has changed by the time a graph is replayed.
template <class Queue, class T>
void upload(const Queue& queue, const std::vector<T>& items, const T* to) {
  constexpr size_t kCount = 3072 / sizeof(T);  // CUDA allows 4 KiB of arguments.
  for (size_t first = 0; first < items.size(); first += kCount) {
    StoreItems<T, kCount> pass{const_cast<T*>(to) + first, {}};
    const size_t count = std::min(kCount, items.size() - first);
    std::copy_n(&items[first], count, pass.items);
    queue.for_each(count, pass);
  }
}

template <class Queue>
void upload_lineup(const Queue& queue, const Lineup& lineup, const Step& step) {
  upload(queue, lineup.spans(), step.spans.spans);
  upload(queue, lineup.slices(), step.spans.slices);
}

}  // namespace emberkv::detail
