// The first kernel of sum_runs, which walks the tiles: see run_plan.cuh.
#pragma once

#include "src/backend/cuda/run_chunks.cuh"

namespace emberkv::detail::gpu {

/// A lane's pieces of a row, which it keeps in arrays. Each call is body(index, piece).
template <int kEach>
struct Lane {
  /// The row's last piece stands in for those that it lacks.
  template <class Body>
  __device__ void for_all(const Body& body) const {
#pragma unroll
    for (int p = 0; p < kEach; ++p) body(p, lesser(rank + p * kWarpSize, pieces - 1));
  }

  template <class Body>
  __device__ void for_own(const Body& body) const {
    for_all([&](int p, uint32_t piece) {
      if (rank + p * kWarpSize < pieces) body(p, piece);
    });
  }

  uint32_t rank;
  uint32_t pieces;
};

/// A lane group's walk through the chunks that begin in one tile.
template <class Terms, class Sink>
struct TileWalk {
  using Sums = typename Terms::Sums;
  using Job = typename Sink::Job;
  using Arrival = RunPlan::Arrival;

  /// Rows that the lane group can hold, with kEach pieces for each lane. It loads several entries,
  /// and their sinks, before it adds any. A warp's lane groups keep in step, to share the sink's
  /// instructions.
  template <int kEach>
  __device__ void narrow(bool carried) const {
    constexpr int kInFlight = Sink::kInFlight / kEach;
    // A stretch can use the registers in which a sink holds its rows.
    constexpr bool kHasSpare = Sink::kMoreRegisters > 0 && Terms::kMoreRegisters == 0;
    constexpr uint32_t kStretch = kHasSpare ? 2 * kInFlight : kInFlight;
    const Lane<kEach> lane{lane_group.rank, plan.pieces};
    Sums sums[kEach];
    bool ended = true;
#pragma unroll 1
    for (uint32_t k = 0; __any_sync(kAllLanes, k < count); k += kInFlight) {
      const bool in_one_run = k + kStretch <= count && (ends >> k & ((1U << kStretch) - 1)) == 0;
      if (__all_sync(kAllLanes, in_one_run || k >= count)) {
        if (in_one_run) add_stretch<kStretch>(lane, own_terms + k, ended, sums);
        k += kStretch - kInFlight;
        continue;
      }

      typename Terms::Raw raw[kInFlight][kEach];
      typename Sink::Held held[kInFlight][kEach];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const uint32_t own = lesser(k + u, count - 1);  // A branch would hold the loads apart.
        lane.for_all([&](int p, uint32_t piece) {
          raw[u][p] = terms.load(own_terms[own], piece);
          if (jobs[own].to != nullptr) held[u][p] = sink.load(jobs[own], piece);
        });
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const bool walks = k + u < count;
        const uint32_t own = lesser(k + u, count - 1);
        const Term term = own_terms[own];
        lane.for_all([&](int p, uint32_t /*piece*/) {
          if (ended) sums[p] = filled_with<Sums>(nothing<float>());
          if (walks) add_to(sums[p], terms.widen(term, raw[u][p]), term.factor);
        });
        ended = term.ends_run();
        if (!__any_sync(kAllLanes, walks && ended)) continue;
        const Job job = jobs[own];
        finish(lane, job, walks && job.to != nullptr && !carried, held[u], sums);
        if (ended && carried) {
          leave_part(lane, true, sums);
          note_arrival(Arrival::kEnds, job);
          carried = false;
        }
      }
    }
    if (carried) note_arrival(Arrival::kPassesThrough);
    if (!ended) leave_part(lane, carried, sums);
  }

  /// Most of a skewed batch lies inside long runs, where there is nothing to do but add.
  template <int kCount, int kEach>
  __device__ void add_stretch(const Lane<kEach>& lane, const Term* first, bool& ended,
                              Sums (&sums)[kEach]) const {
    typename Terms::Raw raw[kCount][kEach];
#pragma unroll
    for (int u = 0; u < kCount; ++u) {
      lane.for_all([&](int p, uint32_t piece) { raw[u][p] = terms.load(first[u], piece); });
    }
    lane.for_all([&](int p, uint32_t /*piece*/) {
      if (ended) sums[p] = filled_with<Sums>(nothing<float>());
#pragma unroll
      for (int u = 0; u < kCount; ++u) {
        add_to(sums[p], terms.widen(first[u], raw[u][p]), first[u].factor);
      }
    });
    ended = false;
  }

  /// The whole warp comes here.
  template <int kEach>
  __device__ void finish(const Lane<kEach>& lane, const Job& job, bool has_run,
                         const typename Sink::Held (&held)[kEach],
                         const Sums (&sums)[kEach]) const {
    float total = 0;
    lane.for_own([&](int p, uint32_t piece) {
      if (has_run) total += sink.measure(job, piece, held[p], scaled(sums[p], scale));
    });
#pragma unroll
    for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= lane_group.size) break;
      total += __shfl_xor_sync(kAllLanes, total, static_cast<int>(distance));
    }
    lane.for_own([&](int p, uint32_t piece) {
      if (has_run) sink.store(job, piece, held[p], scaled(sums[p], scale), total);
    });
  }

  template <int kEach>
  __device__ void leave_part(const Lane<kEach>& lane, bool carried,
                             const Sums (&sums)[kEach]) const {
    if (plan.has_parts) return;
    lane.for_own([&](int p, uint32_t piece) { store_part(open_part(carried), piece, sums[p]); });
  }

  /// Points the terms that went into a part at that part, so that walking them reads one row.
  /// Returns whether the warp has any run to end.
  __device__ bool skip_parts(bool carried) const {
    for (uint32_t k = lane_group.rank; k < count; k += lane_group.size) {
      const bool in_head = carried && (ends & ((uint64_t{1} << k) - 1)) == 0;
      if (in_head || ends >> k == 0) {
        own_terms[k].row = reinterpret_cast<const std::byte*>(open_part(in_head));
      }
    }
    __syncwarp();
    return __any_sync(kAllLanes, static_cast<int>(ends != 0)) != 0;
  }

  /// Wider rows are summed twice, the second time from the cache.
  __device__ void wide(bool carried) const {
    for (uint32_t begin = 0, end = 1; begin < count; begin = end++, carried = false) {
      while (end < count && !own_terms[end - 1].ends_run()) ++end;
      const auto sum_of = [&](uint32_t piece) {
        auto sums = filled_with<Sums>(nothing<float>());
#pragma unroll 4
        for (uint32_t k = begin; k < end; ++k) {
          const Term term = own_terms[k];
          add_to(sums, terms.widen(term, terms.load(term, piece)), term.factor);
        }
        return sums;
      };
      const bool is_last = own_terms[end - 1].ends_run();
      if (carried) note_arrival(is_last ? Arrival::kEnds : Arrival::kPassesThrough, jobs[end - 1]);
      if (carried || !is_last) {
        for (uint32_t piece = lane_group.rank; piece < plan.pieces && !plan.has_parts;
             piece += lane_group.size) {
          store_part(open_part(carried), piece, sum_of(piece));
        }
      } else if (jobs[end - 1].to != nullptr) {
        finish_run(sink, jobs[end - 1], plan.pieces, lane_group,
                   [&](uint32_t piece) { return scaled(sum_of(piece), scale); });
      }
    }
  }

  __device__ Sums* open_part(bool carried) const {
    return carried ? plan.head<Sums>(number) : plan.tail<Sums>(number);
  }

  __device__ void note_arrival(Arrival arrival, const Job& job = {}) const {
    if (lane_group.rank != 0) return;
    plan.arrivals[number] = arrival;
    if (arrival == Arrival::kEnds) plan.job<Job>(number) = job;
  }

  const RunPlan& plan;
  const Terms& terms;
  const Sink& sink;
  CudaLaneGroup lane_group;
  uint32_t number;
  Term* own_terms;
  const Job* jobs;
  uint32_t count;  // Of its entries.
  uint64_t ends;   // A bit for each of them that ends a run.
  float scale;
};

/// As many blocks share a multiprocessor as can without spilling, which costs a third of the speed.
template <bool kWide, class Terms, class Sink>
constexpr int walkers_at_once() {
  constexpr int kAllRegisters = 1 << 16;
  const int registers = (kWide ? 64 : 48) + Terms::kMoreRegisters + Sink::kMoreRegisters;
  return kAllRegisters / (kBlockThreads * registers);
}

/// Its shared memory has a Term and a Job for each of the plan's planned_entries().
template <bool kWide, class Terms, class Sink>
__global__ void __launch_bounds__(kBlockThreads, walkers_at_once<kWide, Terms, Sink>())
    walk_kernel(const __grid_constant__ RunPlan plan, const __grid_constant__ Terms terms,
                const __grid_constant__ Sink sink) {
  using Job = typename Sink::Job;
  extern __shared__ Term planned[];
  __shared__ RunEnds ends;
  const uint32_t size = plan.planned_entries();
  Job* jobs = reinterpret_cast<Job*>(planned + size);
  await_earlier_kernel();
  const Range all = terms.entries();
  if (size_t{blockIdx.x} * plan.block_entries() >= all.end - all.begin) return;
  const uint32_t first = all.begin + blockIdx.x * plan.block_entries();

  // The last entry, which ends a run, stands in for those beyond it.
  const auto entry_at = [&](uint32_t k) { return lesser(first + k, all.end - 1); };
  constexpr uint32_t kRounds = kMostEntriesAThread + 1;
  typename Terms::Fetched fetched[kRounds];
#pragma unroll
  for (uint32_t u = 0, k = threadIdx.x; u < kRounds; ++u, k += kBlockThreads) {
    if (k < size) fetched[u] = terms.fetch(entry_at(k), all.end);
  }
  EntryPlanner planner(terms, sink);
  if (threadIdx.x / kWarpSize == kBlockWarps - 1) {  // It has the least to plan.
    planner.seek(first);
    const uint32_t place = place_in_run(planner, first);
    if (threadIdx.x % kWarpSize == 0) ends.place_of_first = place;
  }
  if (threadIdx.x < size) planner.seek(entry_at(threadIdx.x));
#pragma unroll 1
  for (uint32_t k = threadIdx.x; k < size; k += kBlockThreads) {
    planner.plan(entry_at(k), fetched[0], planned[k], jobs[k]);
#pragma unroll
    for (uint32_t u = 1; u < kRounds; ++u) fetched[u - 1] = fetched[u];
    if (first + k >= all.end) jobs[k] = {};
    if constexpr (Sink::kChangesTables) {
      if (sink.fetches_ahead && jobs[k].to != nullptr) sink.fetch_ahead(jobs[k]);
    }
    const uint32_t word = __ballot_sync(kAllLanes, planned[k].ends_run());
    if (k % kWarpSize == 0) ends.words[k / kWarpSize] = word;
  }
  __syncthreads();

  const uint32_t edge = (threadIdx.x >> plan.lane_bits) * plan.tile;
  const uint32_t number = (blockIdx.x * kBlockThreads + threadIdx.x) >> plan.lane_bits;
  const auto [begin, carried] = ends.first_chunk(edge, plan.tile);
  const uint32_t count = ends.first_chunk(edge + plan.tile, plan.tile).entry - begin;
  const TileWalk<Terms, Sink> walk{plan,
                                   terms,
                                   sink,
                                   plan.lane_group(),
                                   number,
                                   planned + begin,
                                   jobs + begin,
                                   count,
                                   ends.among(begin, count),
                                   terms.scale()};
  if (!carried && first + edge < all.end) walk.note_arrival(RunPlan::Arrival::kNone);
  if (kWide && plan.pieces > 2 * kWarpSize) return walk.wide(carried);
  if (!plan.has_parts || walk.skip_parts(carried)) walk.template narrow<kWide ? 2 : 1>(carried);
}

}  // namespace emberkv::detail::gpu
