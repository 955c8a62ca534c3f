// The words that the rest of the API is written in, and the limits of a table.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace emberkv {

/// Every 64-bit value is a key; none is reserved.
using Key = std::int64_t;

/// How hot a key is. A full table evicts low scores first.
using Score = std::uint64_t;

/// Where a key's row lives, in [0, capacity). It holds until the key leaves the table.
using RowNumber = std::uint32_t;
inline constexpr RowNumber kNoRow = ~RowNumber{0};

/// The same type as cudaStream_t. CPU tables ignore it: their calls finish before they return.
using Stream = CUstream_st*;

/// What a call did with one key.
enum class Outcome : std::uint8_t {
  kAbsent,    ///< Not in the table, and the call did not try to insert it.
  kFound,     ///< In the table before the call.
  kInserted,  ///< New, and now in the table.
  kRefused,   ///< New, and there was no row for it. Or pinned, and so not erased.
};

inline constexpr std::size_t kUnlimited = ~std::size_t{0};

inline constexpr std::size_t kMaxCapacity = 3'000'000'000;
inline constexpr std::size_t kMaxBatch = std::size_t{1} << 30;
inline constexpr std::size_t kMaxRowBytes = std::size_t{1} << 24;
inline constexpr std::size_t kMaxPins = (std::size_t{1} << 30) - 1;

}  // namespace emberkv
