// Lines a call's features up as one batch: by the shape of their rows, then by table.
//
// The ids of all features get consecutive *positions*, and their rows of output consecutive
// *lines*. Each table then has one stretch of the positions, and each shape one of the lines.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "emberkv/embedding_arguments.h"
#include "src/embedding/elements.h"

namespace emberkv::detail {

/// The line of output that an id went into, and with what weight.
struct alignas(8) Origin {
  uint32_t line;
  float factor;
};

/// A feature as the device sees it.
struct Span {
  EMBERKV_SHARED bool pooled() const { return pooling != Pooling::kNone; }
  EMBERKV_SHARED float* line(size_t i) const { return values + i * stride; }

  /// The end of the last bag is the start of one more.
  EMBERKV_SHARED int64_t bag_start(size_t bag) const { return bag < lines ? offsets[bag] : size; }

  /// Bags often have one size, so a guess comes before the search.
  EMBERKV_SHARED uint32_t bag_of(uint32_t i) const {
    const uint32_t guess = lesser(i / ((size + lines - 1) / lines), lines - 1);
    if (bag_start(guess) <= i && i < bag_start(guess + 1)) return guess;
    return last_not_above(lines, int64_t{i}, [&](uint32_t bag) { return offsets[bag]; });
  }

  uint32_t number;  // Among the call's features.
  uint32_t table;
  uint32_t shape;
  uint32_t first;  // Position.
  uint32_t size;
  uint32_t first_line;
  uint32_t lines;
  Pooling pooling;
  bool offsets_include_end;
  const Key* ids;
  const int64_t* offsets;
  const float* weights;
  const Score* scores;
  float* values;  // The output, or the gradient.
  size_t stride;

  // Only in step(): what an earlier backward kept, which counts if it still bears its seal.
  const Origin* kept_origins;
  const uint32_t* kept_seal;
  uint32_t kept_first_line;
  uint32_t expected_seal;
};

/// One table's positions.
struct Slice {
  uint32_t table;
  uint32_t first;
  uint32_t size;
};

/// The lineup on the device.
struct Spans {
  EMBERKV_SHARED uint32_t with_position(size_t position) const {
    return last_not_above(count, position, [&](uint32_t s) { return spans[s].first; });
  }
  EMBERKV_SHARED uint32_t with_line(size_t line) const {
    return last_not_above(count, line, [&](uint32_t s) { return spans[s].first_line; });
  }

  Span* spans;
  Slice* slices;
  uint32_t count;
  uint32_t slice_count;
};

/// The features whose rows have one dim and element type, and so can share a pass of the mover.
struct Stretch {
  uint32_t shape;
  uint32_t first_line;
  uint32_t lines = 0;
  bool has_bags = false;
  bool has_sequences = false;
  bool aligned = true;  // For wide pieces, if the dim allows them.
};

/// It is reused from call to call, so that a steady loop allocates nothing.
class Lineup {
 public:
  void clear() { spans_.clear(); }

  /// The span's number, first position and first line are filled in here and by close().
  void add(Span span) {
    span.number = static_cast<uint32_t>(spans_.size());
    spans_.push_back(span);
  }

  void close() {
    std::sort(spans_.begin(), spans_.end(), [](const Span& a, const Span& b) {
      return std::tie(a.shape, a.table, a.number) < std::tie(b.shape, b.table, b.number);
    });
    slices_.clear();
    stretches_.clear();
    size_ = lines_ = 0;
    for (Span& span : spans_) place(span);
  }

  const std::vector<Span>& spans() const { return spans_; }
  const std::vector<Slice>& slices() const { return slices_; }
  const std::vector<Stretch>& stretches() const { return stretches_; }
  size_t size() const { return size_; }
  size_t lines() const { return lines_; }

  size_t longest_slice() const {
    uint32_t longest = 0;
    for (const Slice& slice : slices_) longest = std::max(longest, slice.size);
    return longest;
  }

  /// Differs, nearly always, between lineups that could not share a tape. It is never 0.
  uint32_t fingerprint(uint64_t salt) const {
    for (const Span& span : spans_) {
      for (const uint32_t field : {span.number, span.table, span.size, span.lines}) {
        salt = draw_bits(salt, field);
      }
    }
    return static_cast<uint32_t>(salt) | 1;
  }

 private:
  void place(Span& span) {
    span.first = size_;
    span.first_line = lines_;
    if (slices_.empty() || slices_.back().table != span.table) {
      slices_.push_back({span.table, size_, 0});
    }
    if (stretches_.empty() || stretches_.back().shape != span.shape) {
      stretches_.push_back({span.shape, lines_});
    }
    size_ += span.size;
    lines_ += span.lines;
    slices_.back().size += span.size;

    Stretch& stretch = stretches_.back();
    stretch.lines += span.lines;
    (span.pooled() ? stretch.has_bags : stretch.has_sequences) = true;
    stretch.aligned = stretch.aligned && span.stride % kWide == 0 &&
                      reinterpret_cast<uintptr_t>(span.values) % (kWide * sizeof(float)) == 0;
  }

  std::vector<Span> spans_;
  std::vector<Slice> slices_;
  std::vector<Stretch> stretches_;
  uint32_t size_ = 0;
  uint32_t lines_ = 0;
};

}  // namespace emberkv::detail
