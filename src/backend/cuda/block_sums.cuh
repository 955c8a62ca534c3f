// Prefix sums over a block's threads. CUB's needs to know their number when it is compiled.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "emberkv/detail/backend/cuda_passes.cuh"
#include "src/backend/backend.h"

namespace emberkv::detail {

template <class T>
struct PrefixSums {
  T before;
  T total;
};

/// All threads of a block of whole warps must call it.
template <class T>
__device__ PrefixSums<T> sum_over_block(T own) {
  using WarpScan = cub::WarpScan<T>;
  __shared__ typename WarpScan::TempStorage storage[kWarpSize];
  __shared__ T of_warps[kWarpSize];
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t lane = threadIdx.x % kWarpSize;

  T in_warp = 0;
  WarpScan(storage[warp]).ExclusiveSum(own, in_warp);
  if (lane == kWarpSize - 1) of_warps[warp] = in_warp + own;
  __syncthreads();
  T before_warp = 0;
  T total = 0;
  WarpScan(storage[warp])
      .ExclusiveSum(lane < blockDim.x / kWarpSize ? of_warps[lane] : 0, before_warp, total);
  __syncthreads();
  return {__shfl_sync(kAllLanes, before_warp, static_cast<int>(warp)) + in_warp, total};
}

}  // namespace emberkv::detail
