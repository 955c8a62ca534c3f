// The gradients that backward() keeps for step(), in the accumulating mode. A backward in which
// some feature has no gradient passes through here too, and is applied at once.
//
// It keeps a copy of each backward's ids, Origins and gradients. step() lines these up as the
// features of one batch and sorts that, so memory follows the batches and not the tables.
#pragma once

#include <deque>
#include <vector>

#include "src/embedding/step.h"
#include "src/memory/scratch.h"
#include "src/rows/copy.h"

namespace emberkv::detail {

struct KeptIds {
  KeptIds(Arena& arena, size_t n)
      : seal(arena.take<uint32_t>(1)), ids(arena.take<Key>(n)), origins(arena.take<Origin>(n)) {}

  uint32_t* seal;
  Key* ids;  // By position, as are the origins.
  Origin* origins;
};

struct KeepIds : Step {
  EMBERKV_SHARED void operator()(size_t position) const {
    if (position == 0) {
      check_seal();
      *kept.seal = *record.seal == fingerprint ? serial : 0;
    }
    if (position >= size) return;
    kept.ids[position] = record.ids[position];
    kept.origins[position] = record.origins[position];
  }

  uint32_t serial;
  KeptIds kept;
};

struct KeepLine {
  EMBERKV_SHARED CopyJob operator()(size_t i) const {
    return {reinterpret_cast<std::byte*>(kept + i * dim),
            reinterpret_cast<const std::byte*>(span.line(i))};
  }

  Span span;
  float* kept;
  size_t dim;
};

inline bool lacks_gradient(const Span& span) { return span.values == nullptr && span.lines > 0; }

class Backlog {
 public:
  explicit Backlog(MemorySource source) : source_(std::move(source)) {}

  const std::vector<Span>& spans() const { return spans_; }
  size_t ids() const { return ids_; }
  size_t lines() const { return lines_; }

  /// Memory for the next backward. Blocks are reused from step to step.
  Scratch& next_block() {
    if (used_ == blocks_.size()) blocks_.emplace_back(source_);
    return blocks_[used_];
  }

  static size_t bytes_for(const Lineup& lineup, const std::vector<Learner>& learners) {
    return measure([&](Arena& arena) {
      [[maybe_unused]] const KeptIds ids(arena, lineup.size());
      for (const Span& span : lineup.spans()) take_lines(arena, span, learners[span.table].dim);
    });
  }

  /// The backward is not yet kept: its tape may turn out to be wrong.
  template <class Queue>
  KeptIds keep_ids(const Queue& queue, const Step& step, Arena& block) {
    serial_ += 2;
    const KeptIds ids(block, step.size);
    queue.for_each(std::max(step.size, 1U), KeepIds{step, serial_, ids});
    return ids;
  }

  template <class Queue>
  void keep_gradients(const Queue& queue, const Lineup& lineup, const KeptIds& ids,
                      const std::vector<Learner>& learners, Arena& block) {
    for (const Span& span : lineup.spans()) {
      if (lacks_gradient(span)) continue;
      const size_t dim = learners[span.table].dim;
      float* lines = take_lines(block, span, dim);
      const RowShape shape(dim * sizeof(float), span.values,
                           span.lines > 1 ? span.line(1) : nullptr);
      copy_rows<Direction::kOutOfTable>(queue, span.lines, shape, KeepLine{span, lines, dim});

      Span& kept = spans_.emplace_back(span);
      kept.ids = ids.ids + span.first;
      kept.values = lines;
      kept.stride = dim;
      kept.kept_origins = ids.origins + span.first;
      kept.kept_first_line = span.first_line;
      kept.kept_seal = ids.seal;
      kept.expected_seal = serial_;
    }
    ids_ += lineup.size();
    lines_ += lineup.lines();
    ++used_;
  }

  void clear() {
    spans_.clear();
    used_ = ids_ = lines_ = 0;
  }

  void release(Stream stream) noexcept {
    for (Scratch& block : blocks_) block.release(stream);
  }

 private:
  static float* take_lines(Arena& arena, const Span& span, size_t dim) {
    return arena.take<float>(span.lines * dim);
  }

  MemorySource source_;
  std::deque<Scratch> blocks_;
  std::vector<Span> spans_;
  size_t used_ = 0;
  size_t ids_ = 0;
  size_t lines_ = 0;
  uint32_t serial_ = 1;  // Odd, so that it is never the 0 of a bad tape.
};

}  // namespace emberkv::detail
