// The GPU's team: one cooperative kernel, with a grid-wide barrier between passes. See backend.h.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "src/backend/backend.h"

namespace emberkv::detail {

inline constexpr uint32_t kTeamThreads = 1024;

/// Where a block leaves its part of a result for the others.
struct BlockReport {
  uint64_t total;
  uint32_t bins[kBins];
};

class CudaTeam {
  using BlockScan = cub::BlockScan<uint64_t, kTeamThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Shared {
    BlockScan::TempStorage scan;
    uint64_t before_block;
    uint32_t bins[kBins];
  };

  __device__ CudaTeam(BlockReport* reports, Shared* shared) : reports_(reports), shared_(shared) {}

  template <class Body>
  __device__ void for_each(size_t n, const Body& body) {
    begin_pass();
    const size_t stride = size_t{gridDim.x} * kTeamThreads;
    for (size_t i = size_t{blockIdx.x} * kTeamThreads + threadIdx.x; i < n; i += stride) body(i);
  }

  template <class Value>
  __device__ uint64_t sum(size_t n, const Value& value) {
    uint64_t own = 0;
    for_each(n, [&](size_t i) { own += value(i); });
    return sum_over_grid(own);
  }

  /// Each block takes one stretch of the items: first to total it, then to visit it.
  template <class Value, class Visit>
  __device__ uint64_t scan(size_t n, const Value& value, const Visit& visit) {
    constexpr size_t kThreadItems = 4;
    const size_t stretch = divide_up(n, gridDim.x);
    const size_t begin = blockIdx.x * stretch;
    const size_t end = lesser(n, begin + stretch);

    begin_pass();
    uint64_t own = 0;
#pragma unroll 4
    for (size_t i = begin + threadIdx.x; i < end; i += kTeamThreads) own += value(i);
    const uint64_t total = sum_over_grid(own);
    if (reports_[blockIdx.x].total == 0) return total;

    uint64_t before_tile = shared_->before_block;
    for (size_t tile = begin; tile < end; tile += kTeamThreads * kThreadItems) {
      const size_t first = tile + threadIdx.x * kThreadItems;
      uint64_t values[kThreadItems];
      uint64_t thread_total = 0;
#pragma unroll
      for (size_t k = 0; k < kThreadItems; ++k) {
        values[k] = first + k < end ? value(first + k) : 0;
        thread_total += values[k];
      }
      const BlockSums sums = sum_over_block(thread_total);
      uint64_t before = before_tile + sums.before;
#pragma unroll
      for (size_t k = 0; k < kThreadItems; ++k) {
        if (values[k] != 0) visit(first + k, values[k], before);
        before += values[k];
      }
      before_tile += sums.total;
    }
    return total;
  }

  template <class Bin>
  __device__ const uint32_t* histogram(size_t n, const Bin& bin) {
    uint32_t* bins = shared_->bins;
    __syncthreads();  // Some may still be reading the last histogram.
    if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
    __syncthreads();
    for_each(n, [&](size_t i) {
      const uint32_t b = bin(i);
      if (b != kNoBin) atomicAdd(&bins[b], 1);
    });
    __syncthreads();
    if (threadIdx.x < kBins) reports_[blockIdx.x].bins[threadIdx.x] = bins[threadIdx.x];
    barrier();

    const uint32_t b = threadIdx.x % kBins;
    uint32_t others = 0;
    for (uint32_t block = threadIdx.x / kBins; block < gridDim.x; block += kTeamThreads / kBins) {
      if (block != blockIdx.x) others += reports_[block].bins[b];
    }
    atomicAdd(&bins[b], others);
    __syncthreads();
    return bins;
  }

  template <class Body>
  __device__ void finish(const Body& body) {
    barrier();
    if (blockIdx.x == 0 && threadIdx.x == 0) body();
  }

 private:
  struct BlockSums {
    uint64_t before;
    uint64_t total;
  };

  __device__ static void barrier() { cooperative_groups::this_grid().sync(); }

  __device__ void begin_pass() {
    if (begun_) barrier();
    begun_ = true;
  }

  __device__ BlockSums sum_over_block(uint64_t own) {
    BlockSums sums{};
    BlockScan(shared_->scan).ExclusiveSum(own, sums.before, sums.total);
    __syncthreads();
    return sums;
  }

  /// Also leaves the total of the earlier blocks in `before_block`.
  __device__ uint64_t sum_over_grid(uint64_t own) {
    const uint64_t block_total = sum_over_block(own).total;
    if (threadIdx.x == 0) reports_[blockIdx.x].total = block_total;
    barrier();
    const BlockSums sums =
        sum_over_block(threadIdx.x < gridDim.x ? reports_[threadIdx.x].total : 0);
    if (threadIdx.x == blockIdx.x) shared_->before_block = sums.before;
    __syncthreads();
    return sums.total;
  }

  BlockReport* reports_;
  Shared* shared_;
  bool begun_ = false;
};

template <class Program>
__global__ void __launch_bounds__(kTeamThreads, 1)
    team_kernel(BlockReport* reports, Program program) {
  __shared__ CudaTeam::Shared shared;
  CudaTeam team(reports, &shared);
  program(team);
}

}  // namespace emberkv::detail
