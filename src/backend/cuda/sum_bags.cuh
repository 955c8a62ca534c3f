// The GPU's sum_bags: see backend/sums.h.
//
// A block works on one list, and each of its crews on a few bags. A crew's lanes find one item
// each, so that as many probes as lanes are in flight. They then read those items' rows together,
// and pay no heed to where one bag ends and the next begins.
#pragma once

#include <algorithm>

#include "src/backend/cuda/passes.cuh"
#include "src/backend/sums.h"

namespace emberkv::detail::gpu {

inline constexpr int kRowsInFlight = 4;

/// How a launch spreads its bags.
struct BagPlan {
  explicit BagPlan(const BagShape& shape)
      : pieces(shape.pieces),
        crew_bits(pieces == 0 ? 5 : crew_bits_for(std::max<uint32_t>(pieces, kRowsInFlight))) {
    // A crew takes fewer items if the GPU would otherwise have too few threads.
    constexpr size_t kEnoughThreads = size_t{1} << 17;
    const size_t crew_items =
        std::clamp<size_t>((shape.items << crew_bits) / kEnoughThreads, 4, 32);
    const size_t bag_items = std::max<size_t>(shape.items / std::max<size_t>(shape.bags, 1), 1);
    crew_bags = static_cast<uint32_t>(std::clamp<size_t>(crew_items / bag_items, 1, crew_size()));
    list_blocks = static_cast<uint32_t>(
        std::max<size_t>(divide_up(divide_up(shape.bags, shape.lists), block_bags()), 1));
  }

  EMBERKV_SHARED uint32_t crew_size() const { return 1U << crew_bits; }
  EMBERKV_SHARED uint32_t block_bags() const { return crew_bags * (kBlockThreads >> crew_bits); }

  uint32_t pieces;
  uint32_t crew_bits;
  uint32_t crew_bags = 1;
  uint32_t list_blocks = 1;
};

struct alignas(16) FoundItem {
  static constexpr uint32_t kGoesOn = ~uint32_t{0};

  const std::byte* row;
  float factor;
  uint32_t ends;  // The number of the bag that it is the last of, or kGoesOn.
};

/// A crew at work. The whole warp goes through each loop together.
template <class Pooler>
struct BagCrew {
  using Sums = typename Pooler::Sums;

  __device__ void sum(uint32_t first_bag, BagCounts& counts) const {
    const uint32_t count =
        first_bag < list.bags ? lesser(plan.crew_bags, list.bags - first_bag) : 0;
    const Bag own = rank < count ? pooler.bag(list, first_bag + rank) : Bag{};
    bags[rank] = own;
    const bool broken = __any_sync(kAllLanes, own.broken());
    const uint32_t hollow =
        __ballot_sync(kAllLanes, rank < count && (broken || own.begin == own.end));
    __syncwarp();
    fill(first_bag, hollow, filled_with<Sums>(broken ? NAN : 0));

    const Run items = count > 0 && !broken ? Run{bags[0].begin, bags[count - 1].end} : Run{};
    uint32_t first_piece = 0;
    do {
      auto sums = filled_with<Sums>(nothing<float>());
      for (uint32_t at = items.begin; __any_sync(kAllLanes, at < items.end);
           at += plan.crew_size()) {
        BagCounts seen{};
        found[rank] = at + rank < items.end ? find(first_bag, count, at + rank, seen) : FoundItem{};
        for (int c = 0; c < 3; ++c) counts.lanes[c] += first_piece == 0 ? seen.lanes[c] : 0;
        __syncwarp();
        if (first_piece + rank < plan.pieces && at < items.end) {
          add(at, lesser(plan.crew_size(), items.end - at), first_piece + rank, sums);
        }
        __syncwarp();
      }
      first_piece += plan.crew_size();
    } while (first_piece < plan.pieces);
    __syncwarp();
  }

  /// `lanes` has a bit for each lane of the warp whose bag is to be filled.
  __device__ void fill(uint32_t first_bag, uint32_t lanes, const Sums& value) const {
    lanes = (lanes >> (threadIdx.x % kWarpSize - rank)) & (kAllLanes >> (32 - plan.crew_size()));
    for (; lanes != 0; lanes &= lanes - 1) {
      for (uint32_t piece = rank; piece < plan.pieces; piece += plan.crew_size()) {
        pooler.store(list, first_bag + lowest_bit(lanes), piece, value);
      }
    }
  }

  __device__ FoundItem find(uint32_t first_bag, uint32_t count, uint32_t i, BagCounts& seen) const {
    const uint32_t b = last_not_above(count, i, [&](uint32_t each) { return bags[each].begin; });
    const Addend addend = pooler.find(list, first_bag + b, i, bags[b].factor, seen);
    return {addend.row, addend.factor, i + 1 == bags[b].end ? first_bag + b : FoundItem::kGoesOn};
  }

  __device__ void add(uint32_t first_item, uint32_t count, uint32_t piece, Sums& sums) const {
    for (uint32_t k = 0; k < count; k += kRowsInFlight) {
      typename Pooler::Raw raw[kRowsInFlight] = {};
#pragma unroll
      for (int u = 0; u < kRowsInFlight; ++u) {
        if (const std::byte* row = found[k + u].row) raw[u] = pooler.load(row, piece);
      }
#pragma unroll
      for (int u = 0; u < kRowsInFlight; ++u) {
        if (k + u >= count) break;
        const FoundItem item = found[k + u];
        add_to(sums,
               item.row != nullptr ? pooler.widen(raw[u])
                                   : pooler.absent(list, first_item + k + u, piece),
               item.factor);
        if (item.ends == FoundItem::kGoesOn) continue;
        pooler.store(list, item.ends, piece, sums);
        sums = filled_with<Sums>(nothing<float>());
      }
    }
  }

  const Pooler& pooler;
  const typename Pooler::List& list;
  const BagPlan& plan;
  uint32_t rank;
  Bag* bags;  // These two are the crew's, with room for one from each lane.
  FoundItem* found;
};

template <class Pooler>
__global__ void __launch_bounds__(kBlockThreads, 8)
    sum_bags_kernel(const __grid_constant__ BagPlan plan, const __grid_constant__ Pooler pooler) {
  __shared__ typename Pooler::List list;
  __shared__ Bag bags[kBlockThreads];
  __shared__ FoundItem found[kBlockThreads];
  __shared__ BagCounts block_counts;
  await_earlier_kernel();
  if (threadIdx.x == 0) {
    list = pooler.open(blockIdx.x / plan.list_blocks);
    block_counts = {};
  }
  __syncthreads();

  const uint32_t rank = threadIdx.x % plan.crew_size();
  const uint32_t leader = threadIdx.x - rank;
  const BagCrew<Pooler> crew{pooler, list, plan, rank, bags + leader, found + leader};
  BagCounts counts{};
  for (uint32_t first = blockIdx.x % plan.list_blocks * plan.block_bags(); first < list.bags;
       first += plan.list_blocks * plan.block_bags()) {
    crew.sum(first + (threadIdx.x >> plan.crew_bits) * plan.crew_bags, counts);
  }

  if (!pooler.counts) return;
  for (int c = 0; c < 3; ++c) {
    const uint32_t of_warp = CudaCrew{threadIdx.x % kWarpSize, kWarpSize}.sum(counts.lanes[c]);
    if (threadIdx.x % kWarpSize == 0) atomicAdd(&block_counts.lanes[c], of_warp);
  }
  __syncthreads();
  if (threadIdx.x == 0) pooler.close(list, block_counts);
}

}  // namespace emberkv::detail::gpu
