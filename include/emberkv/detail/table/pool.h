// The pool knows, for every row number, whose row it is, how hot that key is and whether it may go.
#pragma once

#include "emberkv/detail/backend/portable.h"
#include "emberkv/detail/table/calendar.h"
#include "emberkv/detail/table/policy.h"
#include "emberkv/detail/table/shortlist.h"
#include "emberkv/options.h"
#include "emberkv/types.h"

namespace emberkv::detail {

/// What a call knows about its use of each key, by position. Either array may be null.
struct Uses {
  EMBERKV_SHARED uint32_t count(size_t position) const {
    return occurrences != nullptr ? occurrences[position] : 1;
  }

  const Score* given_scores;
  const uint32_t* occurrences;
};

EMBERKV_SHARED inline Score halved(Score score, uint64_t times) {
  return times < 64 ? score >> times : 0;
}

struct Pool {
  // A row's *holds* are its count of pins and these two bits. A row with any hold cannot be taken.
  static constexpr uint32_t kFree = 1U << 31;
  static constexpr uint32_t kMarked = 1U << 30;  // By the running call, which takes the mark back.

  static constexpr Score kLowHalf = 0xffffffff;

  /// The size of `refusals`.
  static uint32_t refusal_slots_for(Policy policy, size_t capacity) {
    if (!counts_uses(policy)) return 0;
    return static_cast<uint32_t>(lesser(greater<size_t>(capacity / 64, 1 << 12), size_t{1} << 22));
  }

  /// What the running call's uses give, under a policy that does not count them or ask the caller.
  EMBERKV_SHARED Score score_now() const {
    return policy == Policy::kEpochLru ? Score{calendar.epoch} << 32 | (clock & kLowHalf) : clock;
  }

  /// An epoch can be set back, and the clock's low half wraps.
  EMBERKV_SHARED bool undercuts_shortlist() const { return score_now() <= shortlist.highest; }

  /// A key's score after a use. A new key's old score is its count of refused uses.
  EMBERKV_SHARED Score score_after(Score old, const Uses& uses, size_t position) const {
    switch (policy) {
      case Policy::kLfu:
        return old + uses.count(position);
      case Policy::kEpochLfu:
        return Score{calendar.epoch} << 32 |
               lesser((old & kLowHalf) + uses.count(position), Score{kLowHalf});
      case Policy::kCustom:
        return uses.given_scores[position];
      default:
        return score_now();
    }
  }

  /// After a false promise of distinct keys, several threads may come with one row.
  EMBERKV_SHARED void record_use(RowNumber row, const Uses& uses, size_t position) const {
    EMBERKV_ASSERT(row < capacity);
    record_epoch(row);
    if (policy == Policy::kCustom && uses.given_scores == nullptr) return;
    poke(&scores[row], score_after(counts_uses(policy) ? peek(&scores[row]) : 0, uses, position));
  }

  EMBERKV_SHARED void record_epoch(RowNumber row) const {
    if (epochs != nullptr) poke(&epochs[row], calendar.use_epoch);
  }

  /// The calendar, with the uses so far.
  EMBERKV_SHARED Calendar calendar_now() const {
    Calendar now = calendar;
    now.note_uses(clock, policy);
    return now;
  }

  /// Between calls, no key's score is above this.
  EMBERKV_SHARED Score highest_score() const {
    return scores_are_clocks(policy) ? clock - 1 : ~Score{0};
  }

  /// How long ago a key was last used: in epochs if the table has any, and else in ticks.
  EMBERKV_SHARED uint64_t age(RowNumber row, Score score) const {
    return age_of(score, epochs != nullptr ? epochs[row] : 0);
  }

  EMBERKV_SHARED uint64_t age_of(Score score, uint32_t tracked_epoch) const {
    if (epochs == nullptr && scores_are_clocks(policy)) {
      return clock - 1 - greater(score, calendar.first_tick);
    }
    const uint32_t last_epoch = epochs != nullptr ? tracked_epoch : calendar.epoch_in(score);
    return last_epoch < calendar.epoch ? calendar.epoch - last_epoch : 0;
  }

  /// Returns false, with nothing changed, if the count would overflow.
  EMBERKV_SHARED bool pin(RowNumber row, uint32_t pins) const {
    EMBERKV_ASSERT(in_use(row));
    const uint32_t before = holds[row];
    if (pins > kMaxPins - before) return false;
    holds[row] = before + pins;
    return true;
  }

  EMBERKV_SHARED void unpin(RowNumber row, uint32_t pins) {
    const uint32_t before = holds[row];
    holds[row] = before - lesser(pins, before);
    if (before > 0 && pins >= before) shortlist.note_unpinned(scores[row]);
  }

  EMBERKV_SHARED bool in_use(RowNumber row) const { return (holds[row] & kFree) == 0; }
  EMBERKV_SHARED uint32_t free_count() const { return capacity - size; }

  /// The j-th row that new keys will get.
  EMBERKV_SHARED RowNumber next_free(size_t j) const {
    EMBERKV_ASSERT(j < free_count());
    return free_rows[size + j];
  }

  /// Where a call lists the j-th row that it frees, before it lowers `size`.
  EMBERKV_SHARED RowNumber& freed(size_t j) const {
    EMBERKV_ASSERT(j < size);
    return free_rows[size - 1 - j];
  }

  /// A call's last step, once it has listed the rows that it freed.
  EMBERKV_SHARED void shrink(uint32_t freed) {
    EMBERKV_ASSERT(freed <= size);
    size -= freed;
    if (size < shortlist.words) shortlist.forget();
  }

  /// Makes a row free in a new or cleared table, or in the part that growth added.
  EMBERKV_SHARED void reset(RowNumber row) const {
    scores[row] = 0;
    holds[row] = kFree;
    free_rows[row] = row;
    if (epochs != nullptr) epochs[row] = 0;
  }

  /// Whether kLfu's counts should halve at the end of a call that adds these uses.
  EMBERKV_SHARED bool decay_is_due(size_t uses) const {
    return policy == Policy::kLfu && half_life != 0 &&
           (uses_since_decay + uses) / capacity >= half_life;
  }

  // By row number.
  Key* keys;
  Score* scores;
  uint32_t* holds;
  uint32_t* epochs;  // Of the last use. Null without Options::track_age.

  RowNumber* free_rows;  // A stack in [size, capacity), with its top at `size`.
  uint32_t capacity;
  Policy policy;
  uint64_t half_life;

  // These live on the device, so that a replayed graph moves them on. Only a call's last step
  // changes them.
  uint32_t size;
  uint64_t clock;
  uint64_t uses_since_decay;
  uint64_t halvings;
  bool ever_pinned;

  bool remembers_refusals;  // False only if all slots are empty.
  uint32_t refusal_slots;
  uint64_t* refusals;  // See src/pool/refusals.h.
  Shortlist shortlist;
  Calendar calendar;
};

}  // namespace emberkv::detail
