// The row mover's simplest update: a copy, in the widest pieces that the caller's buffer allows.
#pragma once

#include "src/backend/backend.h"

namespace emberkv::detail {

/// A null `to` copies nothing. A null `from`, into the table, writes zeros.
struct CopyJob {
  std::byte* to;
  const std::byte* from;
};

enum class Direction { kIntoTable, kOutOfTable };

struct Bytes16 {
  uint64_t halves[2];
};

template <class Word, Direction kDirection>
struct Copy {
  using Job = CopyJob;
  using Piece = Word;
  static constexpr int kInFlight = 4;
  static constexpr bool kInto = kDirection == Direction::kIntoTable;

  EMBERKV_SHARED Piece load(const Job& job, uint32_t piece) const {
    if (kInto && (job.from == nullptr || piece >= given_pieces)) return {};
    return load_piece<Piece, (kInto ? Reuse::kNever : Reuse::kLikely)>(job.from, piece);
  }

  EMBERKV_SHARED void store(const Job& job, uint32_t piece, const Piece& bytes) const {
    store_piece<(kInto ? Reuse::kLikely : Reuse::kNever)>(job.to, piece, bytes);
  }

  uint32_t given_pieces;
};

/// The size of a row, and a power of two that divides the address of every row in a pass.
struct RowShape {
  /// The table's own rows are aligned as well as their size permits.
  RowShape(size_t bytes, const void* buffer, const void* second_buffer = nullptr)
      : bytes(static_cast<uint32_t>(bytes)) {
    const uintptr_t bits = bytes | reinterpret_cast<uintptr_t>(buffer) |
                           reinterpret_cast<uintptr_t>(second_buffer) | sizeof(Bytes16);
    alignment = 1U << lowest_bit(static_cast<uint32_t>(bits));
  }

  RowShape padded_to(uint32_t total) const {
    RowShape shape = *this;
    shape.padding = total - bytes;
    return shape;
  }

  uint32_t bytes;
  uint32_t alignment;
  uint32_t padding = 0;  // A copy into the table adds this many zeros.
};

/// Calls body(Word{}) with the widest word that the shape allows.
template <class Body>
void with_word(RowShape shape, const Body& body) {
  switch (shape.alignment) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(std::uint16_t{});
    case 4:
      return body(uint32_t{});
    case 8:
      return body(uint64_t{});
    default:
      return body(Bytes16{});
  }
}

/// Carries out the CopyJob that plan(i) gives for each item. The tally counts those that copy.
template <Direction kDirection, class Queue, class Plan>
void copy_rows(const Queue& queue, Extent extent, RowShape shape, const Plan& plan,
               Tally tally = {}) {
  with_word(shape, [&](auto word) {
    using Word = decltype(word);
    const Copy<Word, kDirection> copy{static_cast<uint32_t>(shape.bytes / sizeof(Word))};
    queue.move_rows(extent, (shape.bytes + shape.padding) / sizeof(Word), plan, copy, tally);
  });
}

}  // namespace emberkv::detail
