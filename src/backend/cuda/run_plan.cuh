// How the GPU does sum_runs: see backend/sums.h.
//
// Each run is cut into *chunks* of equal length, counted from its own start, so that its sum does
// not depend on where it lies. The entries are cut into *tiles* of that length too, and a lane
// group walks the chunks that begin in its tile:
//
//   runs     a b b c c c c c c c c c d e e f
//   chunks   a|b b|c c c c|c c c c|c|d|e e|f
//   tiles    0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3
//
// A run of one chunk goes straight to the sink. A longer one leaves a *part* for each chunk, in
// consecutive tiles, and a second kernel joins those for the last. The parts hold most entries of a
// skewed batch, and a second sum of the same terms does not read those again.
#pragma once

#include <algorithm>

#include "emberkv/detail/backend/cuda_passes.cuh"
#include "src/backend/backend.h"
#include "src/backend/sums.h"

namespace emberkv::detail::gpu {

inline constexpr uint32_t kMostJoinThreads = 512;
inline constexpr uint32_t kMostEntriesAThread = 4;

struct RunPlan {
  /// What becomes, in a tile, of a run from earlier ones.
  enum class Arrival : uint32_t { kNone, kEnds, kPassesThrough };

  /// Room for any sink's Job.
  struct AnyJob {
    uint64_t words[3];
  };

  RunPlan(const RunShape& shape, size_t piece_bytes, Arena& arena)
      : pieces(shape.pieces), lane_bits(lane_bits_for(pieces)), has_parts(shape.summed_before) {
    // A small batch is spread over more lane groups.
    constexpr size_t kEnoughThreads = size_t{1} << 17;
    tile = std::min(kMostEntriesAThread << lane_bits, 32U);
    while (tile > 8 && (shape.most_entries << lane_bits) < kEnoughThreads * tile / 2) tile /= 2;
    most_tiles = static_cast<uint32_t>(divide_up(shape.most_entries, tile));
    arrivals = arena.take<Arrival>(most_tiles);
    jobs = arena.take<AnyJob>(most_tiles);
    parts = arena.take<std::byte>(size_t{2} * most_tiles * pieces * piece_bytes);
  }

  EMBERKV_SHARED uint32_t block_entries() const { return tile * (kBlockThreads >> lane_bits); }

  /// A block's last chunk may reach into the next block's first tile.
  EMBERKV_SHARED uint32_t planned_entries() const { return block_entries() + kWarpSize; }

  /// In a block of the second kernel. More would only wait while it joins a long run.
  uint32_t join_threads() const { return std::clamp(32U << lane_bits, 128U, kMostJoinThreads); }

  /// For each such block: whole warps of them, and about a wave of blocks.
  uint32_t join_tiles() const {
    const size_t warps = divide_up(most_tiles, size_t{256} * kWarpSize);
    return static_cast<uint32_t>(std::clamp<size_t>(warps * kWarpSize, kWarpSize, join_threads()));
  }

  __device__ CudaLaneGroup lane_group() const {
    return {threadIdx.x & ((1U << lane_bits) - 1), 1U << lane_bits};
  }

  /// That of the run from earlier tiles that ends in this one.
  template <class Job>
  __device__ Job& job(uint32_t c) const {
    static_assert(sizeof(Job) <= sizeof(AnyJob));
    return *reinterpret_cast<Job*>(&jobs[c]);
  }

  /// A tile's head is its part of a run from earlier tiles. Its tail is that of one it begins.
  template <class Sums>
  __device__ Sums* head(uint32_t c) const {
    return reinterpret_cast<Sums*>(parts) + size_t{2} * c * pieces;
  }
  template <class Sums>
  __device__ Sums* tail(uint32_t c) const {
    return head<Sums>(c) + pieces;
  }

  uint32_t pieces;
  uint32_t lane_bits;
  bool has_parts;
  uint32_t tile = 0;
  uint32_t most_tiles = 0;
  Arrival* arrivals = nullptr;
  AnyJob* jobs = nullptr;
  std::byte* parts = nullptr;
};

template <class Sums>
__device__ Sums load_part(const Sums* part, uint32_t piece) {
  return load_piece<Sums>(reinterpret_cast<const std::byte*>(part), piece);
}

template <class Sums>
__device__ void store_part(Sums* part, uint32_t piece, const Sums& sums) {
  store_piece(reinterpret_cast<std::byte*>(part), piece, sums);
}

}  // namespace emberkv::detail::gpu
