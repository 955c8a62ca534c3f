// The GPU's team: blocks of one cooperative kernel, with a barrier between passes. See backend.h.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cuda/atomic>

#include "src/backend/backend.h"

namespace emberkv::detail {

inline constexpr uint32_t kTeamThreads = 1024;

/// Where a block leaves its part of a result for the others.
struct BlockReport {
  uint64_t total;
  uint32_t bins[kBins];
  uint32_t arrivals;  // A team's first block holds its barrier. It starts at zero.
};

class CudaTeam {
  using BlockScan = cub::BlockScan<uint64_t, kTeamThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Shared {
    BlockScan::TempStorage scan;
    uint64_t before_block;
    uint32_t bins[kBins];
  };

  /// The grid is cut into teams of this many blocks.
  __device__ CudaTeam(uint32_t blocks, BlockReport* reports, Shared* shared)
      : blocks_(blocks),
        block_(blockIdx.x % blocks),
        reports_(reports + (blockIdx.x - block_)),
        shared_(shared) {}

  template <class Body>
  __device__ void for_each(size_t n, const Body& body) {
    begin_pass();
    const size_t stride = size_t{blocks_} * kTeamThreads;
    for (size_t i = size_t{block_} * kTeamThreads + threadIdx.x; i < n; i += stride) body(i);
  }

  template <class Value>
  __device__ uint64_t sum(size_t n, const Value& value) {
    uint64_t own = 0;
    for_each(n, [&](size_t i) { own += value(i); });
    return sum_over_team(own);
  }

  /// Each block takes one stretch of the items: first to total it, then to visit it.
  template <class Value, class Visit>
  __device__ uint64_t scan(size_t n, const Value& value, const Visit& visit) {
    constexpr size_t kThreadItems = 4;
    const size_t stretch = divide_up(n, blocks_);
    const size_t begin = size_t{block_} * stretch;
    const size_t end = lesser(n, begin + stretch);

    begin_pass();
    uint64_t own = 0;
#pragma unroll 4
    for (size_t i = begin + threadIdx.x; i < end; i += kTeamThreads) own += value(i);
    const uint64_t total = sum_over_team(own);
    if (reports_[block_].total == 0) return total;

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
    if (threadIdx.x < kBins) reports_[block_].bins[threadIdx.x] = bins[threadIdx.x];
    barrier();

    const uint32_t b = threadIdx.x % kBins;
    uint32_t others = 0;
    for (uint32_t block = threadIdx.x / kBins; block < blocks_; block += kTeamThreads / kBins) {
      if (block != block_) others += reports_[block].bins[b];
    }
    atomicAdd(&bins[b], others);
    __syncthreads();
    return bins;
  }

  template <class Body>
  __device__ void finish(const Body& body) {
    begin_pass();
    if (block_ == 0 && threadIdx.x == 0) body();
  }

 private:
  struct BlockSums {
    uint64_t before;
    uint64_t total;
  };

  /// CUDA's own barrier spans the whole grid. Here the blocks' shares add up to 2^31, so the last
  /// to arrive flips the word's top bit and leaves the rest zero for the next time.
  __device__ void barrier() const {
    __syncthreads();
    if (threadIdx.x == 0 && blocks_ > 1) {
      constexpr uint32_t kTopBit = 1U << 31;
      const cuda::atomic_ref<uint32_t, cuda::thread_scope_device> arrivals(reports_[0].arrivals);
      const uint32_t share = block_ == 0 ? kTopBit - (blocks_ - 1) : 1;
      const uint32_t round = arrivals.fetch_add(share, cuda::memory_order_release) & kTopBit;
      while ((arrivals.load(cuda::memory_order_acquire) & kTopBit) == round) {
      }
    }
    __syncthreads();
  }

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
  __device__ uint64_t sum_over_team(uint64_t own) {
    const uint64_t block_total = sum_over_block(own).total;
    if (threadIdx.x == 0) reports_[block_].total = block_total;
    barrier();
    const BlockSums sums = sum_over_block(threadIdx.x < blocks_ ? reports_[threadIdx.x].total : 0);
    if (threadIdx.x == block_) shared_->before_block = sums.before;
    __syncthreads();
    return sums.total;
  }

  uint32_t blocks_;
  uint32_t block_;
  BlockReport* reports_;
  Shared* shared_;
  bool begun_ = false;
};

template <class Program>
__global__ void __launch_bounds__(kTeamThreads, 1)
    team_kernel(uint32_t jobs, uint32_t team_blocks, BlockReport* reports, Program program) {
  __shared__ CudaTeam::Shared shared;
  CudaTeam team(team_blocks, reports, &shared);
  for (uint32_t job = blockIdx.x / team_blocks; job < jobs; job += gridDim.x / team_blocks) {
    program(team, job);
  }
}

}  // namespace emberkv::detail
