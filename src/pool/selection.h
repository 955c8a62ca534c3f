// Picks the k lowest of many scores exactly, without sorting them: a radix selection.
#pragma once

#include "emberkv/types.h"
#include "src/backend/backend.h"

namespace emberkv::detail {

/// One item of a selection. An item that is not eligible is never picked.
struct Contender {
  bool eligible;
  Score score;
};

/// Picks every score below `low`, and the first `ties` of those in [low, high].
struct Threshold {
  Score low;
  Score high;
  uint32_t ties;
};

/// Finds the threshold that picks the k lowest of contender(0) to contender(n - 1), or all if there
/// are fewer. The first pass finds how many bits the threshold has, and each further pass eight of
/// them.
template <class Team, class ContenderAt>
EMBERKV_SHARED Threshold find_threshold(Team& team, size_t n, uint32_t k,
                                        const ContenderAt& contender) {
  uint32_t ties = k;
  uint32_t bin = 0;
  const auto skip_picked_bins = [&](const uint32_t* counts) {
    for (bin = 0; bin < kBins && counts[bin] < ties; ++bin) ties -= counts[bin];
  };

  const uint32_t* counts = team.histogram(n, [&](size_t i) {
    const Contender r = contender(i);
    return r.eligible ? static_cast<uint32_t>(bit_width(r.score)) : uint32_t{kNoBin};
  });
  skip_picked_bins(counts);
  if (bin == kBins) return {0, ~Score{0}, k};

  uint32_t open_bits = bin == 0 ? 0 : bin - 1;
  Score low = bin == 0 ? 0 : Score{1} << open_bits;
  while (open_bits > 0 && counts[bin] > ties) {
    const uint32_t shift = open_bits - lesser(open_bits, 8U);
    counts = team.histogram(n, [&](size_t i) {
      const Contender r = contender(i);
      const bool undecided = r.eligible && (r.score ^ low) >> open_bits == 0;
      return undecided ? static_cast<uint32_t>((r.score ^ low) >> shift) : uint32_t{kNoBin};
    });
    skip_picked_bins(counts);
    low |= Score{bin} << shift;
    open_bits = shift;
  }
  return {low, low | ((Score{1} << open_bits) - 1), ties};
}

/// Calls pick(i, j) for the j-th contender that the threshold picks, in order, and returns how many
/// there were. The ties that it used are taken out of the threshold, which can then go on to other
/// contenders.
template <class Team, class ContenderAt, class Pick>
EMBERKV_SHARED uint32_t apply_threshold(Team& team, size_t n, Threshold& threshold,
                                        const ContenderAt& contender, const Pick& pick) {
  // One scan counts both: those below the threshold in its high half, and the ties in its low half.
  constexpr uint64_t kBelow = uint64_t{1} << 32;
  const Threshold given = threshold;  // A GPU keeps copies in registers.
  const auto ties_in = [](uint64_t sum) { return static_cast<uint32_t>(sum); };
  const auto picked_in = [=](uint64_t sum) {
    return static_cast<uint32_t>(sum >> 32) + lesser(ties_in(sum), given.ties);
  };
  const uint64_t total = team.scan(
      n,
      [=](size_t i) -> uint64_t {
        const Contender r = contender(i);
        const uint64_t own = r.score < given.low ? kBelow : 1;
        return r.eligible && r.score <= given.high ? own : 0;
      },
      [=](size_t i, uint64_t own, uint64_t before) {
        if (own == kBelow || ties_in(before) < given.ties) pick(i, picked_in(before));
      });
  const uint32_t picked = picked_in(total);
  threshold.ties -= lesser(ties_in(total), threshold.ties);
  return picked;
}

}  // namespace emberkv::detail
