// Adds to each row the sum of its key's deltas, in a fixed order and without atomics.
//
// The deltas are taken in sorted order, where each key's form one run. One hot key can be a large
// share of a batch, so sums are prepared as a tree. Level 0 is the deltas; a *block* of level l is
// the sum of 16 blocks of level l - 1, and is computed only if it lies wholly inside one run. Any
// run is then covered by at most 30 blocks of each level.
#pragma once

#include "src/rows/arithmetic.h"
#include "src/rows/copy.h"

namespace emberkv::detail {

/// Asks for the sorted entries [begin, end) to be combined into `to`.
struct RunJob {
  std::byte* to;
  uint32_t begin;
  uint32_t end;
};

/// A batch's deltas in sorted order, and the tree over them.
struct Deltas {
  static constexpr uint32_t kLevelBits = 4;
  static constexpr uint32_t kFanIn = 1U << kLevelBits;

  static size_t sum_row_bytes(ElementType type, size_t dim) {
    size_t bytes = 0;
    with_element(type, [&](auto element) {
      bytes = dim * sizeof(typename Arithmetic<decltype(element)>::Sum);
    });
    return bytes;
  }

  /// The levels above 0 have fewer than size / 15 blocks in all.
  static size_t tree_bytes(size_t size, ElementType type, size_t dim) {
    return size / (kFanIn - 1) * sum_row_bytes(type, dim);
  }

  /// The levels lie one after another.
  EMBERKV_SHARED std::byte* block(uint32_t level, size_t number) const {
    for (uint32_t below = 1; below < level; ++below) number += size >> (kLevelBits * below);
    return tree + number * block_bytes;
  }

  uint32_t size;
  const std::byte* rows;        // By position.
  const bool* included;         // By position; null if all are.
  const uint32_t* positions;    // By entry; null if no key repeats, as is the next.
  const uint32_t* run_numbers;  // By entry.
  std::byte* tree;
  uint32_t row_bytes;
  uint32_t block_bytes;
};

namespace rows {

template <class T, int kCount>
struct Vector {
  T lanes[kCount];
};

/// Sums kWidth columns of a run, from blocks up to `top_level`.
template <class Element, int kWidth>
struct RunSum {
  using Math = Arithmetic<Element>;
  using Sum = typename Math::Sum;
  using Elements = Vector<Element, kWidth>;
  using Sums = Vector<Sum, kWidth>;

  // Sums of 16-bit floats are twice as wide as a piece may be, and move in two parts.
  static constexpr int kParts = sizeof(Sum) / sizeof(Element);
  using Part = Vector<Sum, (kWidth + kParts - 1) / kParts>;
  using Parts = Vector<Part, sizeof(Sums) / sizeof(Part)>;

  EMBERKV_SHARED static Sums load_sums(const std::byte* block, uint32_t piece) {
    Parts parts;
    size_t index = piece * (sizeof(Sums) / sizeof(Part));
    for (Part& part : parts.lanes) part = load_piece<Part>(block, index++);
    return bit_cast<Sums>(parts);
  }

  EMBERKV_SHARED static void store_sums(std::byte* block, uint32_t piece, const Sums& sums) {
    const auto parts = bit_cast<Parts>(sums);
    size_t index = piece * (sizeof(Sums) / sizeof(Part));
    for (const Part& part : parts.lanes) store_piece(block, index++, part);
  }

  EMBERKV_SHARED void add_deltas(Sums& total, uint32_t first, uint32_t count,
                                 uint32_t piece) const {
    EMBERKV_UNROLL(4)
    for (uint32_t entry = first; entry < first + count; ++entry) {
      const size_t position = deltas.positions != nullptr ? deltas.positions[entry] : entry;
      const auto delta =
          load_piece<Elements, Reuse::kNever>(deltas.rows + position * deltas.row_bytes, piece);
      if (deltas.included != nullptr && !deltas.included[position]) continue;
      for (int c = 0; c < kWidth; ++c) total.lanes[c] += Math::to_sum(delta.lanes[c]);
    }
  }

  EMBERKV_SHARED void add_blocks(Sums& total, const std::byte* first, uint32_t count,
                                 uint32_t piece) const {
    EMBERKV_UNROLL(4)
    for (uint32_t b = 0; b < count; ++b) {
      const Sums block = load_sums(first + size_t{b} * deltas.block_bytes, piece);
      for (int c = 0; c < kWidth; ++c) total.lanes[c] += block.lanes[c];
    }
  }

  EMBERKV_SHARED Sums sum(const RunJob& job, uint32_t piece) const {
    Sums total;
    for (Sum& lane : total.lanes) lane = static_cast<Sum>(-0.0);  // Adding it changes no bit.
    for (uint32_t at = job.begin; at < job.end;) {
      // Take the largest blocks that start here and fit, up to where a larger one could start.
      const int fitting_bits = lowest_bit(at | 1U << (bit_width(job.end - at) - 1));
      const uint32_t level = lesser(fitting_bits / Deltas::kLevelBits, top_level);
      const uint32_t shift = level * Deltas::kLevelBits;
      const uint32_t first = at >> shift;
      const uint32_t count =
          lesser((job.end - at) >> shift, Deltas::kFanIn - first % Deltas::kFanIn);
      if (level == 0) {
        add_deltas(total, first, count, piece);
      } else {
        add_blocks(total, deltas.block(level, first), count, piece);
      }
      at += count << shift;
    }
    return total;
  }

  Deltas deltas;
  uint32_t top_level;
};

struct PlanBlock {
  EMBERKV_SHARED RunJob operator()(size_t number) const {
    const auto begin = static_cast<uint32_t>(number << (Deltas::kLevelBits * level));
    const uint32_t end = begin + (1U << (Deltas::kLevelBits * level));
    if (deltas.run_numbers[begin] != deltas.run_numbers[end - 1]) return {};
    return {deltas.block(level, number), begin, end};
  }

  Deltas deltas;
  uint32_t level;
};

template <class Summer>
struct StoreBlock : Summer {
  using Job = RunJob;
  using Piece = typename Summer::Sums;
  static constexpr int kInFlight = 1;

  EMBERKV_SHARED Piece load(const Job& job, uint32_t piece) const { return this->sum(job, piece); }
  EMBERKV_SHARED void store(const Job& job, uint32_t piece, const Piece& sums) const {
    Summer::store_sums(job.to, piece, sums);
  }
};

template <class Summer>
struct AddToRow : Summer {
  using Job = RunJob;
  using Piece = typename Summer::Elements;
  using Math = typename Summer::Math;
  static constexpr int kInFlight = 1;

  EMBERKV_SHARED Piece load(const Job& job, uint32_t piece) const {
    auto row = load_piece<Piece>(job.to, piece);
    const auto sums = this->sum(job, piece);
    int c = 0;
    for (auto& element : row.lanes)
      element = Math::from_sum(Math::to_sum(element) + sums.lanes[c++]);
    return row;
  }
  EMBERKV_SHARED void store(const Job& job, uint32_t piece, const Piece& row) const {
    store_piece(job.to, piece, row);
  }
};

template <class Summer, class Queue, class Plan>
void add_with(const Queue& queue, Extent runs, const Plan& plan, const Deltas& deltas) {
  const uint32_t pieces = deltas.row_bytes / sizeof(typename Summer::Elements);
  uint32_t level = 0;
  if (deltas.positions != nullptr) {
    for (size_t blocks = deltas.size / Deltas::kFanIn; blocks > 0; blocks /= Deltas::kFanIn) {
      queue.move_rows(blocks, pieces, PlanBlock{deltas, level + 1},
                      StoreBlock<Summer>{{deltas, level}});
      ++level;
    }
  }
  queue.move_rows(runs, pieces, plan, AddToRow<Summer>{{deltas, level}});
}

}  // namespace rows

/// plan(r) gives the RunJob of run r, aimed at its row in the table.
template <class Queue, class Plan>
void add_rows(const Queue& queue, Extent runs, const Plan& plan, const Deltas& deltas,
              ElementType type) {
  const bool wide = RowShape(deltas.row_bytes, deltas.rows).alignment == sizeof(Bytes16);
  with_element(type, [&](auto element) {
    using Element = decltype(element);
    if (wide) {
      rows::add_with<rows::RunSum<Element, sizeof(Bytes16) / sizeof(Element)>>(queue, runs, plan,
                                                                               deltas);
    } else {
      rows::add_with<rows::RunSum<Element, 1>>(queue, runs, plan, deltas);
    }
  });
}

}  // namespace emberkv::detail
