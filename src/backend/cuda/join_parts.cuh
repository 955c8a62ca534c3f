// The second kernel of sum_runs, which finishes the runs that left parts: see run_plan.cuh.
#pragma once

#include "src/backend/cuda/run_plan.cuh"

namespace emberkv::detail::gpu {

/// The parts of one run: the tail of tile `first`, and the heads of those up to `last`.
template <class Sums>
struct Parts {
  static constexpr uint32_t kAtOnce = 8;

  /// Adds every `stride`-th of them, from the `skipped`-th.
  __device__ Sums sum(uint32_t piece, uint32_t skipped = 0, uint32_t stride = 1) const {
    auto sums = filled_with<Sums>(nothing<float>());
    for (uint32_t from = first + skipped; from <= last; from += kAtOnce * stride) {
      Sums held[kAtOnce];
#pragma unroll
      for (uint32_t u = 0; u < kAtOnce; ++u) {
        const uint32_t c = from + u * stride;
        held[u] = c > last ? filled_with<Sums>(nothing<float>())
                           : load_part(c == first ? plan.tail<Sums>(c) : plan.head<Sums>(c), piece);
      }
#pragma unroll
      for (const Sums& part : held) add_to(sums, part);
    }
    return sums;
  }

  const RunPlan& plan;
  uint32_t first;
  uint32_t last;
};

/// The whole block sums the parts of a long run that ends in tile `last`, into that tile's head.
/// The last two arguments are scratch in shared memory.
template <class Sums>
__device__ void join_together(const RunPlan& plan, uint32_t last, uint32_t& first,
                              Sums (&of_thread)[kMostJoinThreads]) {
  if (threadIdx.x == 0) first = 0;
  __syncthreads();
  bool begins = false;
  for (uint32_t back = 1 + threadIdx.x; __syncthreads_or(begins) == 0;) {
#pragma unroll
    for (int u = 0; u < 8; ++u, back += blockDim.x) {
      if (back > last || plan.arrivals[last - back] == RunPlan::Arrival::kPassesThrough) continue;
      if (!begins) atomicMax(&first, last - back);
      begins = true;
    }
  }

  const Parts<Sums> parts{plan, first, last};
  const CudaLaneGroup lane_group = plan.lane_group();
  for (uint32_t piece = lane_group.rank; piece - lane_group.rank < plan.pieces;
       piece += lane_group.size) {
    if (piece < plan.pieces) {
      of_thread[threadIdx.x] =
          parts.sum(piece, threadIdx.x >> plan.lane_bits, blockDim.x >> plan.lane_bits);
    }
    for (uint32_t half = blockDim.x / 2; half >= lane_group.size; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half && piece < plan.pieces) {
        add_to(of_thread[threadIdx.x], of_thread[threadIdx.x + half]);
      }
    }
    if (threadIdx.x < lane_group.size && piece < plan.pieces) {
      store_part(plan.head<Sums>(last), piece, of_thread[threadIdx.x]);
    }
    __syncthreads();
  }
}

/// A block looks at `tiles` tiles, one for each of its first threads, and shares out the runs
/// that end in them. It takes those with up to 32 parts a lane group each, and longer ones all
/// together.
template <class Terms, class Sink>
__global__ void __launch_bounds__(kMostJoinThreads, 2)
    join_kernel(uint32_t tiles, const __grid_constant__ RunPlan plan,
                const __grid_constant__ Terms terms, const __grid_constant__ Sink sink) {
  using Sums = typename Terms::Sums;
  using Arrival = RunPlan::Arrival;
  using Job = typename Sink::Job;
  __shared__ Range runs[kMostJoinThreads];  // Their first and last tile. A long one's are the same.
  __shared__ Job jobs[kMostJoinThreads];
  __shared__ uint32_t count;
  // Were these in join_together, an unoptimized build would charge this kernel for the largest
  // shared variable of any function that several kernels call, and exceed the limit.
  __shared__ uint32_t first;
  __shared__ Sums of_thread[kMostJoinThreads];
  if (threadIdx.x == 0) count = 0;
  await_earlier_kernel();
  const Range all = terms.entries();
  const float scale = terms.scale();
  const uint32_t own = blockIdx.x * tiles + threadIdx.x;
  const auto arrival_in = [&](uint32_t c) {
    const bool exists = threadIdx.x < tiles && size_t{c} * plan.tile < all.end - all.begin;
    return exists ? plan.arrivals[c] : Arrival::kNone;
  };
  const Arrival arrival = arrival_in(own);
  const Arrival earlier = arrival_in(own - kWarpSize);
  const uint32_t passed =  // The top bit is for the tile before this thread's.
      __funnelshift_r(__ballot_sync(kAllLanes, earlier == Arrival::kPassesThrough),
                      __ballot_sync(kAllLanes, arrival == Arrival::kPassesThrough),
                      threadIdx.x % kWarpSize);
  const bool is_long = arrival == Arrival::kEnds && passed == kAllLanes;
  __syncthreads();
  if (arrival == Arrival::kEnds) {
    const uint32_t r = atomicAdd(&count, 1);
    runs[r] = {is_long ? own : own - 1 - __clz(~passed), own};
    jobs[r] = plan.job<Job>(own);
  }
  if (__syncthreads_or(is_long && !plan.has_parts)) {
    for (uint32_t r = 0; r < count; ++r) {
      if (runs[r].begin == runs[r].end) join_together<Sums>(plan, runs[r].end, first, of_thread);
    }
  }

  const CudaLaneGroup lane_group = plan.lane_group();
  for (uint32_t r = threadIdx.x >> plan.lane_bits; r < count; r += blockDim.x >> plan.lane_bits) {
    const Range run = runs[r];
    const auto sum_of = [&](uint32_t piece) {
      return scaled(run.begin == run.end ? load_part(plan.head<Sums>(run.end), piece)
                                         : Parts<Sums>{plan, run.begin, run.end}.sum(piece),
                    scale);
    };
    const auto job = jobs[r];
    if (plan.pieces > lane_group.size) {
      if (job.to != nullptr) finish_run(sink, job, plan.pieces, lane_group, sum_of);
      continue;
    }
    const bool has_piece = lane_group.rank < plan.pieces;
    const uint32_t piece = lesser(lane_group.rank, plan.pieces - 1);
    if (job.to == nullptr) continue;
    const auto held = sink.load(job, piece);
    const Sums sums = sum_of(piece);
    const float total = lane_group.sum(has_piece ? sink.measure(job, piece, held, sums) : 0);
    if (has_piece) sink.store(job, piece, held, sums, total);
  }
}

}  // namespace emberkv::detail::gpu
