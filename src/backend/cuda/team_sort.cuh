// One round of a team's radix sort. CUB's sorts are launched by the host, which knows neither how
// many ids each table got nor how many bits its keys need.
//
// Each block takes one stretch of the pairs, a tile at a time. It sorts a tile in shared memory, so
// that the pairs of one digit leave together.
#pragma once

#include <cub/block/block_scan.cuh>

#include "src/backend/cuda/passes.cuh"
#include "src/backend/cuda/team_blocks.cuh"

namespace emberkv::detail {

class SortRound {
  static constexpr uint32_t kWarps = kTeamThreads / kWarpSize;
  static constexpr uint32_t kEach = 8;  // Pairs of a tile for each thread.
  static constexpr uint32_t kTile = kEach * kTeamThreads;
  using BlockScan = cub::BlockScan<uint32_t, kTeamThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Shared {
    union {
      std::uint16_t of_warp[kWarps][kDigits];  // How many of each digit; then, in earlier warps.
      uint4 zeros[kWarps][kDigits / 8];
      uint32_t tile[kTile];
    };
    uint32_t starts[kDigits];  // Of each digit in the sorted tile.
    uint32_t shifts[kDigits];  // From a place in the sorted tile to its place among all.
    BlockScan::TempStorage scan;
  };

  __device__ SortRound(const TeamBlocks& team, Shared& shared, uint32_t shift, uint32_t bits)
      : team_(team), shared_(shared), shift_(shift), mask_((1U << bits) - 1) {}

  /// Without `positions`, they count up from `first_position`.
  __device__ void run(const uint32_t* keys, const uint32_t* positions, uint32_t first_position,
                      uint32_t n, Pairs<uint32_t> to) {
    const auto stretch = static_cast<uint32_t>(divide_up(n, team_.count));
    const uint32_t begin = lesser(n, team_.own * stretch);
    const uint32_t end = lesser(n, begin + stretch);
    const bool one_tile = stretch <= kTile;  // Sorting it then counts its digits too.
    uint32_t next = one_tile ? 0 : first_place(count_digits(keys, begin, end));

    uint32_t first = begin;
    do {
      const uint32_t size = lesser(kTile, end - first);
      const auto rounds = static_cast<uint32_t>(divide_up(size, kTeamThreads));
      const uint32_t own = warp() * rounds * kWarpSize + lane();
      const auto has = [&](uint32_t r) { return r < rounds && own + r * kWarpSize < size; };
      uint32_t own_keys[kEach] = {};
      uint32_t own_positions[kEach] = {};
#pragma unroll
      for (uint32_t r = 0; r < kEach; ++r) {
        if (!has(r)) continue;
        const uint32_t i = first + own + r * kWarpSize;
        own_keys[r] = keys[i];
        own_positions[r] = positions != nullptr ? positions[i] : first_position + i;
      }

      uint32_t places[kEach] = {};
      shared_.zeros[warp()][lane()] = shared_.zeros[warp()][kWarpSize + lane()] = uint4{};
#pragma unroll
      for (uint32_t r = 0; r < kEach; ++r) {
        if (r < rounds) places[r] = rank_in_warp(digit_of(own_keys[r]), has(r));
      }
      const uint32_t of_digit = add_up_warps();
      const uint32_t start = exclusive_sum(of_digit);
      if (one_tile) next = team_.count == 1 ? start : first_place(of_digit);
      if (threadIdx.x < kDigits) {
        shared_.starts[threadIdx.x] = start;
        shared_.shifts[threadIdx.x] = next - start;
      }
      next += of_digit;
      __syncthreads();
#pragma unroll
      for (uint32_t r = 0; r < kEach; ++r) {
        const uint32_t digit = digit_of(own_keys[r]);
        if (has(r)) places[r] += shared_.starts[digit] + shared_.of_warp[warp()][digit];
      }

      uint32_t targets[kEach] = {};
      exchange(own_keys, places, has, size, [&](uint32_t r, uint32_t place, uint32_t key) {
        targets[r] = shared_.shifts[digit_of(key)] + place;
        to.keys[targets[r]] = key;
      });
      exchange(own_positions, places, has, size, [&](uint32_t r, uint32_t, uint32_t position) {
        to.positions[targets[r]] = position;
      });
      __syncthreads();
      first += kTile;
    } while (first < end);
  }

 private:
  __device__ static uint32_t warp() { return threadIdx.x / kWarpSize; }
  __device__ static uint32_t lane() { return threadIdx.x % kWarpSize; }
  __device__ uint32_t digit_of(uint32_t key) const { return (key >> shift_) & mask_; }

  // In what follows, thread d speaks for digit d.

  __device__ uint32_t count_digits(const uint32_t* keys, uint32_t begin, uint32_t end) {
    if (threadIdx.x < kDigits) shared_.starts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 8
    for (uint32_t i = begin + threadIdx.x; i < end; i += kTeamThreads) {
      atomicAdd(&shared_.starts[digit_of(keys[i])], 1);
    }
    __syncthreads();
    return threadIdx.x < kDigits ? shared_.starts[threadIdx.x] : 0;
  }

  /// Where the first of this block's `count` pairs with the digit goes.
  __device__ uint32_t first_place(uint32_t count) {
    if (team_.count == 1) return exclusive_sum(count);
    const uint32_t digit = threadIdx.x % kDigits;
    const bool speaks = threadIdx.x < kDigits;
    if (speaks && digit <= mask_) team_.reports[team_.own].bins[digit] = count;
    team_.barrier();

    uint32_t earlier = 0;
    uint32_t all = 0;
    const uint32_t blocks = digit <= mask_ ? team_.count : 0;
#pragma unroll 8
    for (uint32_t block = speaks ? 0 : 1; block < blocks; block += 2) {
      const uint32_t theirs = team_.reports[block].bins[digit];
      all += theirs;
      earlier += block < team_.own ? theirs : 0;
    }
    if (!speaks) {  // These threads have taken the odd blocks.
      shared_.starts[digit] = all;
      shared_.shifts[digit] = earlier;
    }
    __syncthreads();
    earlier += shared_.shifts[digit];
    return earlier + exclusive_sum(speaks ? all + shared_.starts[digit] : 0);
  }

  /// How many earlier pairs of the warp's share have the digit.
  __device__ uint32_t rank_in_warp(uint32_t digit, bool exists) {
    uint32_t alike = __ballot_sync(kAllLanes, exists);
#pragma unroll
    for (uint32_t bit = 0; bit < kDigitBits; ++bit) {
      const bool set = (digit >> bit & 1) != 0;
      const uint32_t those_set = __ballot_sync(kAllLanes, set);
      alike &= set ? those_set : ~those_set;
    }
    const uint32_t earlier_lanes = __popc(alike & ((1U << lane()) - 1));
    std::uint16_t& count = shared_.of_warp[warp()][digit];
    __syncwarp();
    const uint32_t earlier_rounds = count;
    __syncwarp();
    if (exists && earlier_lanes == 0) {
      count = static_cast<std::uint16_t>(earlier_rounds + __popc(alike));
    }
    return earlier_rounds + earlier_lanes;
  }

  /// Returns how many pairs of the tile have the digit.
  __device__ uint32_t add_up_warps() {
    __syncthreads();
    uint32_t total = 0;
    if (threadIdx.x > mask_) return 0;
#pragma unroll 16
    for (uint32_t w = 0; w < kWarps; ++w) {
      const uint32_t own = shared_.of_warp[w][threadIdx.x];
      shared_.of_warp[w][threadIdx.x] = static_cast<std::uint16_t>(total);
      total += own;
    }
    return total;
  }

  __device__ uint32_t exclusive_sum(uint32_t own) {
    uint32_t before = 0;
    BlockScan(shared_.scan).ExclusiveSum(own, before);
    __syncthreads();
    return before;
  }

  /// Puts each thread's words at their places in the tile, and hands them out in that order.
  template <class Has, class Take>
  __device__ void exchange(const uint32_t (&words)[kEach], const uint32_t (&places)[kEach],
                           const Has& has, uint32_t size, const Take& take) {
    __syncthreads();
#pragma unroll
    for (uint32_t r = 0; r < kEach; ++r) {
      if (has(r)) shared_.tile[places[r]] = words[r];
    }
    __syncthreads();
#pragma unroll
    for (uint32_t r = 0; r < kEach; ++r) {
      const uint32_t place = r * kTeamThreads + threadIdx.x;
      if (place < size) take(r, place, shared_.tile[place]);
    }
  }

  const TeamBlocks& team_;
  Shared& shared_;
  uint32_t shift_;
  uint32_t mask_;
};

}  // namespace emberkv::detail
