// One warp's share of a team's scan. Its lanes take the items in rounds, so their accesses
// coalesce.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "src/backend/cuda/block_sums.cuh"

namespace emberkv::detail {

class WarpStretch {
 public:
  /// What one lane has seen. Most values are 0 or 1, and may have cost a random read. So it keeps a
  /// bit for each of its first 32 rounds, and need not ask for those again.
  struct Survey {
    uint64_t sum = 0;
    uint32_t known = 0;
    uint32_t ones = 0;
  };

  /// There are at most kMaxCapacity items, so nothing here overflows.
  __device__ WarpStretch(uint32_t n, uint32_t warp, uint32_t warps) {
    const uint32_t rounds = (n + kWarpSize - 1) / kWarpSize;
    const uint32_t each = (rounds + warps - 1) / warps * kWarpSize;
    const uint32_t begin = lesser(n, warp * each);
    first_ = begin + threadIdx.x % kWarpSize;
    end_ = begin + lesser(n - begin, each);
    rounds_ = (end_ - begin + kWarpSize - 1) / kWarpSize;
  }

  template <class Value>
  __device__ Survey survey(const Value& value) const {
    Survey seen;
    for (uint32_t round = 0; round < rounds_; round += kAtOnce) {
      uint64_t values[kAtOnce];
      load(round, value, values);
#pragma unroll
      for (uint32_t k = 0; k < kAtOnce; ++k) {
        seen.sum += values[k];
        if (values[k] <= 1) seen.known |= bit_of(round + k);
        if (values[k] == 1) seen.ones |= bit_of(round + k);
      }
    }
    return seen;
  }

  /// `before` is the sum of what the threads before this one have seen.
  template <class Value, class Visit>
  __device__ void visit(const Survey& seen, uint64_t before, const Value& value,
                        const Visit& visit) const {
    if (__all_sync(kAllLanes, seen.sum == 0)) return;
    before = __shfl_sync(kAllLanes, before, 0);
    for (uint32_t round = 0; round < rounds_; round += kAtOnce) {
      constexpr uint32_t kAll = (1U << kAtOnce) - 1;
      uint64_t values[kAtOnce];
      if (round < 32 && (seen.known >> round & kAll) == kAll) {
#pragma unroll
        for (uint32_t k = 0; k < kAtOnce; ++k) values[k] = seen.ones >> (round + k) & 1;
      } else {
        load(round, value, values);
      }
#pragma unroll
      for (uint32_t k = 0; k < kAtOnce; ++k) {
        const PrefixSums<uint64_t> sums = sum_over_warp(values[k]);
        if (values[k] != 0) visit(item(round + k), values[k], before + sums.before);
        before += sums.total;
      }
    }
  }

 private:
  static constexpr uint32_t kAtOnce = 4;

  __device__ static uint32_t bit_of(uint32_t round) { return round < 32 ? 1U << round : 0; }
  __device__ uint32_t item(uint32_t round) const { return first_ + round * kWarpSize; }

  /// Most values are two flags, one in each half. Votes count those much faster than shuffles do.
  __device__ static PrefixSums<uint64_t> sum_over_warp(uint64_t own) {
    constexpr uint64_t kFlags = uint64_t{1} << 32 | 1;
    if (__all_sync(kAllLanes, static_cast<int>((own & ~kFlags) == 0)) != 0) {
      const uint32_t low = __ballot_sync(kAllLanes, static_cast<int>(own & 1));
      const uint32_t high = __ballot_sync(kAllLanes, static_cast<int>(own > 1));
      const auto count = [&](uint32_t lanes) {
        return static_cast<uint64_t>(__popc(high & lanes)) << 32 | __popc(low & lanes);
      };
      return {count((1U << threadIdx.x % kWarpSize) - 1), count(kAllLanes)};
    }
    using Scan = cub::WarpScan<uint64_t>;
    __shared__ Scan::TempStorage storage[kWarpSize];
    PrefixSums<uint64_t> sums{};
    Scan(storage[threadIdx.x / kWarpSize]).ExclusiveSum(own, sums.before, sums.total);
    return sums;
  }

  /// Past the end it asks for the last item again, because a branch would hold the loads apart.
  template <class Value>
  __device__ void load(uint32_t round, const Value& value, uint64_t (&values)[kAtOnce]) const {
#pragma unroll
    for (uint32_t k = 0; k < kAtOnce; ++k) {
      const uint64_t own = value(lesser(item(round + k), end_ - 1));
      values[k] = item(round + k) < end_ ? own : 0;
    }
  }

  uint32_t first_;
  uint32_t end_;
  uint32_t rounds_;
};

}  // namespace emberkv::detail
