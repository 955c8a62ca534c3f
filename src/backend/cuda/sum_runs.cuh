// The GPU's sum_runs: see backend/sums.h.
//
// The entries are cut into equal *chunks*, whatever their runs, and a crew walks each. A run that
// lies within a chunk goes straight to the sink. One that crosses an edge leaves a *part* in each
// of its chunks, and a second kernel joins those for the chunk in which the run ends.
#pragma once

#include <algorithm>

#include "src/backend/cuda/passes.cuh"
#include "src/backend/sums.h"

namespace emberkv::detail::gpu {

inline constexpr uint32_t kJoinThreads = 512;

struct RunPlan {
  // A chunk's *ending* is the entry at which a run from earlier chunks ends, or one of these.
  static constexpr uint32_t kNoneComes = ~uint32_t{0};
  static constexpr uint32_t kPassesThrough = kNoneComes - 1;

  RunPlan(const RunShape& shape, size_t piece_bytes, Arena& arena)
      : pieces(shape.pieces), crew_bits(crew_bits_for(pieces)) {
    // A block holds at most 512 Terms, and a small batch is spread over more crews.
    constexpr size_t kEnoughThreads = size_t{1} << 17;
    chunk = std::min(4U << crew_bits, 32U);
    while (chunk > 8 && (shape.most_entries << crew_bits) < kEnoughThreads * chunk / 2) chunk /= 2;
    most_chunks = static_cast<uint32_t>(divide_up(shape.most_entries, chunk));
    endings = arena.take<uint32_t>(most_chunks);
    parts = arena.take<std::byte>(size_t{2} * most_chunks * pieces * piece_bytes);
  }

  EMBERKV_SHARED uint32_t block_entries() const { return chunk * (kBlockThreads >> crew_bits); }

  __device__ CudaCrew crew() const { return {threadIdx.x % (1U << crew_bits), 1U << crew_bits}; }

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
  uint32_t chunk = 0;
  uint32_t most_chunks = 0;
  uint32_t* endings = nullptr;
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

/// finish_run() for a crew that has all pieces in hand.
template <class Sink, class Held, class Sums>
__device__ void finish_in_hand(const Sink& sink, const typename Sink::Job& job, uint32_t pieces,
                               const CudaCrew& crew, const Held& held, const Sums& sums) {
  const bool has_piece = crew.rank < pieces;
  const float total = crew.sum(has_piece ? sink.measure(job, crew.rank, held, sums) : 0);
  if (has_piece) sink.store(job, crew.rank, held, sums, total);
}

/// A crew's walk through one chunk.
template <class Terms, class Sink>
struct ChunkWalk {
  using Sums = typename Terms::Sums;
  using Job = typename Sink::Job;

  /// Rows that the crew can hold. It loads several entries, and their sinks, before it adds any.
  __device__ void narrow(bool carried) const {
    constexpr int kInFlight = Sink::kInFlight;
    const bool has_piece = crew.rank < plan.pieces;
    auto sums = filled_with<Sums>(nothing<float>());
    for (uint32_t k = 0; k < plan.chunk; k += kInFlight) {
      typename Terms::Raw raw[kInFlight] = {};
      typename Sink::Held held[kInFlight] = {};
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const Term term = own_terms[k + u];
        if (term.row != nullptr && has_piece) raw[u] = terms.load(term, crew.rank);
        if (jobs[k + u].to != nullptr && has_piece) held[u] = sink.load(jobs[k + u], crew.rank);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const Term term = own_terms[k + u];
        add_to(sums, terms.widen(term, raw[u]), term.factor);
        if (!term.ends_run) continue;
        if (carried) {
          if (has_piece) store_part(plan.head<Sums>(number), crew.rank, sums);
          note_ending(first_entry + k + u);
        } else if (const Job job = jobs[k + u]; job.to != nullptr) {
          finish_in_hand(sink, job, plan.pieces, crew, held[u], sums);
        }
        carried = false;
        sums = filled_with<Sums>(nothing<float>());
      }
    }
    if (carried) note_ending(RunPlan::kPassesThrough);
    if (!own_terms[plan.chunk - 1].ends_run && has_piece) {
      store_part(open_part(carried), crew.rank, sums);
    }
  }

  /// Wider rows are summed twice, the second time from the cache.
  __device__ void wide(bool carried) const {
    for (uint32_t begin = 0, end = 1; begin < plan.chunk; begin = end++, carried = false) {
      while (end < plan.chunk && !own_terms[end - 1].ends_run) ++end;
      const auto sum_of = [&](uint32_t piece) {
        auto sums = filled_with<Sums>(nothing<float>());
#pragma unroll 4
        for (uint32_t k = begin; k < end; ++k) {
          const Term term = own_terms[k];
          if (term.row == nullptr) continue;
          add_to(sums, terms.widen(term, terms.load(term, piece)), term.factor);
        }
        return sums;
      };
      const bool ends = own_terms[end - 1].ends_run;
      if (carried) note_ending(ends ? first_entry + end - 1 : RunPlan::kPassesThrough);
      if (carried || !ends) {
        for (uint32_t piece = crew.rank; piece < plan.pieces; piece += crew.size) {
          store_part(open_part(carried), piece, sum_of(piece));
        }
      } else if (jobs[end - 1].to != nullptr) {
        finish_run(sink, jobs[end - 1], plan.pieces, crew, sum_of);
      }
    }
  }

  __device__ Sums* open_part(bool carried) const {
    return carried ? plan.head<Sums>(number) : plan.tail<Sums>(number);
  }

  __device__ void note_ending(uint32_t ending) const {
    if (crew.rank == 0) plan.endings[number] = ending;
  }

  const RunPlan& plan;
  const Terms& terms;
  const Sink& sink;
  CudaCrew crew;
  uint32_t number;
  uint32_t first_entry;
  const Term* own_terms;
  const Job* jobs;
};

/// Its shared memory has a Term and a Job for each of the block's entries, and one more Term.
template <bool kWide, class Terms, class Sink>
__global__ void __launch_bounds__(kBlockThreads, Sink::kBlocks)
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

  for (uint32_t k = threadIdx.x; k < size; k += kBlockThreads) {
    const bool exists = first + k < all.end;
    const Term term = exists ? terms.term(first + k) : Term{nullptr, 0, 0, 0, true};
    planned[k + 1] = term;
    jobs[k] = exists && term.ends_run ? sink.job(first + k, term) : Job{};
    if (k == 0) planned[0].ends_run = first == all.begin || terms.ends_run(first - 1);
  }
  __syncthreads();

  const uint32_t offset = (threadIdx.x >> plan.crew_bits) * plan.chunk;
  if (first + offset >= all.end) return;
  const ChunkWalk<Terms, Sink> walk{plan,
                                    terms,
                                    sink,
                                    plan.crew(),
                                    (blockIdx.x * size + offset) / plan.chunk,
                                    first + offset,
                                    planned + 1 + offset,
                                    jobs + offset};
  const bool carried = !planned[offset].ends_run;
  if (!carried) walk.note_ending(RunPlan::kNoneComes);
  if constexpr (kWide) {
    walk.wide(carried);
  } else {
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
      if (back > last || plan.endings[last - back] == RunPlan::kPassesThrough) continue;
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

/// A crew for each chunk.
template <class Terms, class Sink>
__global__ void __launch_bounds__(kJoinThreads, 2)
    join_kernel(const __grid_constant__ RunPlan plan, const __grid_constant__ Terms terms,
                const __grid_constant__ Sink sink) {
  using Sums = typename Terms::Sums;
  constexpr uint32_t kFew = Parts<Sums>::kAtOnce;
  __shared__ uint32_t long_runs[kJoinThreads / kFew + 1];
  __shared__ uint32_t long_count;
  if (threadIdx.x == 0) long_count = 0;
  await_earlier_kernel();
  const Run all = terms.entries();
  const CudaCrew crew = plan.crew();
  const uint32_t last =
      blockIdx.x * (kJoinThreads >> plan.crew_bits) + (threadIdx.x >> plan.crew_bits);
  const bool exists = size_t{last} * plan.chunk < all.end - all.begin;
  const uint32_t ending = exists ? plan.endings[last] : RunPlan::kNoneComes;

  typename Sink::Job job{};
  uint32_t before = 0;  // How many earlier chunks have a part, or 0 if they are more than a few.
  if (ending < RunPlan::kPassesThrough) {
#pragma unroll
    for (uint32_t back = kFew; back > 0; --back) {
      if (back <= last && plan.endings[last - back] != RunPlan::kPassesThrough) before = back;
    }
    job = sink.job(ending, terms.term(ending));
  }
  __syncthreads();
  if (job.to != nullptr && before == 0 && crew.rank == 0)
    long_runs[atomicAdd(&long_count, 1)] = last;
  __syncthreads();
  for (uint32_t r = 0; r < long_count; ++r) join_together<Sums>(plan, long_runs[r]);
  if (job.to == nullptr) return;

  const auto sum_of = [&](uint32_t piece) {
    if (before == 0) return load_part(plan.head<Sums>(last), piece);
    return Parts<Sums>{plan, last - before, last}.sum(piece);
  };
  if (plan.pieces > crew.size) return finish_run(sink, job, plan.pieces, crew, sum_of);
  const uint32_t piece = lesser(crew.rank, plan.pieces - 1);
  const auto held = sink.load(job, piece);
  finish_in_hand(sink, job, plan.pieces, crew, held, sum_of(piece));
}

}  // namespace emberkv::detail::gpu
