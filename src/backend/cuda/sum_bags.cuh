// The GPU's sum_bags: see backend/sums.h.
//
// A block works on one list, and each of its crews on a few bags. A crew's lanes first find an item
// each, so that many probes are in flight. They then read several of those items' rows at a time,
// with no heed to where one bag ends and the next begins.
#pragma once

#include <algorithm>

#include "src/backend/cuda/passes.cuh"
#include "src/backend/sums.h"

namespace emberkv::detail::gpu {

/// A crew finds up to this many items for each of its lanes before it reads their rows.
inline constexpr uint32_t kLaneItems = 4;

/// How a launch spreads its bags.
struct BagPlan {
  explicit BagPlan(const BagShape& shape)
      : pieces(shape.pieces), crew_bits(crew_bits_for(pieces == 0 ? 8 : pieces)) {
    // A crew takes fewer items if the GPU would otherwise have too few threads.
    constexpr size_t kEnoughThreads = size_t{1} << 19;
    const size_t items = std::clamp<size_t>((shape.items << crew_bits) / kEnoughThreads, 16, 96);
    const size_t bags = items * shape.bags / std::max<size_t>(shape.items, 1);
    crew_bags = static_cast<uint32_t>(std::clamp<size_t>(bags, 1, crew_size()));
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

/// A crew at work on `count` bags. The whole warp goes through each loop together.
template <class Pooler>
struct BagCrew {
  using Sums = typename Pooler::Sums;
  using List = typename Pooler::List;
  static constexpr int kInFlight = 4;

  struct Shared {
    List list;
    BagCounts counts;
    Bag bags[kBlockThreads];
    FoundItem found[kLaneItems * kBlockThreads];
  };

  __device__ void sum() const {
    const Bag own = rank() < count ? pooler.bag(shared.list, first_bag + rank()) : Bag{0, 1, 0};
    bags()[rank()] = own;
    __syncwarp();
    const bool broken = __any_sync(kAllLanes, own.broken());
    if (__any_sync(kAllLanes, own.begin >= own.end)) fill_hollow_bags(broken);
    if (broken) return;

    const Run items = count > 0 ? Run{bags()[0].begin, bags()[count - 1].end} : Run{};
    const uint32_t window = kLaneItems << plan.crew_bits;
    const bool single = __all_sync(kAllLanes, own.end - own.begin == 1);
    bool lacks_rows = false;
    uint32_t piece = rank();
    do {
      auto sums = filled_with<Sums>(nothing<float>());
      for (uint32_t first = items.begin; __any_sync(kAllLanes, first < items.end);
           first += window) {
        const Run some{first, first < items.end ? lesser(items.end, first + window) : first};
        if (piece == rank() || items.end - items.begin > window) {
          lacks_rows = find(some, single, piece == rank());
        }
        __syncwarp();
        const bool careful = __any_sync(kAllLanes, lacks_rows);
        if (piece < plan.pieces) {
          sums = careful ? add_carefully(shared.list, some, found(), piece, sums)
                         : add<false>(shared.list, some, found(), piece, sums);
        }
        __syncwarp();
      }
      piece += plan.crew_size();
    } while (piece - rank() < plan.pieces);
  }

  __device__ uint32_t rank() const { return threadIdx.x & (plan.crew_size() - 1); }
  __device__ Bag* bags() const { return shared.bags + (threadIdx.x - rank()); }
  __device__ FoundItem* found() const { return shared.found + kLaneItems * (threadIdx.x - rank()); }

  __device__ void fill_hollow_bags(bool broken) const {
    const auto value = filled_with<Sums>(broken ? NAN : 0);
    const auto output = pooler.output(shared.list);
    for (uint32_t b = 0; b < count; ++b) {
      if (!broken && bags()[b].begin < bags()[b].end) continue;
      for (uint32_t piece = rank(); piece < plan.pieces; piece += plan.crew_size()) {
        pooler.store(output, first_bag + b, piece, value);
      }
    }
  }

  /// Returns whether this lane has met a null row. The bags may all have a `single` item.
  __device__ bool find(Run items, bool single, bool first_time) const {
    bool lacks_rows = false;
    BagCounts seen{};
    for (uint32_t i = items.begin + rank(); i < items.end; i += plan.crew_size()) {
      const uint32_t b =
          single ? i - bags()[0].begin
                 : last_not_above(count, i, [&](uint32_t each) { return bags()[each].begin; });
      const Bag bag = bags()[b];
      const Addend addend = pooler.find(shared.list, first_bag + b, i, bag.factor, seen);
      lacks_rows |= addend.row == nullptr;
      found()[i - items.begin] = {addend.row, addend.factor,
                                  i + 1 == bag.end ? first_bag + b : FoundItem::kGoesOn};
    }
    for (int c = 0; c < 3 && pooler.counts && first_time; ++c) {
      if (seen.lanes[c] != 0) atomicAdd(&shared.counts.lanes[c], seen.lanes[c]);
    }
    return lacks_rows;
  }

  __device__ EMBERKV_RARE static Sums add_carefully(const List& list, Run items,
                                                    const FoundItem* found, uint32_t piece,
                                                    Sums sums) {
    __builtin_assume(__isShared(found) && __isShared(&list));
    return add<true>(list, items, found, piece, sums);
  }

  /// The last item is read again in the place of those beyond it, which is cheaper than a branch.
  template <bool kMayLackRows>
  __device__ static Sums add(const List& list, Run items, const FoundItem* found, uint32_t piece,
                             Sums sums) {
    const auto output = Pooler::output(list);
    const uint32_t count = items.end - items.begin;
    for (uint32_t k = 0; k < count; k += kInFlight) {
      typename Pooler::Raw raw[kInFlight] = {};
      uint32_t absent = 0;
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const std::byte* row = found[lesser(k + u, count - 1)].row;
        if (!kMayLackRows || row != nullptr) raw[u] = Pooler::load(row, piece);
        if (kMayLackRows && row == nullptr && k + u < count) absent |= 1U << u;
      }
      for (; absent != 0; absent &= absent - 1) {  // One copy of this long code, not four.
        const auto stand_in = Pooler::absent(list, items.begin + k + lowest_bit(absent), piece);
#pragma unroll
        for (int u = 0; u < kInFlight; ++u) {
          if (u == lowest_bit(absent)) raw[u] = stand_in;
        }
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (k + u >= count) break;
        const FoundItem item = found[k + u];
        add_to(sums, Pooler::widen(raw[u]), item.factor);
        if (item.ends == FoundItem::kGoesOn) continue;
        Pooler::store(output, item.ends, piece, sums);
        sums = filled_with<Sums>(nothing<float>());
      }
    }
    return sums;
  }

  const Pooler& pooler;
  const BagPlan& plan;
  Shared& shared;
  uint32_t first_bag;
  uint32_t count;
};

template <class Pooler>
__global__ void __launch_bounds__(kBlockThreads, 8)
    sum_bags_kernel(const __grid_constant__ BagPlan plan, const __grid_constant__ Pooler pooler) {
  __shared__ typename BagCrew<Pooler>::Shared shared;
  await_earlier_kernel();
  if (threadIdx.x == 0) {
    pooler.open(blockIdx.x / plan.list_blocks, shared.list);
    shared.counts = {};
  }
  __syncthreads();

  const uint32_t& bags = shared.list.bags;
  for (uint32_t first = blockIdx.x % plan.list_blocks * plan.block_bags(); first < bags;
       first += plan.list_blocks * plan.block_bags()) {
    const uint32_t own = lesser(bags, first + (threadIdx.x >> plan.crew_bits) * plan.crew_bags);
    BagCrew<Pooler>{pooler, plan, shared, own, lesser(plan.crew_bags, bags - own)}.sum();
    __syncwarp();
  }
  if (!pooler.counts) return;
  __syncthreads();
  if (threadIdx.x == 0) pooler.close(shared.list, shared.counts);
}

}  // namespace emberkv::detail::gpu
