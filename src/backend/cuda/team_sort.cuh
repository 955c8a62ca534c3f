// One round of a team's radix sort. CUB's sorts are launched by the host, which knows neither how
// many ids each table got nor how many bits its keys need.
//
// Each block takes one stretch of the pairs, a tile at a time. It sorts a tile in shared memory, so
// that the pairs of one digit leave together.
#pragma once

#include "emberkv/detail/backend/cuda_passes.cuh"
#include "src/backend/backend.h"
#include "src/backend/cuda/block_sums.cuh"
#include "src/backend/cuda/team_blocks.cuh"

namespace emberkv::detail {

/// What all of a block's threads know of a round. It is in shared memory to spare registers.
struct SortTask {
  TeamBlocks team;
  const uint32_t* keys;
  const uint32_t* positions;  // If null, they count up from `first_position`.
  uint32_t first_position;
  Pairs<uint32_t> to;
  uint32_t shift;
  uint32_t mask;
  bool is_last;
};

/// All sorts of a kernel take turns with one of these, as there is no room for two.
struct SortMemory {
  static constexpr uint32_t kMostWarps = kTeamThreads / kWarpSize;
  static constexpr uint32_t kEach = 8;  // Pairs of a tile for each thread.

  __device__ static SortMemory& of_block() {
    __shared__ SortMemory memory;
    return memory;
  }

  union {
    std::uint16_t of_warp[kMostWarps][kDigits];  // How many of each digit; then, in earlier warps.
    uint4 zeros[kMostWarps][kDigits / 8];
    uint32_t tile[kEach * kTeamThreads];
  };
  uint32_t next[kDigits];    // Where the block's next pair with each digit goes.
  uint32_t starts[kDigits];  // Of each digit in the sorted tile.
  uint32_t shifts[kDigits];  // From a place in the sorted tile to its place among all.
  SortTask task;
};

template <class Meet>
class SortRound {
  static constexpr uint32_t kMostWarps = SortMemory::kMostWarps;
  static constexpr uint32_t kEach = SortMemory::kEach;
  static_assert(kDigits <= kTeamThreads / 2);

 public:
  __device__ static void run(const SortTask& task, uint32_t n, const Meet& meet) {
    if (threadIdx.x == 0) {
      shared().task = task;
      shared_meet() = meet;
    }
    const uint32_t dim_group = (n + task.team.count - 1) / task.team.count;
    const uint32_t begin = lesser(n, task.team.own * dim_group);
    const uint32_t end = lesser(n, begin + dim_group);
    const uint32_t tile_size = kEach * blockDim.x;
    const bool one_tile = dim_group <= tile_size;  // Sorting it then counts its digits too.
    __syncthreads();
    if (!one_tile) place_digits(begin, end);
    uint32_t first = begin;
    do {
      const uint32_t size = lesser(tile_size, end - first);
      sort_tile({first, size, (size + blockDim.x - 1) / blockDim.x}, one_tile);
      first += tile_size;
    } while (first < end);
  }

 private:
  __device__ static SortMemory& shared() { return SortMemory::of_block(); }

  __device__ static Meet& shared_meet() {
    __shared__ Meet meet;
    return meet;
  }

  /// Each warp has a stretch of it, which its lanes take in rounds.
  struct Tile {
    uint32_t first;
    uint32_t size;
    uint32_t rounds;
  };

  struct Digit {
    __device__ uint32_t operator()(uint32_t key) const { return (key >> shift) & mask; }

    uint32_t shift;
    uint32_t mask;
  };

  // The next two are not inlined, so that they have all registers to themselves.

  __device__ EMBERKV_RARE static void place_digits(uint32_t begin, uint32_t end) {
    const uint32_t place = first_place(count_digits(begin, end));
    if (threadIdx.x < kDigits) shared().next[threadIdx.x] = place;
  }

  __device__ EMBERKV_RARE static void sort_tile(Tile tile, bool is_only) {
    const SortTask& task = shared().task;
    uint32_t keys[kEach];  // A tile is filled up with keys that go last.
    load(tile, keys, [&](uint32_t i) { return __ldcs(task.keys + i); });
    uint32_t positions[kEach];
    load(tile, positions, [&](uint32_t i) {
      return task.positions != nullptr ? __ldcs(task.positions + i) : task.first_position + i;
    });
    uint32_t places[kEach];
    shared().zeros[warp()][lane()] = shared().zeros[warp()][kWarpSize + lane()] = uint4{};
    const Digit digit_of{task.shift, task.mask};
#pragma unroll
    for (uint32_t r = 0; r < kEach; ++r) {
      if (r < tile.rounds) places[r] = rank_in_warp(digit_of(keys[r]));
    }

    const uint32_t filling = threadIdx.x == task.mask ? tile.rounds * blockDim.x - tile.size : 0;
    const uint32_t count = add_up_warps() - filling;
    const uint32_t start = exclusive_sum(count);
    const uint32_t place = !is_only               ? shared().next[threadIdx.x % kDigits]
                           : task.team.count == 1 ? start
                                                  : first_place(count);
    if (threadIdx.x < kDigits) {
      shared().starts[threadIdx.x] = start;
      shared().shifts[threadIdx.x] = place - start;
    }
    __syncthreads();
    if (threadIdx.x < kDigits) shared().next[threadIdx.x] = place + count;
#pragma unroll
    for (uint32_t r = 0; r < kEach; ++r) {
      const uint32_t digit = digit_of(keys[r]);
      if (r < tile.rounds) places[r] += shared().starts[digit] + shared().of_warp[warp()][digit];
    }

    exchange(tile, keys, places);
    const Pairs<uint32_t> to{in_global(task.to.keys), in_global(task.to.positions)};
    uint32_t targets[kEach];
    for_each_sorted(tile, [&](uint32_t r, uint32_t sorted, uint32_t key) {
      targets[r] = shared().shifts[digit_of(key)] + sorted;
      to.keys[targets[r]] = key;
      if (task.is_last && (sorted == 0 || shared().tile[sorted - 1] != key)) shared_meet()(key);
    });
    exchange(tile, positions, places);
    for_each_sorted(tile, [&](uint32_t r, uint32_t /*sorted*/, uint32_t position) {
      to.positions[targets[r]] = position;
    });
    __syncthreads();
  }

  __device__ static uint32_t warp() { return threadIdx.x / kWarpSize; }
  __device__ static uint32_t lane() { return threadIdx.x % kWarpSize; }

  template <class WordOf>
  __device__ static void load(Tile tile, uint32_t (&words)[kEach], const WordOf& word_of) {
    const uint32_t own = warp() * tile.rounds * kWarpSize + lane();
#pragma unroll
    for (uint32_t r = 0; r < kEach; ++r) {
      const uint32_t i = own + r * kWarpSize;
      words[r] = r < tile.rounds && i < tile.size ? word_of(tile.first + i) : ~uint32_t{0};
    }
  }

  // In what follows, thread d speaks for digit d.

  __device__ static uint32_t count_digits(uint32_t begin, uint32_t end) {
    const uint32_t* keys = in_global(shared().task.keys);
    const Digit digit_of{shared().task.shift, shared().task.mask};
    if (threadIdx.x < kDigits) shared().starts[threadIdx.x] = 0;
    __syncthreads();
    constexpr uint32_t kAtOnce = 16;  // The compiler moves no load across an atomic.
    for (uint32_t first = begin + threadIdx.x; first < end; first += kAtOnce * blockDim.x) {
      uint32_t held[kAtOnce];
#pragma unroll
      for (uint32_t u = 0; u < kAtOnce; ++u)
        held[u] = keys[lesser(first + u * blockDim.x, end - 1)];
#pragma unroll
      for (uint32_t u = 0; u < kAtOnce; ++u) {
        if (first + u * blockDim.x < end) atomicAdd(&shared().starts[digit_of(held[u])], 1);
      }
    }
    __syncthreads();
    return threadIdx.x < kDigits ? shared().starts[threadIdx.x] : 0;
  }

  /// Where the first of this block's `count` pairs with the digit goes.
  __device__ static uint32_t first_place(uint32_t count) {
    const TeamBlocks& team = shared().task.team;
    if (team.count == 1) return exclusive_sum(count);
    const uint32_t digit = threadIdx.x % kDigits;
    const bool speaks = threadIdx.x < kDigits;
    if (speaks) {
      team.reports[team.own].bins[digit] = count;
      shared().starts[digit] = shared().shifts[digit] = 0;
    }
    team.barrier();

    // Each thread adds up four digits of every few blocks, so that all its loads are in flight.
    constexpr uint32_t kFours = kDigits / 4;
    const uint32_t four = threadIdx.x % kFours;
    Vector<uint32_t, 4> earlier{};
    Vector<uint32_t, 4> all{};
    const uint32_t blocks = 4 * four <= shared().task.mask ? team.count : 0;
#pragma unroll 6
    for (uint32_t block = threadIdx.x / kFours; block < blocks; block += blockDim.x / kFours) {
      const auto* bins = reinterpret_cast<const std::byte*>(in_global(team.reports)[block].bins);
      const auto theirs = load_piece<Vector<uint32_t, 4>>(bins, four);
      for (int c = 0; c < 4; ++c) {
        all.lanes[c] += theirs.lanes[c];
        earlier.lanes[c] += block < team.own ? theirs.lanes[c] : 0;
      }
    }
    for (int c = 0; c < 4 && threadIdx.x / kFours < blocks; ++c) {
      atomicAdd(&shared().starts[4 * four + c], all.lanes[c]);
      atomicAdd(&shared().shifts[4 * four + c], earlier.lanes[c]);
    }
    __syncthreads();
    const uint32_t in_earlier_blocks = shared().shifts[digit];
    return in_earlier_blocks + exclusive_sum(speaks ? shared().starts[digit] : 0);
  }

  /// On whether their word is 0. The compiler makes twice as many instructions of this in C++.
  __device__ static uint32_t lanes_that_agree(uint32_t word) {
    uint32_t lanes = 0;
    asm volatile(
        "{ .reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, 0xffffffff;"
        "  @!set not.b32 %0, %0; }"
        : "=r"(lanes)
        : "r"(word));
    return lanes;
  }

  /// How many earlier pairs of the warp's share have the digit.
  __device__ static uint32_t rank_in_warp(uint32_t digit) {
    uint32_t alike = kAllLanes;
#pragma unroll
    for (uint32_t bit = 0; bit < kDigitBits; ++bit) alike &= lanes_that_agree(digit & 1U << bit);
    const uint32_t earlier_lanes = __popc(alike & ((1U << lane()) - 1));
    std::uint16_t& count = shared().of_warp[warp()][digit];
    __syncwarp();
    const uint32_t earlier_rounds = count;
    __syncwarp();
    if (earlier_lanes == 0) {
      count = static_cast<std::uint16_t>(earlier_rounds + __popc(alike));
    }
    return earlier_rounds + earlier_lanes;
  }

  /// Returns how many pairs of the tile have the digit.
  __device__ static uint32_t add_up_warps() {
    __syncthreads();
    uint32_t total = 0;
    if (threadIdx.x > shared().task.mask) return 0;
    for (uint32_t first = 0; first < blockDim.x / kWarpSize; first += kMostWarps / 2) {
#pragma unroll
      for (uint32_t w = 0; w < kMostWarps / 2; ++w) {
        std::uint16_t& of_warp = shared().of_warp[first + w][threadIdx.x];
        const uint32_t own = of_warp;
        of_warp = static_cast<std::uint16_t>(total);
        total += own;
      }
    }
    return total;
  }

  __device__ static uint32_t exclusive_sum(uint32_t own) { return sum_over_block(own).before; }

  __device__ static void exchange(Tile tile, const uint32_t (&words)[kEach],
                                  const uint32_t (&places)[kEach]) {
    __syncthreads();
#pragma unroll
    for (uint32_t r = 0; r < kEach; ++r) {
      if (r < tile.rounds) shared().tile[places[r]] = words[r];
    }
    __syncthreads();
  }

  template <class Take>
  __device__ static void for_each_sorted(Tile tile, const Take& take) {
#pragma unroll
    for (uint32_t r = 0; r < kEach; ++r) {
      const uint32_t place = r * blockDim.x + threadIdx.x;
      if (place < tile.size) take(r, place, shared().tile[place]);
    }
  }
};

}  // namespace emberkv::detail
