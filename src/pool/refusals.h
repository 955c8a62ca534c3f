// Remembers how often a full LFU table has refused each key, so that one which keeps coming gets
// in once it has been used as often as a victim.
//
// A slot holds a count in its high half, and a key's fingerprint in the low. A key has two slots,
// and loses them to keys that are refused later. So a count may be forgotten, but is never too high
// unless two keys share both a slot and a fingerprint.
#pragma once

#include "emberkv/detail/table/pool.h"

namespace emberkv::detail {

/// Each of the three steps is a pass, which makes the result the same however threads race.
class Refusal {
 public:
  EMBERKV_SHARED Refusal(const Pool& pool, Key key) {
    const uint64_t hash = mix_bits(static_cast<uint64_t>(key));
    fingerprint_ = hash & Pool::kLowHalf;
    slots_[0] = &pool.refusals[scale_hash(hash, pool.refusal_slots)];
    slots_[1] = &pool.refusals[scale_hash(mix_bits(hash), pool.refusal_slots)];
  }

  EMBERKV_SHARED uint32_t count() const {
    for (const uint64_t* slot : slots_) {
      if ((*slot & Pool::kLowHalf) == fingerprint_) return static_cast<uint32_t>(*slot >> 32);
    }
    return 0;
  }

  EMBERKV_SHARED void clear() const {
    for (uint64_t* slot : slots_) poke(slot, 0);
  }

  /// Of the keys that want a slot in one call, the one with the highest count gets it.
  EMBERKV_SHARED void remember(uint32_t count) const {
    for (uint64_t* slot : slots_) atomic_max(slot, uint64_t{count} << 32 | fingerprint_);
  }

  EMBERKV_SHARED static uint64_t halved(uint64_t slot) {
    return slot >> 33 == 0 ? 0 : slot >> 33 << 32 | (slot & Pool::kLowHalf);
  }

 private:
  uint64_t fingerprint_;
  uint64_t* slots_[2];
};

}  // namespace emberkv::detail
