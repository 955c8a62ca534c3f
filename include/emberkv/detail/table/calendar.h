// How a table's epoch changes, when the program sets it and when a load brings one.
//
// A table does not know the time while its epoch is that of a checkpoint, which may be months old,
// nor after rows have come without their ages. If its uses kept such an epoch, the next expiry
// would erase keys that had just been trained. So they await the next epoch that is set. The same
// danger meets the uses from before a clock starts, which are dated then.
#pragma once

#include "emberkv/detail/table/dates.h"
#include "emberkv/detail/table/policy.h"

namespace emberkv::detail {

struct Calendar : Dates {
  EMBERKV_SHARED bool awaits_epoch() const { return use_epoch == kNextEpoch; }

  /// Whether a load must not take the epoch back. Any other may count steps, which do go back.
  bool knows_time() const { return is_set && (is_unix_time(epoch) || !was_used); }

  /// Catches up with the pool's clock. It comes before a save, and before set() or load().
  EMBERKV_SHARED void note_uses(uint64_t clock, Policy policy) {
    if (clock > noted_clock) note_use(policy);
    noted_clock = greater(clock, noted_clock);
  }

  /// A use that does not tick the clock must call this itself.
  EMBERKV_SHARED void note_use(Policy policy) {
    was_used = has_own_uses = true;
    if (!awaits_epoch() || !scores_have_epochs(policy) || is_undated(epoch)) return;
    // A count does not show whether its use came before the load or after it.
    const uint32_t tick = goes_by_recency(policy) ? static_cast<uint32_t>(noted_clock) : 0;
    late_uses.add({Score{epoch} << 32 | tick, kNextEpoch}, epoch);
  }

  /// Whether the program goes on from the checkpoint's epoch as if it had never stopped: it has
  /// gone back with the load, or else keeps the saved run's beat.
  EMBERKV_SHARED bool resumes_with(uint32_t next) const {
    if (next <= epoch) return false;
    return taken_back != 0 ? next < taken_back && !lacks_ages() : next - epoch == step;
  }

  /// What set(next) does to the keys.
  EMBERKV_SHARED Dating dating_for(uint32_t next) const {
    if (starts_clock(epoch, next)) return {next, next};
    return awaits_epoch() ? Dating{resumes_with(next) ? epoch : next} : Dating{};
  }

  EMBERKV_SHARED void set(uint32_t next) {
    const bool starts = starts_clock(epoch, next);
    late_uses.settle(dating_for(next).date);
    if (!may_be_date(next)) {
      step = 0;
    } else if (next > epoch && !starts && !awaits_epoch()) {
      step = next - epoch;
    }
    first_time = starts ? next : lesser(first_time, next);
    epoch = use_epoch = next;
    taken_back = 0;
    is_set = true;
  }

  /// `clock` is the pool's new one. Returns what it does to the keys, if the table `keeps` them.
  Dating load(const Dates& saved, uint64_t clock, bool keeps) {
    const Calendar before = *this;
    static_cast<Dates&>(*this) = saved;
    has_own_uses = has_own_uses && keeps;
    if (has_own_uses) late_uses.add(before.late_uses, epoch);
    noted_clock = clock;
    is_set = before.is_set && epoch == before.epoch;
    taken_back = greater(taken_back, before.is_set ? before.epoch : before.taken_back);
    if (taken_back <= epoch) taken_back = 0;
    fit_to(clock);

    if (taken_back != 0 || (lacks_ages() && !may_be_date(epoch))) {
      use_epoch = kNextEpoch;
    } else if (epoch != before.epoch) {
      use_epoch = may_be_date(epoch) ? kNextEpoch : epoch;
    }
    late_uses.settle(use_epoch);

    // A delta may skip from epoch 0 to a count that the saved run reached in small steps.
    if (starts_clock(before.epoch, epoch) && (lacks_ages() || is_unix_time(epoch))) {
      return {use_epoch, epoch};
    }
    return before.awaits_epoch() ? Dating{use_epoch} : Dating{};
  }

  uint32_t use_epoch = 0;  // What a use leaves in Pool::epochs: `epoch` or kNextEpoch.
  bool is_set = false;     // Whether the program set `epoch`.
  bool was_used = false;
  bool has_own_uses = false;  // Whether it was used since a load last replaced its keys.
  uint64_t noted_clock = 1;

 private:
  /// Fills in what a checkpoint may leave out, and keeps the rest within its range.
  void fit_to(uint64_t clock) {
    constexpr uint64_t kMoreThanAnyCountOfCalls = uint64_t{1} << 56;
    if (first_tick >= clock || (first_tick == 0 && clock > kMoreThanAnyCountOfCalls)) {
      first_tick = clock - 1;
    }
    if (!may_be_date(epoch)) step = 0;
    if (lacks_ages()) return;
    const bool lacks_time = is_unix_time(epoch) && !is_unix_time(first_time);
    first_time = lacks_time ? epoch : lesser(first_time, epoch);
  }
};

}  // namespace emberkv::detail
