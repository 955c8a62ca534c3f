// Writes the outputs, straight from the ids' rows in their tables.
#pragma once

#include "src/embedding/step.h"

namespace emberkv::detail {

/// One line of output, made of the positions [begin, end).
struct PlanLine : Step {
  EMBERKV_SHARED RunJob operator()(size_t i) const {
    const Span& span = spans.spans[spans.with_line(first_line + i)];
    if (span.pooled() != pooled) return {};
    const auto line = static_cast<uint32_t>(first_line + i - span.first_line);
    auto* to = reinterpret_cast<std::byte*>(span.line(line));
    if (!pooled) return {to, span.first + line, span.first + line + 1};
    if (*record.seal == spoiled_seal()) return {to, 0, 0};
    return {to, span.first + static_cast<uint32_t>(span.bag_start(line)),
            span.first + static_cast<uint32_t>(span.bag_start(line + 1))};
  }

  uint32_t first_line;
  bool pooled;
};

/// A line that is one id's row. Its address is in the job, so that several loads can be in flight.
struct PlanSequenceLine {
  struct Job {
    std::byte* to;
    const std::byte* from;
    uint32_t position;
  };

  EMBERKV_SHARED Job operator()(size_t i) const {
    const RunJob line = plan(i);
    if (line.to == nullptr) return {};
    return {line.to, plan.addresses[line.begin], line.begin};
  }

  PlanLine plan;
};

template <class Format>
struct RowReader : Step {
  using Elements = typename Format::Elements;

  /// An id without a row reads just what it would have started with.
  EMBERKV_SHARED Elements initial(uint32_t position, uint32_t piece) const {
    Elements elements;
    for (int c = 0; c < Format::kWidth; ++c) {
      elements.lanes[c] =
          nearest<typename Format::Element>(learners[tables[position]].initial_value(
              record.ids[position], piece * Format::kWidth + c));
    }
    return elements;
  }
};

template <class Format>
struct CopyRow : RowReader<Format> {
  using Job = PlanSequenceLine::Job;
  using Piece = typename Format::Elements;
  static constexpr int kInFlight = 4;

  EMBERKV_SHARED Piece load(const Job& job, uint32_t piece) const {
    return job.from != nullptr ? load_piece<Piece>(job.from, piece) : Piece{};
  }

  EMBERKV_SHARED void store(const Job& job, uint32_t piece, Piece elements) const {
    if (job.from == nullptr) elements = this->initial(job.position, piece);
    store_piece<Reuse::kNever>(job.to, piece, Format::widened(elements));
  }
};

template <class Format>
struct PoolBag : RowReader<Format> {
  using Job = RunJob;
  using Piece = typename Format::Floats;
  using Elements = typename Format::Elements;
  static constexpr int kInFlight = 1;

  /// Reads a few rows before it adds any, so that their loads overlap.
  EMBERKV_SHARED Piece load(const Job& job, uint32_t piece) const {
    constexpr uint32_t kAtOnce = 4;
    Piece total{};
    for (uint32_t first = job.begin; first < job.end; first += kAtOnce) {
      const std::byte* rows[kAtOnce];
      float factors[kAtOnce];
      Elements held[kAtOnce] = {};
      EMBERKV_UNROLL(4)
      for (uint32_t k = 0; k < kAtOnce; ++k) {
        const uint32_t position = lesser(first + k, job.end - 1);
        rows[k] = this->addresses[position];
        factors[k] = this->record.origins[position].factor;
      }
      EMBERKV_UNROLL(4)
      for (uint32_t k = 0; k < kAtOnce; ++k) {
        if (rows[k] != nullptr) held[k] = load_piece<Elements>(rows[k], piece);
      }
      EMBERKV_UNROLL(4)
      for (uint32_t k = 0; k < kAtOnce; ++k) {
        if (first + k >= job.end) break;
        const Piece row =
            Format::widened(rows[k] != nullptr ? held[k] : this->initial(first + k, piece));
        for (int c = 0; c < Format::kWidth; ++c) total.lanes[c] += factors[k] * row.lanes[c];
      }
    }
    return total;
  }

  EMBERKV_SHARED void store(const Job& job, uint32_t piece, const Piece& total) const {
    store_piece<Reuse::kNever>(job.to, piece, total);
  }
};

/// `like` is a table of the stretch's shape.
template <class Queue>
void gather(const Queue& queue, const Step& step, const Stretch& stretch, const Learner& like) {
  with_format(like.element_type, stretch.aligned && like.dim % kWide == 0, [&](auto format) {
    using Format = decltype(format);
    const RowReader<Format> reader{step};
    const uint32_t pieces = like.dim / Format::kWidth;
    if (stretch.has_sequences) {
      queue.move_rows(stretch.lines, pieces, PlanSequenceLine{{step, stretch.first_line, false}},
                      CopyRow<Format>{reader});
    }
    if (stretch.has_bags) {
      queue.move_rows(stretch.lines, pieces, PlanLine{step, stretch.first_line, true},
                      PoolBag<Format>{reader});
    }
  });
}

}  // namespace emberkv::detail
