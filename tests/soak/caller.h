// One thread of the soak.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "tests/soak/passes.h"

namespace emberkv::testing::soaking {

/// A call that was denied memory has changed nothing, so the audit counts only the one that works.
template <class Call>
auto until_granted(const Call& call) {
  for (;;) {
    try {
      return call();
    } catch (const OutOfMemory&) {
      continue;
    }
  }
}

class Caller {
 public:
  Caller(HashTable<Value>& table, const TestStream& stream, unsigned number, uint64_t seed)
      : table_(table), stream_(stream), random_(seed), family_(kOwn + number) {
    const Counts zeros{};
    copy_bytes(device_, b_.counts, &zeros, sizeof(zeros));
  }

  uint64_t keys_called() const { return keys_called_; }

  /// Waits.
  Counts counts() const {
    stream_.wait();
    Counts counts{};
    copy_bytes(device_, &counts, b_.counts, sizeof(counts));
    return counts;
  }

  void call_at_random() {
    const uint64_t kind = below(40);
    if (kind < 20) return insert();
    if (kind < 26) return update();
    if (kind < 32) return read();
    if (kind < 34) return rewrite_own_keys();
    if (kind < 36) return prefetch();
    if (kind < 37) return pin();
    if (kind < 38) return remove();
    if (kind < 39) return scan();
    administer();
  }

  /// Checks every row, and counts as seen each key that a find agrees on. No other call may run.
  void audit() {
    for (size_t first = 0; first < table_.capacity(); first += most_) {
      make_batch({kShared, 1, 1, most_, 0});
      const Entries<Value> page{b_.out.count, b_.keys, b_.rows};
      until_granted([&] { table_.export_batch({first, most_}, page, {}, on_); });
      table_.contains({b_.keys, most_}, b_.flags, on_);
      pass(most_, CountFindable{b_});
    }
    for_each(table_, CheckRow{b_.counts}, on_);
  }

 private:
  void insert() {
    const uint64_t kind = below(5);
    const Batch batch =
        draw(kind == 0 ? kBlank : kShared, kind == 1 ? Rows::kEither : Rows::kWhole);
    until_granted([&] {
      if (kind == 0) table_.find_or_insert(batch, results_, context());
      if (kind == 1) table_.accum_or_assign(batch, b_.rows, b_.flags, results_, context());
      if (kind == 2) table_.insert_or_assign(batch, b_.rows, results_, context());
      if (kind == 3) table_.find_or_insert(batch, b_.rows, results_, context());
      if (kind == 4) table_.insert_and_evict(batch, b_.rows, b_.out, results_, context());
    });
    count_inserted();
    if (kind == 3) pass(batch.size, CheckRows{b_, -1});
    if (kind == 4) pass(batch.size, CheckEntry{b_});
  }

  void update() {
    const uint64_t kind = below(5);
    const Batch batch = draw(kShared, kind < 2 ? Rows::kDeltas : Rows::kWhole);
    until_granted([&] {
      if (kind == 0) table_.scatter_add(batch, b_.rows, results_, context());
      if (kind == 1) scatter(table_, batch, b_.rows, Add{}, results_, context());
      if (kind == 2) table_.assign(batch, b_.rows, results_, context());
      if (kind == 3) table_.assign_scores(batch, results_, context());
      if (kind == 4) table_.find_and_update(batch, b_.rows, results_, context());
    });
    if (kind == 4) pass(batch.size, CheckRows{b_, -1});
  }

  void read() { find(without_scores(draw(below(4) == 0 ? kBlank : kShared, Rows::kDeltas)), -1); }

  void find(const Batch& batch, Value version) {
    Results<Value> results = results_;
    if (below(2) == 0) results.missed = {b_.out.count, b_.out.keys};
    until_granted([&] { table_.find(batch, b_.rows, results, context()); });
    pass(batch.size, CheckRows{b_, version});
  }

  /// Nobody else writes these, so a row that is there must be the last one written.
  void rewrite_own_keys() {
    const size_t n = most_ / 16;
    const Draw all{family_, n, n, n, random_()};
    find(without_scores(make_batch(all, Rows::kDeltas)), version_);
    const Batch batch = make_batch(all, Rows::kWhole, ++version_);
    if (below(2) == 0) until_granted([&] { table_.prefetch(without_scores(batch), on_); });
    until_granted([&] { table_.insert_or_assign(batch, b_.rows, results_, context()); });
    count_inserted();
  }

  void prefetch() {
    const Batch batch = without_scores(draw(kShared));
    until_granted([&] { table_.prefetch(batch, on_); });
  }

  void pin() {
    const Batch pinned = without_scores(draw(family_, Rows::kWhole, most_ / 16));
    const Draw its_draw = draw_;
    until_granted([&] { table_.pin(pinned, {b_.pin_outcomes}, context()); });
    insert();
    remove();
    make_batch(its_draw);
    table_.contains(pinned, b_.flags, context());
    pass(pinned.size, CheckStillThere{b_});
    until_granted([&] { table_.unpin(pinned, {}, context()); });
  }

  void remove() {
    const uint64_t kind = below(5);
    if (kind == 0) {
      const Batch batch = without_scores(draw(kShared));
      until_granted([&] { table_.erase(batch, b_.outcomes, context()); });
      return pass(draw_.distinct, CountOutcome{b_, Outcome::kFound, &b_.counts->keys_erased});
    }
    if (kind == 1) {
      table_.evict(below(most_), b_.out, on_);  // The statistics count these.
      return pass(most_, CheckEntry{b_});
    }
    if (kind == 2 && policy_ != Policy::kLfu && policy_ != Policy::kCustom) {
      table_.expire(100 + below(100), b_.out.count, on_);
    } else if (kind == 3) {
      erase_if(table_, OneIn64{random_()}, b_.out.count, on_);
    } else {
      table_.erase_if(one_in_64(), b_.out.count, on_);
    }
    pass(1, CountErased{b_});
  }

  void scan() {
    const uint64_t kind = below(5);
    const Page page{below(table_.max_capacity()), most_};
    until_granted([&] {
      if (kind == 0) table_.export_batch(page, b_.out, {}, context());
      if (kind == 1) export_if(table_, page, b_.out, OneIn64{page.first}, context());
      if (kind == 2) table_.count_if({}, b_.out.count, on_);
      if (kind == 3) count_if(table_, OneIn64{page.first}, b_.out.count, on_);
      if (kind == 4) for_each(table_, CheckRow{b_.counts}, on_);
    });
    if (kind < 2) pass(most_, CheckEntry{b_});
  }

  void administer() {
    const size_t more = std::min(table_.size(on_) + below(most_), table_.max_capacity());
    until_granted([&] { table_.reserve(more, on_); });
    if (policy_ == Policy::kEpochLru || policy_ == Policy::kEpochLfu)
      table_.set_epoch(++epoch_, on_);
  }

  /// Ranges of every size make some keys far hotter than others. Batches have every size too.
  Batch draw(unsigned family, Rows rows = Rows::kWhole, uint64_t range = 0) {
    if (range == 0) range = 4 * table_.max_capacity() >> below(8);
    const size_t size = 1 + below(below(4) == 0 ? most_ >> below(12) : most_);
    const size_t distinct = std::min<size_t>(below(2) == 0 ? size : 1 + below(size), range);
    return make_batch({family, range, distinct, size, random_()}, rows,
                      static_cast<Value>(below(1000)));
  }

  Batch make_batch(const Draw& draw, Rows rows = Rows::kWhole, Value version = 0) {
    draw_ = draw;
    keys_called_ += draw.size;
    pass(draw.size, MakeBatch{b_, draw, rows, version});
    const Score* scores = policy_ == Policy::kCustom ? b_.scores : nullptr;
    return {b_.keys, draw.size, scores, draw.distinct == draw.size};
  }

  static Batch without_scores(const Batch& batch) {
    return {batch.keys, batch.size, nullptr, batch.distinct};
  }

  Filter one_in_64() {
    Filter filter;
    filter.key_mask = 63 << 8;
    filter.key_pattern = static_cast<Key>(below(64) << 8);
    return filter;
  }

  void count_inserted() {
    pass(draw_.distinct, CountOutcome{b_, Outcome::kInserted, &b_.counts->keys_in});
  }

  Context context() { return {on_, family_ % 4 == 0 ? workspace_ : Workspace{}}; }
  uint64_t below(uint64_t end) { return random_() % std::max<uint64_t>(end, 1); }

  template <class Body>
  void pass(size_t n, const Body& body) {
    run_pass(device_, on_, n, body);
  }

  template <class T>
  T* take(size_t n) {
    const auto give_back = [device = device_](void* memory) { free_on(device, memory); };
    memory_.emplace_back(allocate_on(device_, n * sizeof(T)), give_back);
    return static_cast<T*>(memory_.back().get());
  }

  HashTable<Value>& table_;
  const TestStream& stream_;
  std::mt19937_64 random_;
  const unsigned family_;

  const Stream on_ = stream_.get();
  const Device device_ = table_.device();
  const Policy policy_ = table_.core().options().policy;
  const size_t most_ = table_.max_capacity() / 8;  // Keys in a batch.

  std::vector<std::shared_ptr<void>> memory_;
  const Buffers b_{take<Key>(most_),
                   take<Score>(most_),
                   take<Value>(most_* kDim),
                   take<bool>(most_),
                   take<Outcome>(most_),
                   take<Outcome>(most_),
                   {take<size_t>(1), take<Key>(most_), take<Value>(most_* kDim)},
                   take<Counts>(1)};
  const Results<Value> results_{b_.outcomes};
  const Workspace workspace_{take<std::byte>(table_.workspace_bytes(most_)),
                             table_.workspace_bytes(most_)};

  Draw draw_{};
  Value version_ = 0;
  std::uint32_t epoch_ = 0;
  uint64_t keys_called_ = 0;
};

}  // namespace emberkv::testing::soaking
