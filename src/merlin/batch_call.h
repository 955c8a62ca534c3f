// One call on a batch of keys: make its scores, run the native call, and answer in the caller's
// terms. Each step is left out where the call has no need of it.
#pragma once

#include "src/merlin/answers.h"
#include "src/merlin/native_table.h"
#include "src/table/calls/traits.h"

namespace emberkv::detail {

/// Whether the native call can take the request as it is.
inline bool is_native(const MerlinRequest& request) {
  return traits_of(request.call).kind != Kind::kUse && request.scores_out == nullptr &&
         request.missed_count == nullptr;
}

template <class Backend>
class BatchCall {
  using Queue = typename Backend::Queue;

 public:
  /// Checks what the layer's own passes will touch. The native call checks the rest.
  BatchCall(NativeTable<Backend>& table, const MerlinSetup& setup, const MerlinRequest& request)
      : table_(table),
        request_(request),
        call_(traits_of(request.call)),
        n_(request.batch.size),
        narrow_(setup.narrow_scores),
        checks_(table.internal(), call_.name),
        sets_clock_(call_.kind == Kind::kUse && setup.strategy == EvictStrategy::kLru),
        scorer_{table.root(),
                request.batch.keys,
                request.accumulate,
                call_.kind == Kind::kUse ? score_rule(setup.strategy, request, checks_)
                                         : ScoreRule::kKeep,
                {request.scores_in, narrow_},
                request.epoch} {
    check_buffers();
  }

  /// Returns the count of evicted keys, if the request asks for it.
  size_t run(Stream stream) {
    {
      const auto guard = table_.guard(stream);
      if (request_.returns_count) checks_.outside_capture(guard, "a call that waits");
      table_.borrow(guard, [&](Arena& arena) { lay_out(arena); });
      prepare_scores(guard.queue());
    }
    const Request native = native_request();
    table_.core().run(native, stream);
    if (!answers_positions() && count_ == nullptr && evicted_scores_ == nullptr) return 0;

    const auto guard = table_.guard(stream);
    answer(guard.queue(), native);
    return request_.returns_count ? fetch(guard.queue(), count_) : 0;
  }

 private:
  using Usage = Checks::Usage;
  using Need = Checks::Need;

  void check_buffers() {
    const auto output = [&](const char* name, const auto* array, size_t n) {
      checks_.array(name, array, n, Usage::kOutput, Need::kOptional);
    };
    checks_.at_most("n", n_, "kMaxBatch", kMaxBatch);
    checks_.array("keys", request_.batch.keys, n_, Usage::kInput, Need::kRequired);
    if (request_.call == Call::kAccumOrAssign) {
      checks_.array("accum_or_assigns", request_.accumulate, n_, Usage::kInput, Need::kRequired);
    }
    if (request_.scores_out != request_.scores_in) {
      scorer_.given.check(checks_, "scores", n_, Usage::kInput);
    }
    for_caller(request_.scores_out).check(checks_, "scores", n_, Usage::kOutput);
    for_caller(request_.evicted_scores).check(checks_, "evicted_scores", n_, Usage::kOutput);
    output("founds", request_.was_found, n_);
    output("founds", request_.found, n_);
    output("missed_size", request_.missed_count, 1);
    output("locked_key_ptrs", request_.locks, n_);
    output("succeededs", request_.locked, n_);
    checks_.buffers(table_.internal().backend());
  }

  CallerScores<void> for_caller(void* scores) const { return {scores, narrow_}; }

  bool runs_as_lru() const {
    return scorer_.rule == ScoreRule::kTime && request_.accumulate == nullptr;
  }

  bool makes_scores() const {
    if (call_.kind != Kind::kUse || request_.scoring == Scoring::kUnchanged) return false;
    const bool ready = scorer_.rule == ScoreRule::kGiven && !narrow_;
    return request_.accumulate != nullptr || !(ready || runs_as_lru());
  }

  bool flags_new_keys() const { return scorer_.rule == ScoreRule::kCount && call_.inserts(); }

  bool answers_positions() const {
    return flags_new_keys() || request_.was_found != nullptr || request_.scores_out != nullptr ||
           request_.locks != nullptr;
  }

  void lay_out(Arena& arena) {
    if (makes_scores()) made_ = arena.take<Score>(n_);
    if (scorer_.counts()) {
      grouping_ = Grouping(arena, n_);
      temporary_ = Temporary::take(arena, Queue::temporary_bytes(n_));
      scorer_.groups = grouping_.groups;
      scorer_.totals = arena.take<Score>(n_);
    }
    if (answers_positions()) {
      rows_ = arena.take<RowNumber>(n_);
      outcomes_ = arena.take<Outcome>(n_);
    }
    if (request_.evicted_scores != nullptr && (narrow_ || flags_new_keys())) {
      evicted_scores_ = arena.take<Score>(n_);
    }
    if (request_.returns_count || request_.missed_count != nullptr) count_ = arena.take<size_t>(1);
  }

  void prepare_scores(const Queue& queue) const {
    if (sets_clock_) {
      const bool may_lower_scores = scorer_.rule == ScoreRule::kGiven ||
                                    (scorer_.rule == ScoreRule::kKeep && call_.inserts());
      queue.for_each(1, SetClock{table_.root(), runs_as_lru() ? Policy::kLru : Policy::kCustom,
                                 may_lower_scores});
    }
    if (scorer_.totals != nullptr) {
      find_leaders(queue, scorer_.keys, table_.internal().hash_seed(), request_.few_repeats,
                   grouping_, temporary_);
      fill(queue, scorer_.totals, n_, Score{0});
      queue.for_each(n_, AddUpCounts{scorer_});
    }
    if (made_ != nullptr) queue.for_each(n_, MakeScores{scorer_, made_});
  }

  const Score* native_scores() const {
    if (made_ != nullptr) return made_;
    // The native checks want an array, though nothing reads it under kLru.
    if (runs_as_lru()) return reinterpret_cast<const Score*>(request_.batch.keys);
    return static_cast<const Score*>(request_.scores_in);
  }

  Request native_request() const {
    Request native = request_;  // NOLINT(*-slicing)
    native.batch.scores = native_scores();
    native.results.row_numbers = rows_;
    native.results.outcomes = outcomes_;
    native.evicted.scores =
        evicted_scores_ != nullptr ? evicted_scores_ : static_cast<Score*>(request_.evicted_scores);
    if (request_.returns_count) native.evicted.count = count_;
    if (request_.missed_count != nullptr) native.results.missed.count = count_;
    return native;
  }

  void answer(const Queue& queue, const Request& native) const {
    if (answers_positions()) {
      queue.for_each(n_, AnswerPosition{table_.root(), rows_, outcomes_, scorer_.groups,
                                        flags_new_keys() ? made_ : nullptr, request_.was_found,
                                        for_caller(request_.scores_out), request_.locks,
                                        request_.locked, call_.inserts()});
    }
    if (evicted_scores_ != nullptr) {
      queue.for_each(n_, AnswerEvictedScore{native.evicted.count, evicted_scores_,
                                            for_caller(request_.evicted_scores)});
    }
    if (request_.missed_count != nullptr) {
      queue.for_each(1, CopyCount<size_t, int>{count_, request_.missed_count});
    }
  }

  NativeTable<Backend>& table_;
  const MerlinRequest& request_;
  const CallTraits call_;
  const size_t n_;
  const bool narrow_;
  typename InternalTable<Backend>::CallChecks checks_;
  const bool sets_clock_;
  Scorer scorer_;

  // In the scratch; null where the call has no need.
  Score* made_ = nullptr;
  Grouping grouping_;
  Temporary temporary_;
  RowNumber* rows_ = nullptr;
  Outcome* outcomes_ = nullptr;
  Score* evicted_scores_ = nullptr;
  size_t* count_ = nullptr;
};

}  // namespace emberkv::detail
