// Gives a batch's new keys their rows.
//
// If the new keys outnumber the free rows by some *excess*, that many keys must end up outside the
// table. The pool names candidates for eviction: the coldest rows by its shortlist, or else the
// coldest of each of `excess` samples, or else every row. Of the candidates and the new keys
// together, the `excess` lowest scores lose. A candidate that loses is a victim, and a new key that
// loses is refused; in a tie the candidate loses. The new keys that remain take the free rows and
// then the victims', in order.
//
// Every list comes from a scan, so the result does not depend on how threads are scheduled.
#pragma once

#include "emberkv/detail/table/pool.h"
#include "src/backend/arena.h"
#include "src/pool/refusals.h"
#include "src/pool/selection.h"
#include "src/pool/shortlist.h"
#include "src/pool/victims.h"

namespace emberkv::detail {

/// A batch that has been looked up. Each key that wants a row has the outcome kInserted, for now.
struct ProbedBatch {
  EMBERKV_SHARED Key key(size_t i) const { return keys[key_places != nullptr ? key_places[i] : i]; }

  uint32_t size;
  const Key* keys;
  Uses uses;
  RowNumber* rows;
  Outcome* outcomes;
  const uint32_t* key_places = nullptr;  // If the keys are in another order than the rest.
};

struct InsertionScratch {
  InsertionScratch() = default;
  InsertionScratch(Arena& arena, size_t n) : InsertionScratch(without_new_keys(arena, n, false)) {
    new_keys = arena.take<uint32_t>(n);
  }

  /// Policy::kLru needs only the list of victims.
  static InsertionScratch without_new_keys(Arena& arena, size_t n, bool only_lru) {
    InsertionScratch scratch;
    scratch.victims = arena.take<RowNumber>(n);
    if (only_lru) return scratch;
    scratch.candidates = arena.take<RowNumber>(n);
    scratch.candidate_scores = arena.take<Score>(n);
    scratch.refused_uses = arena.take<uint32_t>(n);
    return scratch;
  }

  /// The share of a batch that begins at `first`.
  EMBERKV_SHARED InsertionScratch from(size_t first, uint32_t* its_new_keys) const {
    InsertionScratch share = *this;
    share.new_keys = its_new_keys;
    share.victims += first;
    if (candidates == nullptr) return share;
    share.candidates += first;
    share.candidate_scores += first;
    share.refused_uses += first;
    return share;
  }

  uint32_t* new_keys = nullptr;  // Positions.
  RowNumber* victims = nullptr;
  RowNumber* candidates = nullptr;
  Score* candidate_scores = nullptr;
  uint32_t* refused_uses = nullptr;  // By position: how many earlier calls have turned away.
};

struct InsertCounts {
  uint32_t hits = 0;  // Occurrences; the rest count keys.
  uint32_t inserted = 0;
  uint32_t evicted = 0;
  uint32_t refused = 0;
};

/// `EvictionSink` hears of each key that ends up outside, numbered from 0 with the victims first:
/// evict_key(j, row, key), evict_score(j, row, score) while the row has the victim's epoch, and
/// refuse(j, position, score).
template <class Team, class EvictionSink>
class Insertion {
 public:
  EMBERKV_SHARED Insertion(Team& team, Pool& pool, const ProbedBatch& batch,
                           const InsertionScratch& scratch, const EvictionSink& sink)
      : team_(team), pool_(pool), batch_(batch), scratch_(scratch), sink_(sink) {}

  /// Changes the batch's rows and outcomes and the pool's arrays. The counters are the caller's.
  EMBERKV_SHARED InsertCounts run() {
    list_new_keys();
    if (counted_.inserted > pool_.free_count()) {
      const uint32_t excess = counted_.inserted - pool_.free_count();
      if (pool_.policy == Policy::kNoEviction) {
        refuse_the_last(excess);
      } else {
        make_room(excess);
      }
    }
    if (counted_.inserted > 0) give_rows();
    return counted_;
  }

 private:
  EMBERKV_SHARED Score refused_uses(uint32_t position) const {
    return recalled_ ? scratch_.refused_uses[position] : 0;
  }

  EMBERKV_SHARED Score score_of(uint32_t position) const {
    return pool_.score_after(refused_uses(position), batch_.uses, position);
  }

  EMBERKV_SHARED void refuse(uint32_t j, uint32_t position) const {
    batch_.outcomes[position] = Outcome::kRefused;
    sink_.refuse(counted_.evicted + j, position, score_of(position));
  }

  /// The scan counts the hits on the side, in its high half.
  EMBERKV_SHARED void list_new_keys() {
    const uint64_t total = team_.scan(
        batch_.size,
        [&](size_t i) -> uint64_t {
          const Outcome outcome = batch_.outcomes[i];
          const uint64_t occurrences = batch_.uses.count(i);
          if (outcome == Outcome::kFound) return occurrences << 32;
          return outcome == Outcome::kInserted ? 1 : 0;
        },
        [&](size_t i, uint64_t own, uint64_t before) {
          if (own != 1) return;
          scratch_.new_keys[static_cast<uint32_t>(before)] = static_cast<uint32_t>(i);
        });
    counted_.hits = static_cast<uint32_t>(total >> 32);
    counted_.inserted = static_cast<uint32_t>(total);
  }

  EMBERKV_SHARED void refuse_the_last(uint32_t excess) {
    counted_.inserted -= excess;
    counted_.refused = excess;
    team_.for_each(excess, [&](size_t j) {
      refuse(static_cast<uint32_t>(j), scratch_.new_keys[counted_.inserted + j]);
    });
  }

  /// Lists the victims.
  EMBERKV_SHARED void make_room(uint32_t excess) {
    if (goes_by_recency(pool_.policy) && ShortlistEviction<Team>::has_room(pool_, excess) &&
        take_from_shortlist(excess)) {
      counted_.evicted = excess;  // Every new key is hotter than all of them.
    } else {
      hold_contest(excess);
    }
  }

  EMBERKV_SHARED bool take_from_shortlist(uint32_t n) {
    ShortlistEviction<Team> list(team_, pool_);
    const bool leaves_enough = batch_.size <= pool_.size;  // Of the keys that it does not name.
    if (pool_.policy == Policy::kLru && leaves_enough) {
      claimed_ = list.claim(n, scratch_.victims, [&](uint32_t j, RowNumber row, Score score) {
        sink_.evict_score(j, row, score);
      });
    }
    return list.take(n - claimed_, scratch_.victims + claimed_);
  }

  EMBERKV_SHARED void hold_contest(uint32_t excess) {
    const bool marks_hits = pool_.policy != Policy::kLru;  // See Evictable.
    if (marks_hits) mark_hits(true);
    if (pool_.remembers_refusals) recall_refusals();
    pick_losers(excess, !goes_by_recency(pool_.policy) &&
                            sample_candidates(team_, pool_, excess, scratch_.candidates,
                                              scratch_.candidate_scores));
    if (marks_hits) mark_hits(false);
    if (counts_uses(pool_.policy) && (recalled_ || counted_.refused > 0)) remember_refusals();
    if (counted_.refused > 0) list_new_keys();
  }

  EMBERKV_SHARED void recall_refusals() {
    const uint64_t uses = team_.sum(counted_.inserted, [&](size_t j) {
      const uint32_t position = scratch_.new_keys[j];
      return scratch_.refused_uses[position] = Refusal(pool_, batch_.key(position)).count();
    });
    recalled_ = uses > 0;
  }

  EMBERKV_SHARED void remember_refusals() {
    team_.for_each(counted_.inserted,
                   [&](size_t j) { Refusal(pool_, batch_.key(scratch_.new_keys[j])).clear(); });
    team_.for_each(counted_.inserted, [&](size_t j) {
      const uint32_t position = scratch_.new_keys[j];
      if (j == 0) pool_.remembers_refusals = true;
      if (batch_.outcomes[position] != Outcome::kRefused) return;
      const Score uses = refused_uses(position) + batch_.uses.count(position);
      Refusal(pool_, batch_.key(position))
          .remember(static_cast<uint32_t>(lesser(uses, Score{Pool::kLowHalf})));
    });
  }

  EMBERKV_SHARED void mark_hits(bool marked) {
    team_.for_each(batch_.size, [&](size_t i) {
      if (batch_.outcomes[i] != Outcome::kFound) return;
      uint32_t& holds = pool_.holds[batch_.rows[i]];
      holds = marked ? holds | Pool::kMarked : holds & ~Pool::kMarked;
    });
  }

  EMBERKV_SHARED void pick_losers(uint32_t excess, bool sampled) {
    const Evictable evictable(pool_);
    const size_t candidates = sampled ? excess : pool_.capacity;
    const auto candidate = [&](size_t c) {
      return sampled ? Contender{true, scratch_.candidate_scores[c]} : evictable(c);
    };
    const auto new_key = [&](size_t j) { return Contender{true, score_of(scratch_.new_keys[j])}; };

    Threshold threshold = find_threshold(
        team_, candidates + counted_.inserted, excess,
        [&](size_t i) { return i < candidates ? candidate(i) : new_key(i - candidates); });
    counted_.evicted =
        apply_threshold(team_, candidates, threshold, candidate, [&](size_t c, uint32_t j) {
          scratch_.victims[j] = sampled ? scratch_.candidates[c] : static_cast<RowNumber>(c);
        });
    if (counted_.evicted == excess) return;
    counted_.refused =
        apply_threshold(team_, counted_.inserted, threshold, new_key,
                        [&](size_t n, uint32_t j) { refuse(j, scratch_.new_keys[n]); });
  }

  /// Scores and keys are items of their own. A GPU is slower to change both of a row at one time.
  EMBERKV_SHARED void give_rows() {
    const uint32_t n = counted_.inserted;
    const uint32_t free_count = pool_.free_count();
    team_.for_each(size_t{2} * n, [&](size_t item) {
      const auto j = static_cast<uint32_t>(item);
      j < n ? give_score(j, free_count) : give_key(j - n, free_count);
    });
  }

  EMBERKV_SHARED void give_score(uint32_t j, uint32_t free_count) const {
    const uint32_t position = scratch_.new_keys[j];
    const RowNumber row = j < free_count ? pool_.next_free(j) : scratch_.victims[j - free_count];
    if (j < free_count) {
      pool_.holds[row] = 0;
      pool_.scores[row] = score_of(position);
    } else if (j - free_count >= claimed_) {
      sink_.evict_score(j - free_count, row, exchange(&pool_.scores[row], score_of(position)));
    }
    pool_.record_epoch(row);
    batch_.rows[position] = row;
  }

  EMBERKV_SHARED void give_key(uint32_t j, uint32_t free_count) const {
    const Key key = batch_.key(scratch_.new_keys[j]);
    if (j < free_count) {
      pool_.keys[pool_.next_free(j)] = key;
    } else {
      const RowNumber row = scratch_.victims[j - free_count];
      sink_.evict_key(j - free_count, row, exchange(&pool_.keys[row], key));
    }
  }

  Team& team_;
  Pool& pool_;
  const ProbedBatch& batch_;
  const InsertionScratch& scratch_;
  const EvictionSink& sink_;
  InsertCounts counted_;
  uint32_t claimed_ = 0;   // The first victims, which have their new scores already.
  bool recalled_ = false;  // Whether `refused_uses` is filled in.
};

}  // namespace emberkv::detail
