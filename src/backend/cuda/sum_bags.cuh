// The GPU's sum_bags: see backend/sums.h.
//
// A block takes a *group* of one list's bags at a time. Its threads first find an item each, so
// that many probes are in flight, and leave the rows' addresses in shared memory. Each crew then
// adds up whole bags, several rows at a time. The pass is bound by its count of instructions as
// much as by memory, so the usual cases have loops of their own.
#pragma once

#include <algorithm>

#include "src/backend/cuda/passes.cuh"
#include "src/backend/sums.h"

namespace emberkv::detail::gpu {

/// A block has room for this many found items.
inline constexpr uint32_t kSlotsAThread = 4;
inline constexpr uint32_t kItemSlots = kSlotsAThread * kBlockThreads;

/// How a launch spreads its bags.
struct BagPlan {
  explicit BagPlan(const BagShape& shape)
      : pieces(shape.pieces), crew_bits(crew_bits_for(pieces == 0 ? 8 : pieces)) {
    // A small batch takes small groups, to fill the GPU. Large ones leave slots for uneven bags.
    constexpr size_t kEnoughBlocks = 1024;
    const size_t items = std::clamp<size_t>(shape.items / kEnoughBlocks, 32, kItemSlots * 3 / 4);
    const size_t bags = items * shape.bags / std::max<size_t>(shape.items, 1);
    group_bags =
        static_cast<uint32_t>(std::clamp<size_t>(bags / crews() * crews(), crews(), kBlockThreads));
    list_blocks = static_cast<uint32_t>(
        std::max<size_t>(divide_up(divide_up(shape.bags, shape.lists), group_bags), 1));
  }

  EMBERKV_SHARED uint32_t crews() const { return kBlockThreads >> crew_bits; }
  __device__ uint32_t crew_size() const { return 1U << crew_bits; }
  __device__ uint32_t crew() const { return threadIdx.x >> crew_bits; }
  __device__ uint32_t rank() const { return threadIdx.x & (crew_size() - 1); }

  uint32_t pieces;
  uint32_t crew_bits;
  uint32_t group_bags = 1;
  uint32_t list_blocks = 1;
};

/// A block at work on `count` bags.
template <class Pooler>
struct BagGroup {
  using Sums = typename Pooler::Sums;
  using Raw = typename Pooler::Raw;
  static constexpr int kInFlight = 4;

  struct Shared {
    typename Pooler::List list;
    BagCounts counts;
    Bag bags[kBlockThreads];
    const std::byte* rows[kItemSlots];
    float factors[kItemSlots];
  };

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  __device__ void sum(const Pooler& pooler) const {
    const Bag* bags = shared().bags;
    const Bag own =
        threadIdx.x < count ? pooler.bag(shared().list, first_bag + threadIdx.x) : Bag{0, 1, 0};
    shared().bags[threadIdx.x] = own;
    const bool single = __syncthreads_and(static_cast<int>(own.end - own.begin == 1)) != 0;
    if (!single && __syncthreads_or(static_cast<int>(own.broken())) != 0)
      return fill_with_nan(*this);
    const Run items{bags[0].begin, bags[count - 1].end};
    if (items.end - items.begin > kItemSlots) return sum_long_bags(*this, pooler);

    const bool searches = !single && pooler.needs_bags(shared().list);
    const bool lacks_rows =
        find(pooler, items, threadIdx.x, kBlockThreads, 0, true, [&](uint32_t i) {
          if (!searches) return single ? i - items.begin : 0;
          return last_not_above(count, i, [&](uint32_t b) { return bags[b].begin; });
        });
    if (__syncthreads_or(static_cast<int>(lacks_rows)) != 0) return add_up_carefully(*this, single);
    add_up<false>(single);
  }

  /// Puts the items in the slots from `slot` on. Returns whether this thread has met a null row.
  template <class BagOf>
  __device__ bool find(const Pooler& pooler, Run items, uint32_t rank, uint32_t threads,
                       uint32_t slot, bool first_time, const BagOf& bag_of) const {
    bool lacks_rows = false;
    BagCounts seen{};
#pragma unroll 1
    for (uint32_t i = items.begin + rank; i < items.end; i += threads) {
      const uint32_t b = bag_of(i);
      const Addend addend =
          pooler.find(shared().list, first_bag + b, i, shared().bags[b].factor, seen);
      lacks_rows |= addend.row == nullptr;
      shared().rows[slot + i - items.begin] = addend.row;
      shared().factors[slot + i - items.begin] = addend.factor;
    }
    for (int c = 0; c < 3 && pooler.counts && first_time; ++c) {
      if (seen.lanes[c] != 0) atomicAdd(&shared().counts.lanes[c], seen.lanes[c]);
    }
    return lacks_rows;
  }

  /// The bags may all have a `single` item. A crew then has several bags in flight.
  template <bool kMayLackRows>
  __device__ void add_up(bool single) const {
    const auto output = Pooler::output(shared().list);
    const uint32_t first_item = shared().bags[0].begin;
#pragma unroll 1
    for (uint32_t piece = plan.rank(); piece < plan.pieces; piece += plan.crew_size()) {
#pragma unroll 1
      for (uint32_t b = plan.crew() * kInFlight; single && b < count;
           b += plan.crews() * kInFlight) {
        for_some<kMayLackRows>({b, count}, first_item, piece, [&](uint32_t slot, const Raw& raw) {
          auto sums = filled_with<Sums>(nothing<float>());
          add_to(sums, Pooler::widen(raw), shared().factors[slot]);
          Pooler::store(output, first_bag + slot, piece, sums);
        });
      }
#pragma unroll 1
      for (uint32_t b = plan.crew(); !single && b < count; b += plan.crews()) {
        const Run slots{shared().bags[b].begin - first_item, shared().bags[b].end - first_item};
        Pooler::store(output, first_bag + b, piece,
                      add<kMayLackRows>(slots, first_item, piece, no_sums(slots)));
      }
    }
  }

  __device__ static Sums no_sums(Run items) {
    return filled_with<Sums>(items.begin == items.end ? 0 : nothing<float>());
  }

  template <bool kMayLackRows>
  __device__ static Sums add(Run slots, uint32_t first_item, uint32_t piece, Sums sums) {
#pragma unroll 1
    for (; slots.begin < slots.end; slots.begin += kInFlight) {
      for_some<kMayLackRows>(slots, first_item, piece, [&](uint32_t slot, const Raw& raw) {
        add_to(sums, Pooler::widen(raw), shared().factors[slot]);
      });
    }
    return sums;
  }

  /// Loads a piece for the first few slots, and hands each on. Slot 0 stands for `first_item`.
  template <bool kMayLackRows, class Take>
  __device__ static void for_some(Run slots, uint32_t first_item, uint32_t piece,
                                  const Take& take) {
    Raw raw[kInFlight] = {};
    uint32_t absent = 0;
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      // The last is read again in the place of those beyond it, which is cheaper than a branch.
      const std::byte* row = shared().rows[lesser(slots.begin + u, slots.end - 1)];
      if (!kMayLackRows || row != nullptr) raw[u] = Pooler::load(row, piece);
      if (kMayLackRows && row == nullptr && slots.begin + u < slots.end) absent |= 1U << u;
    }
    for (; absent != 0; absent &= absent - 1) {
      const Raw stand_in = stand_in_for(first_item + slots.begin + lowest_bit(absent), piece);
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (u == lowest_bit(absent)) raw[u] = stand_in;
      }
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (slots.begin + u < slots.end) take(slots.begin + u, raw[u]);
    }
  }

  // The rest is not inlined, which keeps its registers out of the usual loops.

  __device__ EMBERKV_RARE static Raw stand_in_for(uint32_t item, uint32_t piece) {
    return Pooler::absent(shared().list, item, piece);
  }

  __device__ EMBERKV_RARE static void add_up_carefully(BagGroup group, bool single) {
    group.template add_up<true>(single);
  }

  /// Each crew finds its own bag's items, as many at a time as it has slots. A warp keeps in step.
  __device__ EMBERKV_RARE static void sum_long_bags(BagGroup group, const Pooler& pooler) {
    const BagPlan& plan = group.plan;
    const uint32_t room = kSlotsAThread * plan.crew_size();
    const uint32_t slot = plan.crew() * room;
    for (uint32_t b = plan.crew(); b - plan.crew() < group.count; b += plan.crews()) {
      const Run bag = b < group.count ? Run{shared().bags[b].begin, shared().bags[b].end} : Run{};
      uint32_t piece = plan.rank();
      do {
        Sums sums = no_sums(bag);
        for (Run some{bag.begin, bag.begin};
             __any_sync(kAllLanes, static_cast<int>(some.end < bag.end)) != 0;) {
          some = {some.end, lesser(bag.end, some.end + room)};
          group.find(pooler, some, plan.rank(), plan.crew_size(), slot, piece == plan.rank(),
                     [&](uint32_t /*item*/) { return b; });
          __syncwarp();
          const Run slots{slot, slot + some.end - some.begin};
          if (piece < plan.pieces) sums = add<true>(slots, some.begin - slot, piece, sums);
          __syncwarp();
        }
        if (b < group.count && piece < plan.pieces) {
          Pooler::store(Pooler::output(shared().list), group.first_bag + b, piece, sums);
        }
        piece += plan.crew_size();
      } while (piece - plan.rank() < plan.pieces);
    }
  }

  __device__ EMBERKV_RARE static void fill_with_nan(BagGroup group) {
    const BagPlan& plan = group.plan;
    for (uint32_t b = plan.crew(); b < group.count; b += plan.crews()) {
      for (uint32_t piece = plan.rank(); piece < plan.pieces; piece += plan.crew_size()) {
        Pooler::store(Pooler::output(shared().list), group.first_bag + b, piece,
                      filled_with<Sums>(NAN));
      }
    }
  }

  BagPlan plan;
  uint32_t first_bag;
  uint32_t count;
};

template <class Pooler>
__global__ void __launch_bounds__(kBlockThreads, 10)
    sum_bags_kernel(const BagPlan plan, const __grid_constant__ Pooler pooler) {
  auto& shared = BagGroup<Pooler>::shared();
  await_earlier_kernel();
  if (threadIdx.x == 0) {
    pooler.open(blockIdx.x / plan.list_blocks, shared.list);
    shared.counts = {};
  }
  __syncthreads();

  const uint32_t& bags = shared.list.bags;
  for (uint32_t first = blockIdx.x % plan.list_blocks * plan.group_bags; first < bags;
       first += plan.list_blocks * plan.group_bags) {
    BagGroup<Pooler>{plan, first, lesser(plan.group_bags, bags - first)}.sum(pooler);
    __syncthreads();
  }
  if (threadIdx.x == 0) pooler.close(shared.list, shared.counts);
}

}  // namespace emberkv::detail::gpu
