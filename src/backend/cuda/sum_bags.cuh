// The kernel of sum_bags: see bag_plan.cuh. It is bound by its count of instructions as much as by
// memory, so the usual cases have loops of their own.
#pragma once

#include "src/backend/cuda/bag_plan.cuh"

namespace emberkv::detail::gpu {

/// A block at work on a group. What it knows is in shared memory, because a register that has to
/// outlast a call is spilled, and any spill slows the whole pass.
template <class Pooler>
struct BagGroup {
  using Sums = typename Pooler::Sums;
  using Raw = typename Pooler::Raw;

  struct Shared {
    typename Pooler::List list;
    BagCounts counts;
    uint32_t first_bag;
    uint32_t count;  // Of bags.
    Bag bags[kBlockThreads];
    const std::byte* rows[kItemSlots];
    float factors[kItemSlots];
  };

  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  /// One thread does the chores. Its warp is the least likely to have bags or items.
  __device__ static bool leads() { return threadIdx.x == kBlockThreads - 1; }

  __device__ void sum(const Pooler& pooler) const {
    const Bag* bags = shared().bags;
    const Bag own = threadIdx.x < shared().count
                        ? pooler.bag(shared().list, shared().first_bag + threadIdx.x)
                        : Bag{0, 1, 0};
    shared().bags[threadIdx.x] = own;
    const bool single = __syncthreads_and(static_cast<int>(own.end - own.begin == 1)) != 0;
    if (!single && __syncthreads_or(static_cast<int>(own.broken())) != 0)
      return fill_with_nan(*this);
    const Range items{bags[0].begin, bags[shared().count - 1].end};
    if (items.end - items.begin > kItemSlots) return sum_long_bags(*this, pooler);

    const bool searches = !single && pooler.needs_bags(shared().list);
    const bool met_null = find(pooler, items, threadIdx.x, kBlockThreads, 0, true, [&](uint32_t i) {
      if (!searches) return single ? i - items.begin : 0;
      return last_not_above(shared().count, i, [&](uint32_t b) { return bags[b].begin; });
    });
    const bool lacks_rows = __syncthreads_or(static_cast<int>(met_null)) != 0;
    hand_in_counts(pooler);
    if (single) {
      copy_singles();
      if (lacks_rows) stand_in_for_singles(*this);
    } else if (lacks_rows) {
      add_up_carefully(*this);
    } else {
      add_up<false>();
    }
  }

  /// After a barrier. Doing it before the sums lets each warp leave as soon as it is done.
  __device__ static void hand_in_counts(const Pooler& pooler) {
    if (!leads()) return;
    pooler.close(shared().list, shared().counts);
    shared().counts = {};
  }

  /// Puts the items in the slots from `slot` on. Returns whether this thread has met a null row.
  template <class BagOf>
  __device__ bool find(const Pooler& pooler, Range items, uint32_t rank, uint32_t threads,
                       uint32_t slot, bool first_time, const BagOf& bag_of) const {
    bool lacks_rows = false;
    BagCounts seen{};
#pragma unroll 1
    for (uint32_t i = items.begin + rank; i < items.end; i += threads) {
      const uint32_t b = bag_of(i);
      const Addend addend =
          pooler.find(shared().list, shared().first_bag + b, i, shared().bags[b].factor, seen);
      lacks_rows |= addend.row == nullptr;
      shared().rows[slot + i - items.begin] = addend.row;
      shared().factors[slot + i - items.begin] = addend.factor;
    }
    for (int c = 0; c < 3 && first_time; ++c) {
      if (seen.lanes[c] != 0) atomicAdd(&shared().counts.lanes[c], seen.lanes[c]);
    }
    return lacks_rows;
  }

  /// For bags of one item, of which a lane group has several in flight. It skips those without a
  /// row.
  __device__ void copy_singles() const {
    const auto output = Pooler::output(shared().list);
#pragma unroll 1
    for (uint32_t piece = plan.rank(); piece < plan.pieces; piece += plan.group_lanes) {
#pragma unroll 1
      for (uint32_t b = plan.lane_group() * kRowsInFlight; b < shared().count;
           b += plan.lane_groups * kRowsInFlight) {
        Raw raw[kRowsInFlight];
        const uint32_t absent = load_some<true>({b, shared().count}, piece, raw);
#pragma unroll
        for (int u = 0; u < kRowsInFlight; ++u) {
          if (b + u < shared().count && (absent >> u & 1) == 0) {
            store_single(output, b + u, piece, Pooler::widen(raw[u]));
          }
        }
      }
    }
  }

  /// The output is looked up for each bag, which leaves the registers to the rows in flight.
  template <bool kMayLackRows>
  __device__ void add_up() const {
    const uint32_t first_item = shared().bags[0].begin;
#pragma unroll 1
    for (uint32_t piece = plan.rank(); piece < plan.pieces; piece += plan.group_lanes) {
#pragma unroll 1
      for (uint32_t b = plan.lane_group(); b < shared().count; b += plan.lane_groups) {
        const Range slots{shared().bags[b].begin - first_item, shared().bags[b].end - first_item};
        const Sums sums = add<kMayLackRows>(slots, first_item, piece, no_sums(slots));
        Pooler::store(Pooler::output(shared().list), shared().first_bag + b, piece, sums);
      }
    }
  }

  template <class Output>
  __device__ void store_single(const Output& output, uint32_t slot, uint32_t piece,
                               const Sums& row) const {
    auto sums = filled_with<Sums>(nothing<float>());
    add_to(sums, row, shared().factors[slot]);
    Pooler::store(output, shared().first_bag + slot, piece, sums);
  }

  __device__ static Sums no_sums(Range items) {
    return filled_with<Sums>(items.begin == items.end ? 0 : nothing<float>());
  }

  /// Slot 0 stands for `first_item`.
  template <bool kMayLackRows>
  __device__ static Sums add(Range slots, uint32_t first_item, uint32_t piece, Sums sums) {
#pragma unroll 1
    for (; slots.begin < slots.end; slots.begin += kRowsInFlight) {
      Raw raw[kRowsInFlight];
      if (load_some<kMayLackRows>(slots, piece, raw) != 0) {
        const Range some{slots.begin, lesser<uint32_t>(slots.end, slots.begin + kRowsInFlight)};
        sums = add_one_by_one(some, first_item, piece, sums);
        continue;
      }
#pragma unroll
      for (int u = 0; u < kRowsInFlight; ++u) {
        const uint32_t slot = slots.begin + u;
        if (slot < slots.end) add_to(sums, Pooler::widen(raw[u]), shared().factors[slot]);
      }
    }
    return sums;
  }

  /// Loads a piece for the first few slots. Returns a bit for each that has no row.
  template <bool kMayLackRows>
  __device__ static uint32_t load_some(Range slots, uint32_t piece, Raw (&raw)[kRowsInFlight]) {
    uint32_t absent = 0;
#pragma unroll
    for (int u = 0; u < kRowsInFlight; ++u) {
      // The last is read again in the place of those beyond it, which is cheaper than a branch.
      const std::byte* row = shared().rows[lesser(slots.begin + u, slots.end - 1)];
      raw[u] = !kMayLackRows || row != nullptr ? Pooler::load(row, piece) : Raw{};
      if (kMayLackRows && row == nullptr && slots.begin + u < slots.end) absent |= 1U << u;
    }
    return absent;
  }

  // The rest is not inlined, which keeps its registers out of the usual loops.

  __device__ EMBERKV_RARE static Sums add_one_by_one(Range slots, uint32_t first_item,
                                                     uint32_t piece, Sums sums) {
#pragma unroll 1
    for (uint32_t slot = slots.begin; slot < slots.end; ++slot) {
      const std::byte* row = shared().rows[slot];
      add_to(sums,
             row != nullptr ? Pooler::widen(Pooler::load(row, piece))
                            : Pooler::absent(shared().list, first_item + slot, piece),
             shared().factors[slot]);
    }
    return sums;
  }

  __device__ EMBERKV_RARE static void add_up_carefully(BagGroup group) {
    group.template add_up<true>();
  }

  __device__ EMBERKV_RARE static void stand_in_for_singles(BagGroup group) {
    const BagPlan& plan = group.plan;
#pragma unroll 1
    for (uint32_t b = plan.lane_group(); b < shared().count; b += plan.lane_groups) {
      if (shared().rows[b] != nullptr) continue;
#pragma unroll 1
      for (uint32_t piece = plan.rank(); piece < plan.pieces; piece += plan.group_lanes) {
        group.store_single(Pooler::output(shared().list), b, piece,
                           Pooler::absent(shared().list, shared().bags[b].begin, piece));
      }
    }
  }

  /// Each lane group finds its own bag's items, as many at a time as it has slots. A warp keeps in
  /// step.
  __device__ EMBERKV_RARE static void sum_long_bags(BagGroup group, const Pooler& pooler) {
    const BagPlan& plan = group.plan;
    const uint32_t room = kSlotsAThread * plan.group_lanes;
    const uint32_t slot = plan.lane_group() * room;
    for (uint32_t b = plan.lane_group(); b - plan.lane_group() < shared().count;
         b += plan.lane_groups) {
      const Range bag =
          b < shared().count ? Range{shared().bags[b].begin, shared().bags[b].end} : Range{};
      uint32_t piece = plan.rank();
      do {
        Sums sums = no_sums(bag);
        for (Range some{bag.begin, bag.begin};
             __any_sync(kAllLanes, static_cast<int>(some.end < bag.end)) != 0;) {
          some = {some.end, lesser(bag.end, some.end + room)};
          group.find(pooler, some, plan.rank(), plan.group_lanes, slot, piece == plan.rank(),
                     [&](uint32_t /*item*/) { return b; });
          __syncwarp();
          const Range slots{slot, slot + some.end - some.begin};
          if (piece < plan.pieces) sums = add<true>(slots, some.begin - slot, piece, sums);
          __syncwarp();
        }
        if (b < shared().count && piece < plan.pieces) {
          Pooler::store(Pooler::output(shared().list), shared().first_bag + b, piece, sums);
        }
        piece += plan.group_lanes;
      } while (piece - plan.rank() < plan.pieces);
    }
    __syncthreads();
    hand_in_counts(pooler);
  }

  __device__ EMBERKV_RARE static void fill_with_nan(BagGroup group) {
    const BagPlan& plan = group.plan;
    for (uint32_t b = plan.lane_group(); b < shared().count; b += plan.lane_groups) {
      for (uint32_t piece = plan.rank(); piece < plan.pieces; piece += plan.group_lanes) {
        Pooler::store(Pooler::output(shared().list), shared().first_bag + b, piece,
                      filled_with<Sums>(NAN));
      }
    }
  }

  BagPlan plan;
};

template <class Pooler>
__global__ void __launch_bounds__(kBlockThreads, 12)
    sum_bags_kernel(const BagPlan plan, const __grid_constant__ Pooler pooler) {
  using Group = BagGroup<Pooler>;
  auto& shared = Group::shared();
  const uint32_t list = blockIdx.x / plan.list_blocks;
  const uint32_t first = blockIdx.x % plan.list_blocks * plan.group_bags;
  const auto take_group = [&](uint32_t first_bag) {
    shared.first_bag = first_bag;
    shared.count = lesser(plan.group_bags, shared.list.bags - lesser(first_bag, shared.list.bags));
  };
  await_earlier_kernel();

  // Opening is a chain of loads that the whole block waits for, so the warps each take a part.
  if (Group::leads()) {
    pooler.open_bags(list, shared.list);
    shared.counts = {};
    take_group(first);
  } else if (threadIdx.x == 2 * kWarpSize) {
    pooler.open_rows(list, shared.list);
  } else if (threadIdx.x < lesser(plan.group_bags, 2 * kWarpSize)) {
    const void* items = pooler.guess_items(list, first + threadIdx.x);
    if (items != nullptr) asm volatile("prefetch.global.L2 [%0];" : : "l"(items));
  }

  for (__syncthreads(); shared.count > 0; __syncthreads()) {
    Group{plan}.sum(pooler);
    const uint32_t next = shared.first_bag + plan.list_blocks * plan.group_bags;
    if (next >= shared.list.bags) return;
    __syncthreads();
    if (Group::leads()) take_group(next);
  }
}

}  // namespace emberkv::detail::gpu
