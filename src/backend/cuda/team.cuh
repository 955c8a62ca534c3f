// The GPU's team: blocks of one cooperative kernel, with a barrier between passes. See backend.h.
#pragma once

#include "src/backend/cuda/block_sums.cuh"
#include "src/backend/cuda/team_sort.cuh"
#include "src/backend/cuda/warp_stretch.cuh"

namespace emberkv::detail {

class CudaTeam {
 public:
  static constexpr uint32_t kRowThreads = 8;

  struct Shared {
    uint64_t before_block;
    uint32_t bins[kBins];
  };

  __device__ CudaTeam(TeamBlocks blocks, Shared* shared) : blocks_(blocks), shared_(shared) {}

  template <class Body>
  __device__ void for_each(size_t n, const Body& body) {
    begin_pass();
    const size_t stride = size_t{blocks_.count} * blockDim.x;
    for (size_t i = size_t{blocks_.own} * blockDim.x + threadIdx.x; i < n; i += stride) body(i);
  }

  template <class Value>
  __device__ uint64_t sum(size_t n, const Value& value) {
    uint64_t own = 0;
    for_each(n, [&](size_t i) { own += value(i); });
    return sum_over_team(own).total;
  }

  /// Each warp takes one stretch of the items: first to total it, then to visit it.
  template <class Value, class Visit>
  __device__ uint64_t scan(size_t n, const Value& value, const Visit& visit) {
    const uint32_t block_warps = blockDim.x / kWarpSize;
    const WarpStretch stretch(static_cast<uint32_t>(n),
                              blocks_.own * block_warps + threadIdx.x / kWarpSize,
                              blocks_.count * block_warps);
    begin_pass();
    const WarpStretch::Survey survey = stretch.survey(value);
    const PrefixSums<uint64_t> sums = sum_over_team(survey.sum);
    stretch.visit(survey, sums.before, value, visit);
    return sums.total;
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
    if (threadIdx.x < kBins) blocks_.reports[blocks_.own].bins[threadIdx.x] = bins[threadIdx.x];
    blocks_.barrier();

    const uint32_t b = threadIdx.x % kBins;
    uint32_t others = 0;
    for (uint32_t block = threadIdx.x / kBins; block < blocks_.count; block += blockDim.x / kBins) {
      if (block != blocks_.own) others += blocks_.reports[block].bins[b];
    }
    atomicAdd(&bins[b], others);
    __syncthreads();
    return bins;
  }

  template <class Value>
  __device__ const uint32_t* table(uint32_t n, const Value& value) {
    __syncthreads();  // As for a histogram.
    if (threadIdx.x < n) shared_->bins[threadIdx.x] = value(threadIdx.x);
    __syncthreads();
    return shared_->bins;
  }

  template <class Meet>
  __device__ void sort(const uint32_t* keys, uint32_t first_position, uint32_t n, int bits,
                       Pairs<uint32_t> to, Pairs<uint32_t> spare, const Meet& meet) {
    const bool odd = sort_rounds(bits) % 2 == 1;
    sort_through(keys, nullptr, first_position, n, bits, odd ? to : spare, odd ? spare : to, meet);
  }

  __device__ Pairs<uint32_t> sort_pairs(Pairs<uint32_t> pairs, Pairs<uint32_t> spare, uint32_t n,
                                        int bits) {
    sort_through(pairs.keys, pairs.positions, 0, n, bits, spare, pairs, MeetNothing{});
    return sort_rounds(bits) % 2 == 1 ? spare : pairs;
  }

  template <class Body>
  __device__ void finish(const Body& body) {
    begin_pass();
    if (blocks_.own == 0 && threadIdx.x == 0) body();
  }

 private:
  __device__ void begin_pass() {
    if (begun_) blocks_.barrier();
    begun_ = true;
  }

  __device__ static uint32_t sort_rounds(int bits) {
    return bits > 0 ? (bits + kDigitBits - 1) / kDigitBits : 1;
  }

  /// The rounds write to `first` and `second` in turn.
  template <class Meet>
  __device__ void sort_through(const uint32_t* keys, const uint32_t* positions,
                               uint32_t first_position, uint32_t n, int bits, Pairs<uint32_t> first,
                               Pairs<uint32_t> second, const Meet& meet) {
    const uint32_t rounds = sort_rounds(bits);
    const uint32_t round_bits = (bits + rounds - 1) / rounds;
#pragma unroll 1
    for (uint32_t round = 0; round < rounds; ++round) {
      const Pairs<uint32_t> target = round % 2 == 0 ? first : second;
      const SortTask task{blocks_,
                          keys,
                          positions,
                          first_position,
                          target,
                          round * round_bits,
                          (1U << round_bits) - 1,
                          round + 1 == rounds};
      begin_pass();
      SortRound<Meet>::run(task, n, meet);
      keys = target.keys;
      positions = target.positions;
    }
  }

  __device__ PrefixSums<uint64_t> sum_over_team(uint64_t own) {
    const auto in_block = sum_over_block(own);
    if (threadIdx.x == 0) blocks_.reports[blocks_.own].total = in_block.total;
    blocks_.barrier();
    const auto of_blocks = sum_over_block<uint64_t>(
        threadIdx.x < blocks_.count ? blocks_.reports[threadIdx.x].total : 0);
    if (threadIdx.x == blocks_.own) shared_->before_block = of_blocks.before;
    __syncthreads();
    return {shared_->before_block + in_block.before, of_blocks.total};
  }

  TeamBlocks blocks_;
  Shared* shared_;
  bool begun_ = false;
};

/// The jobs are laid along the blocks by their work. One that reaches no further than its first
/// block runs there alone, so each block joins at most one team of several, as its last job.
template <class Program>
__global__ void __launch_bounds__(kTeamThreads, 1)
    team_kernel(uint32_t jobs, BlockReport* reports, const __grid_constant__ Program program) {
  __shared__ CudaTeam::Shared shared;
  const auto blocks_of = [&](uint32_t job) {
    if (jobs == 1) return Range{0, gridDim.x};
    const uint64_t all = program.work_before(jobs);
    const auto begin = static_cast<uint32_t>(program.work_before(job) * gridDim.x / all);
    const auto end = static_cast<uint32_t>(program.work_before(job + 1) * gridDim.x / all);
    return Range{begin, end > begin ? end : begin + 1};
  };

  Range own_jobs{0, jobs == 1 ? 1U : 0U};
  for (uint32_t first = 0; jobs > 1 && first < jobs; first += blockDim.x) {
    const bool exists = first + threadIdx.x < jobs;
    const Range blocks = exists ? blocks_of(first + threadIdx.x) : Range{};
    own_jobs.begin += __syncthreads_count(exists && blocks.end <= blockIdx.x);
    own_jobs.end += __syncthreads_count(exists && blocks.begin <= blockIdx.x);
  }
  for (uint32_t job = own_jobs.begin; job < own_jobs.end; ++job) {
    const auto [begin, end] = blocks_of(job);
    CudaTeam team({end - begin, blockIdx.x - begin, reports + begin}, &shared);
    program(team, job);
    __syncthreads();
  }
}

}  // namespace emberkv::detail
