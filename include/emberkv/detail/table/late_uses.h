// Under an epoch policy, a loaded table scores its uses with the checkpoint's epoch, just as the
// saved table would have. They may have come months later, so this list gives them their dates.
#pragma once

#include <cstdint>

#include "emberkv/detail/backend/portable.h"
#include "emberkv/types.h"

namespace emberkv::detail {

/// Stands for the epoch that the program sets next. Until then, a key that has it is of age 0.
constexpr uint32_t kNextEpoch = 0xffffffff;

EMBERKV_SHARED constexpr uint32_t epoch_of(Score score) {
  return static_cast<uint32_t>(score >> 32);
}

class LateUses {
 public:
  /// The scores from `first` to the end of its epoch are from uses at `date`.
  struct Span {
    /// The part of its keys' age that they owe to the pause before their use.
    EMBERKV_SHARED double weight(uint32_t now) const {
      const double saved = epoch_of(first);
      return date >= now ? 1 : (date - saved) / (now - saved);
    }

    Score first = 0;
    uint32_t date = 0;
  };

  EMBERKV_SHARED const Span* begin() const { return spans_; }
  EMBERKV_SHARED const Span* end() const { return spans_ + size_; }

  EMBERKV_SHARED uint32_t date_of(Score score) const {
    EMBERKV_UNROLL(1)
    for (const Span& span : *this) {
      if (epoch_of(span.first) == epoch_of(score) && span.first <= score) return span.date;
    }
    return epoch_of(score);
  }

  /// A full list forgets the span that matters least, as of `now`.
  EMBERKV_SHARED void add(const Span& late, uint32_t now) {
    if (late.date <= epoch_of(late.first)) return;
    uint32_t lightest = 0;
    for (uint32_t i = 0; i < size_; ++i) {
      Span& span = spans_[i];
      if (epoch_of(span.first) == epoch_of(late.first)) {
        span = {lesser(span.first, late.first), greater(span.date, late.date)};
        return;
      }
      if (span.weight(now) < spans_[lightest].weight(now)) lightest = i;
    }
    spans_[size_ < kMost ? size_++ : lightest] = late;
  }

  void add(const LateUses& others, uint32_t now) {
    for (const Span& span : others) add(span, now);
  }

  /// Gives this date to the spans that await one, and drops those that were not late after all.
  EMBERKV_SHARED void settle(uint32_t date) {
    uint32_t kept = 0;
    for (Span span : *this) {
      if (span.date == kNextEpoch) span.date = date;
      if (span.date > epoch_of(span.first)) spans_[kept++] = span;
    }
    size_ = kept;
  }

 private:
  static constexpr uint32_t kMost = 16;

  uint32_t size_ = 0;
  Span spans_[kMost] = {};
};

}  // namespace emberkv::detail
