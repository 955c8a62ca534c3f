// Finds where the chunks of a block's tiles begin: see run_plan.cuh.
#pragma once

#include "src/backend/cuda/run_plan.cuh"

namespace emberkv::detail::gpu {

/// How many entries of its run come before this one. The whole warp searches, 32 ways a step.
template <class Planner>
__device__ uint32_t place_in_run(const Planner& planner, uint32_t entry) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const auto reached = [&](uint32_t back) {
    return static_cast<uint32_t>(
        __popc(__ballot_sync(kAllLanes, planner.continues_run(entry, back))));
  };
  uint32_t bits = reached(1U << lane);
  if (bits == 0) return 0;
  uint32_t place = 1U << --bits;
  while (bits > 0) {
    const uint32_t step = lesser(bits, 5U);
    bits -= step;
    place += reached(place + ((lane + 1) << bits)) << bits;
  }
  return place;
}

/// It lies in shared memory, and counts entries from the block's first.
struct RunEnds {
  static constexpr uint32_t kWords = kMostEntriesAThread * kBlockThreads / kWarpSize + 2;

  /// The first entry of a tile that begins a chunk, and whether its run began earlier.
  struct ChunkStart {
    uint32_t entry;
    bool carried;
  };

  __device__ ChunkStart first_chunk(uint32_t edge, uint32_t tile) const {
    uint32_t word = edge / kWarpSize;
    const uint32_t later = words[word] >> edge % kWarpSize;
    uint32_t earlier = words[word] & ((1U << edge % kWarpSize) - 1);
    while (earlier == 0 && word > 0) earlier = words[--word];
    const uint32_t place = earlier != 0
                               ? edge - (word + 1) * kWarpSize + __clz(static_cast<int>(earlier))
                               : place_of_first + edge;

    const uint32_t to_next_chunk = (0U - place) & (tile - 1);
    const uint32_t ends = later & ((1U << to_next_chunk) - 1);
    if (ends != 0) return {edge + __ffs(static_cast<int>(ends)), false};
    return {edge + to_next_chunk, place > 0};
  }

  /// The bits of fewer than 64 entries.
  __device__ uint64_t among(uint32_t first, uint32_t count) const {
    const uint32_t* own = &words[first / kWarpSize];
    const uint64_t high = __funnelshift_r(own[1], own[2], first);
    return (high << 32 | __funnelshift_r(own[0], own[1], first)) & ((uint64_t{1} << count) - 1);
  }

  uint32_t words[kWords];   // A bit for each entry that ends a run.
  uint32_t place_of_first;  // In its run.
};

}  // namespace emberkv::detail::gpu
