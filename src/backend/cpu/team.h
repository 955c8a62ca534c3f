// The CPU's team: the caller runs the program, and shares each pass with the pool. See backend.h.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "emberkv/detail/backend/cpu_passes.h"
#include "src/backend/backend.h"

namespace emberkv::detail {

class CpuTeam : private CpuPasses {
 public:
  static constexpr uint32_t kRowThreads = 1;

  using CpuPasses::CpuPasses;
  using CpuPasses::for_each;

  template <class Value>
  uint64_t sum(size_t n, const Value& value) {
    const size_t parts = threads_->parts(n);
    threads_->split(n, parts, [&](size_t part, size_t begin, size_t end) {
      uint64_t total = 0;
      for (size_t i = begin; i < end; ++i) total += value(i);
      totals_[part] = total;
    });
    return total_before(parts);
  }

  template <class Value, class Visit>
  uint64_t scan(size_t n, const Value& value, const Visit& visit) {
    const uint64_t total = sum(n, value);
    split(n, 0, [&](size_t part, size_t begin, size_t end) {
      if (totals_[part] == 0) return;
      uint64_t before = total_before(part);
      for (size_t i = begin; i < end; ++i) {
        const uint64_t own = value(i);
        if (own != 0) visit(i, own, before);
        before += own;
      }
    });
    return total;
  }

  template <class Bin>
  const uint32_t* histogram(size_t n, const Bin& bin) {
    bins_.fill(0);
    split(n, 0, [&](size_t, size_t begin, size_t end) {
      std::array<uint32_t, kNoBin + 1> own{};
      for (size_t i = begin; i < end; ++i) ++own[bin(i)];
      for (uint32_t b = 0; b < kBins; ++b) {
        if (own[b] != 0) atomic_add(&bins_[b], own[b]);
      }
    });
    return bins_.data();
  }

  template <class Value>
  const uint32_t* table(uint32_t n, const Value& value) {
    for (uint32_t i = 0; i < n; ++i) bins_[i] = value(i);
    return bins_.data();
  }

  template <class Meet>
  void sort(const uint32_t* keys, uint32_t first_position, uint32_t n, int bits, Pairs<uint32_t> to,
            Pairs<uint32_t> spare, const Meet& meet) {
    std::copy_n(keys, n, to.keys);
    std::iota(to.positions, to.positions + n, first_position);
    sort_pairs(to, spare, n, bits);
    for_each(n, [&](size_t i) {
      if (i == 0 || to.keys[i] != to.keys[i - 1]) meet(to.keys[i]);
    });
  }

  /// The result is always in `pairs`.
  Pairs<uint32_t> sort_pairs(Pairs<uint32_t> pairs, Pairs<uint32_t> spare, uint32_t n, int bits);

  template <class Body>
  void finish(const Body& body) {
    body();
  }

 private:
  uint64_t total_before(size_t part) const {
    return std::accumulate(totals_.begin(), totals_.begin() + part, uint64_t{0});
  }

  std::array<uint64_t, ThreadPool::kMaxParts> totals_{};
  std::array<uint32_t, kBins> bins_{};
};

}  // namespace emberkv::detail
