// The blocks of one cooperative kernel that form a team, and how they meet.
#pragma once

#include <cuda/atomic>

#include "src/backend/backend.h"

namespace emberkv::detail {

inline constexpr uint32_t kTeamThreads = 1024;  // In a block. It may also have half as many.
inline constexpr uint32_t kDigitBits = 9;       // The most that a round of a team's sort takes.
inline constexpr uint32_t kDigits = 1U << kDigitBits;

/// Where a block leaves its part of a result for the others.
struct alignas(16) BlockReport {
  uint32_t bins[kDigits];
  uint64_t total;
  uint32_t arrivals;  // A team's first block holds its barrier. It starts at zero.
};

struct TeamBlocks {
  /// CUDA's own barrier spans the whole grid. Here the blocks' shares add up to 2^31, so the last
  /// to arrive flips the word's top bit and leaves the rest zero for the next time.
  __device__ void barrier() const {
    __syncthreads();
    if (count == 1) return;
    if (threadIdx.x == 0) {
      constexpr uint32_t kTopBit = 1U << 31;
      const cuda::atomic_ref<uint32_t, cuda::thread_scope_device> arrivals(reports[0].arrivals);
      const uint32_t share = own == 0 ? kTopBit - (count - 1) : 1;
      const uint32_t round = arrivals.fetch_add(share, cuda::memory_order_release) & kTopBit;
      while ((arrivals.load(cuda::memory_order_acquire) & kTopBit) == round) {
      }
    }
    __syncthreads();
  }

  uint32_t count;
  uint32_t own;
  BlockReport* reports;  // One for each.
};

}  // namespace emberkv::detail
