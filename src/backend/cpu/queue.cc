#include "src/backend/cpu/queue.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

namespace emberkv::detail {
namespace {

constexpr int kDigitBits = 8;
using DigitCounts = std::array<uint32_t, size_t{1} << kDigitBits>;

/// One pass of a stable radix sort. Returns false, with nothing moved, if all keys share the digit.
template <class K>
bool distribute(ThreadPool& threads, Pairs<K> from, Pairs<K> to, size_t n, int shift) {
  const auto digit_of = [&](size_t i) { return static_cast<uint8_t>(from.keys[i] >> shift); };
  const size_t parts = threads.parts(n);

  std::array<DigitCounts, ThreadPool::kMaxParts> places;
  threads.split(n, parts, [&](size_t part, size_t begin, size_t end) {
    places[part].fill(0);
    for (size_t i = begin; i < end; ++i) ++places[part][digit_of(i)];
  });

  uint32_t next = 0;
  for (size_t digit = 0; digit < places[0].size(); ++digit) {
    const uint32_t first = next;
    for (size_t part = 0; part < parts; ++part) next += std::exchange(places[part][digit], next);
    if (next - first == n) return false;
  }

  threads.split(n, parts, [&](size_t part, size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const uint32_t place = places[part][digit_of(i)]++;
      to.keys[place] = from.keys[i];
      to.positions[place] = from.positions[i];
    }
  });
  return true;
}

template <class K>
void copy_pairs(Pairs<K> from, Pairs<K> to, size_t n) {
  std::copy_n(from.keys, n, to.keys);
  std::copy_n(from.positions, n, to.positions);
}

template <class K>
Pairs<K> pairs_in(Temporary temporary, size_t n) {
  auto* keys = reinterpret_cast<K*>(temporary.memory);
  return {keys, reinterpret_cast<uint32_t*>(keys + n)};
}

template <class K>
void radix_sort(ThreadPool& threads, Pairs<K> pairs, size_t n, int bits, Pairs<K> spare) {
  Pairs<K> current = pairs;
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    if (distribute(threads, current, spare, n, shift)) std::swap(current, spare);
  }
  if (current.keys != pairs.keys) copy_pairs(current, pairs, n);
}

}  // namespace

size_t CpuQueue::temporary_bytes(size_t n) { return n * (sizeof(uint64_t) + sizeof(uint32_t)); }

template <class K>
void CpuQueue::sort(K* keys, uint32_t* positions, size_t n, Stability /*stability*/,
                    Temporary temporary) const {
  radix_sort<K>(*threads_, {keys, positions}, n, 8 * sizeof(K), pairs_in<K>(temporary, n));
}

template void CpuQueue::sort(uint32_t*, uint32_t*, size_t, Stability, Temporary) const;
template void CpuQueue::sort(uint64_t*, uint32_t*, size_t, Stability, Temporary) const;

Pairs<uint32_t> CpuTeam::sort_pairs(Pairs<uint32_t> pairs, Pairs<uint32_t> spare, uint32_t n,
                                    int bits) {
  radix_sort(*threads_, pairs, n, bits, spare);
  return pairs;
}

void CpuQueue::scan(const uint8_t* flags, uint32_t* sums, size_t n, Temporary /*temporary*/) const {
  // A team's scan skips items whose value is 0, so each counts itself in the high half.
  CpuTeam(threads_).scan(
      n, [&](size_t i) { return uint64_t{1} << 32 | flags[i]; },
      [&](size_t i, uint64_t own, uint64_t before) {
        sums[i] = static_cast<uint32_t>(before + own);
      });
}

void CpuQueue::select(const uint8_t* flags, uint32_t* indices, uint32_t* count, size_t n,
                      Temporary /*temporary*/) const {
  *count = static_cast<uint32_t>(CpuTeam(threads_).scan(
      n, [&](size_t i) { return uint64_t{flags[i]}; },
      [&](size_t i, uint64_t, uint64_t before) { indices[before] = static_cast<uint32_t>(i); }));
}

}  // namespace emberkv::detail
