// The GPU's sum_runs: see backend/sums.h.
//
// The entries are cut into equal *chunks*, whatever their runs, and a crew walks each. A run that
// lies within a chunk goes straight to the sink. One that crosses an edge leaves a *part* in each
// of its chunks, and a second kernel joins those for the chunk in which the run ends. The parts
// hold most entries of a skewed batch, and a second sum of the same terms does not read those
// again.
#pragma once

#include <algorithm>

#include "src/backend/cuda/passes.cuh"
#include "src/backend/sums.h"

namespace emberkv::detail::gpu {

inline constexpr uint32_t kJoinThreads = 512;
inline constexpr uint32_t kMostEntriesAThread = 4;

struct RunPlan {
  /// What becomes, in a chunk, of a run from earlier ones.
  enum class Arrival : uint32_t { kNone, kEnds, kPassesThrough };

  struct alignas(16) Bytes16 {
    std::byte bytes[16];
  };

  RunPlan(const RunShape& shape, size_t piece_bytes, Arena& arena)
      : pieces(shape.pieces), crew_bits(crew_bits_for(pieces)), has_parts(shape.summed_before) {
    // A small batch is spread over more crews.
    constexpr size_t kEnoughThreads = size_t{1} << 17;
    chunk = std::min(kMostEntriesAThread << crew_bits, 32U);
    while (chunk > 8 && (shape.most_entries << crew_bits) < kEnoughThreads * chunk / 2) chunk /= 2;
    most_chunks = static_cast<uint32_t>(divide_up(shape.most_entries, chunk));
    arrivals = arena.take<Arrival>(most_chunks);
    jobs = arena.take<Bytes16>(most_chunks);
    parts = arena.take<std::byte>(size_t{2} * most_chunks * pieces * piece_bytes);
  }

  EMBERKV_SHARED uint32_t block_entries() const { return chunk * (kBlockThreads >> crew_bits); }

  /// For each block of the second kernel: whole warps of them, and about a wave of blocks.
  uint32_t join_chunks() const {
    const size_t warps = divide_up(most_chunks, 256 * kWarpSize);
    return static_cast<uint32_t>(std::clamp<size_t>(warps * kWarpSize, kWarpSize, kJoinThreads));
  }

  __device__ CudaCrew crew() const {
    return {threadIdx.x & ((1U << crew_bits) - 1), 1U << crew_bits};
  }

  /// That of the run from earlier chunks that ends in this one.
  template <class Job>
  __device__ Job& job(uint32_t c) const {
    static_assert(sizeof(Job) <= sizeof(Bytes16));
    return *reinterpret_cast<Job*>(&jobs[c]);
  }

  /// A chunk's head is its part of a run from earlier chunks. Its tail is that of one it begins.
  template <class Sums>
  __device__ Sums* head(uint32_t c) const {
    return reinterpret_cast<Sums*>(parts) + size_t{2} * c * pieces;
  }
  template <class Sums>
  __device__ Sums* tail(uint32_t c) const {
    return head<Sums>(c) + pieces;
  }

  uint32_t pieces;
  uint32_t crew_bits;
  bool has_parts;
  uint32_t chunk = 0;
  uint32_t most_chunks = 0;
  Arrival* arrivals = nullptr;
  Bytes16* jobs = nullptr;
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

/// A crew's walk through one chunk.
template <class Terms, class Sink>
struct ChunkWalk {
  using Sums = typename Terms::Sums;
  using Job = typename Sink::Job;
  using Arrival = RunPlan::Arrival;

  /// Rows that the crew can hold. It loads several entries, and their sinks, before it adds any.
  /// The warp's crews keep in step, so that they share each instruction of the sink's.
  __device__ void narrow(bool carried) const {
    constexpr int kInFlight = Sink::kInFlight;
    const bool has_piece = crew.rank < plan.pieces;
    const uint32_t piece = lesser(crew.rank, plan.pieces - 1);
    auto sums = filled_with<Sums>(nothing<float>());
    bool ended = false;
#pragma unroll 1
    for (uint32_t k = 0; k < plan.chunk; k += kInFlight) {
      typename Terms::Raw raw[kInFlight];
      typename Sink::Held held[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        raw[u] = terms.load(own_terms[k + u], piece);
        if (jobs[k + u].to != nullptr) held[u] = sink.load(jobs[k + u], piece);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const Term term = own_terms[k + u];
        if (ended) sums = filled_with<Sums>(nothing<float>());
        add_to(sums, terms.widen(term, raw[u]), term.factor);
        ended = term.ends_run();
        if (!__any_sync(kAllLanes, ended)) continue;
        const Job job = jobs[k + u];
        const bool finishes = job.to != nullptr && has_piece && !carried;
        const Sums whole = scaled(sums, scale);
        const float total = sum_in_step(finishes ? sink.measure(job, piece, held[u], whole) : 0);
        if (finishes) sink.store(job, piece, held[u], whole, total);
        if (ended && carried) {
          if (has_piece && !plan.has_parts) store_part(plan.head<Sums>(number), piece, sums);
          note_arrival(Arrival::kEnds, job);
          carried = false;
        }
      }
    }
    if (carried) note_arrival(Arrival::kPassesThrough);
    if (!ended && has_piece && !plan.has_parts) {
      store_part(open_part(carried), piece, sums);
    }
  }

  /// Points the terms that went into a part at that part, so that walking them reads one row.
  /// Returns whether the warp has any run to end.
  __device__ bool skip_parts(bool carried) const {
    uint32_t ends = 0;
    for (uint32_t k = 0; k < plan.chunk; ++k) ends |= own_terms[k].ends_run() ? 1U << k : 0;
    for (uint32_t k = crew.rank; k < plan.chunk; k += crew.size) {
      const bool in_head = carried && (ends & ((1U << k) - 1)) == 0;
      if (in_head || ends >> k == 0) {
        own_terms[k].row = reinterpret_cast<const std::byte*>(open_part(in_head));
      }
    }
    __syncwarp();
    return __any_sync(kAllLanes, ends != 0);
  }

  __device__ float sum_in_step(float x) const {
#pragma unroll
    for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= crew.size) break;
      x += __shfl_xor_sync(kAllLanes, x, static_cast<int>(distance));
    }
    return x;
  }

  /// Wider rows are summed twice, the second time from the cache.
  __device__ void wide(bool carried) const {
    for (uint32_t begin = 0, end = 1; begin < plan.chunk; begin = end++, carried = false) {
      while (end < plan.chunk && !own_terms[end - 1].ends_run()) ++end;
      const auto sum_of = [&](uint32_t piece) {
        auto sums = filled_with<Sums>(nothing<float>());
#pragma unroll 4
        for (uint32_t k = begin; k < end; ++k) {
          const Term term = own_terms[k];
          add_to(sums, terms.widen(term, terms.load(term, piece)), term.factor);
        }
        return sums;
      };
      const bool ends = own_terms[end - 1].ends_run();
      if (carried) note_arrival(ends ? Arrival::kEnds : Arrival::kPassesThrough, jobs[end - 1]);
      if (carried || !ends) {
        for (uint32_t piece = crew.rank; piece < plan.pieces && !plan.has_parts;
             piece += crew.size) {
          store_part(open_part(carried), piece, sum_of(piece));
        }
      } else if (jobs[end - 1].to != nullptr) {
        finish_run(sink, jobs[end - 1], plan.pieces, crew,
                   [&](uint32_t piece) { return scaled(sum_of(piece), scale); });
      }
    }
  }

  __device__ Sums* open_part(bool carried) const {
    return carried ? plan.head<Sums>(number) : plan.tail<Sums>(number);
  }

  __device__ void note_arrival(Arrival arrival, const Job& job = {}) const {
    if (crew.rank != 0) return;
    plan.arrivals[number] = arrival;
    if (arrival == Arrival::kEnds) plan.job<Job>(number) = job;
  }

  const RunPlan& plan;
  const Terms& terms;
  const Sink& sink;
  CudaCrew crew;
  uint32_t number;
  Term* own_terms;
  const Job* jobs;
  float scale;
};

/// Its shared memory has a Term and a Job for each of the block's entries, and one more Term.
/// The bounds leave it just the registers that it needs: a few spills cost half its speed.
template <bool kWide, class Terms, class Sink>
__global__ void __launch_bounds__(kBlockThreads, sizeof(typename Sink::Held) > 32 ? 7 : 10)
    walk_kernel(const __grid_constant__ RunPlan plan, const __grid_constant__ Terms terms,
                const __grid_constant__ Sink sink) {
  using Job = typename Sink::Job;
  extern __shared__ Term planned[];
  const uint32_t size = plan.block_entries();
  Job* jobs = reinterpret_cast<Job*>(planned + size + 1);
  await_earlier_kernel();
  const Run all = terms.entries();
  if (size_t{blockIdx.x} * size >= all.end - all.begin) return;
  const uint32_t first = all.begin + blockIdx.x * size;

  // The last entry, which ends a run, stands in for those beyond it.
  const auto entry_at = [&](uint32_t k) { return lesser(first + k, all.end - 1); };
  typename Terms::Fetched fetched[kMostEntriesAThread];
#pragma unroll
  for (uint32_t u = 0, k = threadIdx.x; u < kMostEntriesAThread; ++u, k += kBlockThreads) {
    if (k < size) fetched[u] = terms.fetch(entry_at(k), all.end);
  }
  EntryPlanner planner(terms, sink);
  if (threadIdx.x < size) planner.seek(entry_at(threadIdx.x));
#pragma unroll 1
  for (uint32_t k = threadIdx.x; k < size; k += kBlockThreads) {
    planner.plan(entry_at(k), fetched[0], planned[k + 1], jobs[k]);
#pragma unroll
    for (uint32_t u = 1; u < kMostEntriesAThread; ++u) fetched[u - 1] = fetched[u];
    if (first + k >= all.end) jobs[k] = {};
    if (k == 0) planned[0].tag = planner.begins_run(first) ? Term::kEndsRun : 0;
  }
  __syncthreads();

  const uint32_t offset = (threadIdx.x >> plan.crew_bits) * plan.chunk;
  const uint32_t number = (blockIdx.x * kBlockThreads + threadIdx.x) >> plan.crew_bits;
  const ChunkWalk<Terms, Sink> walk{
      plan, terms, sink, plan.crew(), number, planned + 1 + offset, jobs + offset, terms.scale()};
  const bool carried = !planned[offset].ends_run();
  if (!carried && first + offset < all.end) walk.note_arrival(RunPlan::Arrival::kNone);
  if constexpr (kWide) {
    walk.wide(carried);
  } else if (!plan.has_parts || walk.skip_parts(carried)) {
    walk.narrow(carried);
  }
}

/// The parts of one run: the tail of chunk `first`, and the heads of those up to `last`.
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

/// The whole block sums the parts of a long run that ends in chunk `last`, into that chunk's head.
template <class Sums>
__device__ void join_together(const RunPlan& plan, uint32_t last) {
  __shared__ uint32_t first;
  __shared__ Sums of_thread[kJoinThreads];
  if (threadIdx.x == 0) first = 0;
  __syncthreads();
  bool begins = false;
  for (uint32_t back = 1 + threadIdx.x; __syncthreads_or(begins) == 0;) {
#pragma unroll
    for (int u = 0; u < 8; ++u, back += kJoinThreads) {
      if (back > last || plan.arrivals[last - back] == RunPlan::Arrival::kPassesThrough) continue;
      if (!begins) atomicMax(&first, last - back);
      begins = true;
    }
  }

  const Parts<Sums> parts{plan, first, last};
  const CudaCrew crew = plan.crew();
  for (uint32_t piece = crew.rank; piece - crew.rank < plan.pieces; piece += crew.size) {
    if (piece < plan.pieces) {
      of_thread[threadIdx.x] =
          parts.sum(piece, threadIdx.x >> plan.crew_bits, kJoinThreads >> plan.crew_bits);
    }
    for (uint32_t half = kJoinThreads / 2; half >= crew.size; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half && piece < plan.pieces) {
        add_to(of_thread[threadIdx.x], of_thread[threadIdx.x + half]);
      }
    }
    if (threadIdx.x < crew.size && piece < plan.pieces) {
      store_part(plan.head<Sums>(last), piece, of_thread[threadIdx.x]);
    }
    __syncthreads();
  }
}

/// A block looks at `chunks` chunks, one for each of its first threads, and shares out the runs
/// that end in them. It takes those with up to 32 parts a crew each, and longer ones all together.
template <class Terms, class Sink>
__global__ void __launch_bounds__(kJoinThreads, 2)
    join_kernel(uint32_t chunks, const __grid_constant__ RunPlan plan,
                const __grid_constant__ Terms terms, const __grid_constant__ Sink sink) {
  using Sums = typename Terms::Sums;
  using Arrival = RunPlan::Arrival;
  __shared__ Run runs[kJoinThreads];  // Their first and last chunk. A long one's are the same.
  __shared__ uint32_t count;
  if (threadIdx.x == 0) count = 0;
  await_earlier_kernel();
  const Run all = terms.entries();
  const float scale = terms.scale();
  const uint32_t own = blockIdx.x * chunks + threadIdx.x;
  const auto arrival_in = [&](uint32_t c) {
    const bool exists = threadIdx.x < chunks && size_t{c} * plan.chunk < all.end - all.begin;
    return exists ? plan.arrivals[c] : Arrival::kNone;
  };
  const Arrival arrival = arrival_in(own);
  const Arrival earlier = arrival_in(own - kWarpSize);
  const uint32_t passed =  // The top bit is for the chunk before this thread's.
      __funnelshift_r(__ballot_sync(kAllLanes, earlier == Arrival::kPassesThrough),
                      __ballot_sync(kAllLanes, arrival == Arrival::kPassesThrough),
                      threadIdx.x % kWarpSize);
  const bool is_long = arrival == Arrival::kEnds && passed == kAllLanes;
  __syncthreads();
  if (arrival == Arrival::kEnds)
    runs[atomicAdd(&count, 1)] = {is_long ? own : own - 1 - __clz(~passed), own};
  if (__syncthreads_or(is_long && !plan.has_parts)) {
    for (uint32_t r = 0; r < count; ++r) {
      if (runs[r].begin == runs[r].end) join_together<Sums>(plan, runs[r].end);
    }
  }

  const CudaCrew crew = plan.crew();
  for (uint32_t r = threadIdx.x >> plan.crew_bits; r < count; r += kJoinThreads >> plan.crew_bits) {
    const Run run = runs[r];
    const auto sum_of = [&](uint32_t piece) {
      return scaled(run.begin == run.end ? load_part(plan.head<Sums>(run.end), piece)
                                         : Parts<Sums>{plan, run.begin, run.end}.sum(piece),
                    scale);
    };
    const auto job = plan.job<typename Sink::Job>(run.end);
    if (plan.pieces > crew.size) {
      if (job.to != nullptr) finish_run(sink, job, plan.pieces, crew, sum_of);
      continue;
    }
    const bool has_piece = crew.rank < plan.pieces;
    const uint32_t piece = lesser(crew.rank, plan.pieces - 1);
    const Sums sums = sum_of(piece);
    if (job.to == nullptr) continue;
    const auto held = sink.load(job, piece);
    const float total = crew.sum(has_piece ? sink.measure(job, piece, held, sums) : 0);
    if (has_piece) sink.store(job, piece, held, sums, total);
  }
}

}  // namespace emberkv::detail::gpu
