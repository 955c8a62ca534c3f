// What the passes of one call share: the lineup on the device, the tape, and scratch.
#pragma once

#include "src/batch/leader_runs.h"
#include "src/embedding/learner.h"
#include "src/embedding/lineup.h"

namespace emberkv::detail {

/// What a forward leaves for its backward. Rows are not among it: by then they may be other ids'.
struct Record {
  Record() = default;
  Record(Arena& arena, size_t n)
      : seal(arena.take<uint32_t>(1)),
        ids(arena.take<Key>(n)),
        origins(arena.take<Origin>(n)),
        runs(arena, n) {}

  uint32_t* seal = nullptr;  // The lineup's fingerprint, unless it was spoiled.
  Key* ids = nullptr;        // By position, as are the origins.
  Origin* origins = nullptr;
  LeaderRuns runs;
};

/// One occurrence's share of its id's gradient.
struct alignas(16) Term {
  const std::byte* row;
  float factor;
  uint32_t table;
};

/// Where a GPU, which cannot throw, leaves word for the host: 1 + the number of a feature with bad
/// offsets, or one of these.
using Fault = uint32_t;
inline constexpr Fault kNoFault = 0;
inline constexpr Fault kWrongTape = ~Fault{0};

enum class StepKind { kLookup, kForward, kBackward, kDeferredUpdate, kPrefetch };

struct Step {
  /// Takes the arrays that every call needs.
  Step(Arena& arena, const Lineup& lineup)
      : spans{arena.take<Span>(lineup.spans().size()), arena.take<Slice>(lineup.slices().size()),
              static_cast<uint32_t>(lineup.spans().size()),
              static_cast<uint32_t>(lineup.slices().size())},
        size(static_cast<uint32_t>(lineup.size())),
        lines(static_cast<uint32_t>(lineup.lines())),
        counter(arena.take<uint64_t>(1)),
        live_items(arena.take<uint32_t>(1)) {}

  /// Shows that something was wrong with the forward. Memory that is no tape will not have it.
  EMBERKV_SHARED uint32_t spoiled_seal() const { return ~fingerprint; }

  /// Of many threads that find a fault, one reports it.
  EMBERKV_SHARED void spoil(Fault why) const {
    const bool first = atomic_compare_swap(record.seal, fingerprint, spoiled_seal()) == fingerprint;
    if (first && why != kNoFault) *fault = why;
  }

  /// A spoiled record has been reported already.
  EMBERKV_SHARED void check_seal() const {
    if (*record.seal != fingerprint && *record.seal != spoiled_seal()) *fault = kWrongTape;
  }

  Spans spans;
  uint32_t size;
  uint32_t lines;
  uint64_t* counter;
  uint32_t* live_items;  // The extent of the update's last pass; 0 if the step does not count.

  Learner* learners = nullptr;
  Fault* fault = nullptr;
  uint32_t fingerprint = 0;
  Record record;

  // By position, for the calls that read ids.
  uint32_t* tables = nullptr;
  Score* scores = nullptr;                // For the tables that take them.
  const std::byte** addresses = nullptr;  // Of the ids' rows; null for an id that has none.

  Term* terms = nullptr;  // By entry, for an update.
};

/// The lineup travels as a pass's arguments. A copy would have to wait for the stream, or read host
/// memory that has changed by the time a graph is replayed.
struct StoreLineup {
  static constexpr size_t kCount = 24;  // CUDA allows 4 KiB of arguments.

  EMBERKV_SHARED void operator()(size_t i) const {
    to.spans[first + i] = spans[i];
    if (first + i < to.slice_count) to.slices[first + i] = slices[i];
    if (i == 0 && seal != nullptr) *seal = fingerprint;
  }

  Spans to;
  size_t first;
  uint32_t* seal;
  uint32_t fingerprint;
  Span spans[kCount] = {};
  Slice slices[kCount] = {};
};

/// Also sets `seal`, if it is given, to the step's fingerprint.
template <class Queue>
void upload_lineup(const Queue& queue, const Lineup& lineup, const Step& step, uint32_t* seal) {
  for (size_t first = 0; first < step.spans.count; first += StoreLineup::kCount) {
    StoreLineup pass{step.spans, first, seal, step.fingerprint};
    const size_t count = lesser(StoreLineup::kCount, step.spans.count - first);
    for (size_t i = 0; i < count; ++i) {
      pass.spans[i] = lineup.spans()[first + i];
      if (first + i < step.spans.slice_count) pass.slices[i] = lineup.slices()[first + i];
    }
    queue.for_each(count, pass);
  }
}

}  // namespace emberkv::detail
