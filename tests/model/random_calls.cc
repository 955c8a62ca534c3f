#include "tests/model/random_calls.h"

#include <random>
#include <set>
#include <string_view>

#include "tests/model/model.h"

namespace emberkv::testing {
namespace {

class RandomCaller {
 public:
  explicit RandomCaller(const Script& script)
      : script_(script), random_(script.seed), driver_(script.options), model_(script.options) {
    driver_.through_graphs = script.through_graphs;
  }

  std::uint64_t step() {
    digest_ = 0;
    driver_.offset = below(3);
    driver_.lend_workspace = below(4) == 0;
    if (below(3) == 0) prefetch();
    const std::size_t choice = below(100);
    if (choice < 45) {
      batch_call(kInsertingCalls[below(kInsertingCalls.size())]);
    } else if (choice < 82) {
      batch_call(kBatchCalls[below(kBatchCalls.size())]);
    } else {
      other_call();
      model_.expect_listing(noted(driver_.contents()));
    }
    model_.expect_statistics(driver_.table.statistics(driver_.stream.get()));
    return digest_;
  }

  double victim_warmth() const { return model_.victim_warmth(); }

 private:
  std::size_t below(std::size_t n) { return random_() % n; }
  Policy policy() const { return script_.options.policy; }
  std::size_t capacity() const { return driver_.table.capacity(); }

  template <class T>
  void note(const std::vector<T>& values) {
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                                 values.size() * sizeof(T));
    digest_ = digest_ * 31 + std::hash<std::string_view>{}(bytes);
  }

  Listing<Model::Value> noted(Listing<Model::Value> listing) {
    note(listing.keys);
    note(listing.rows);
    note(listing.scores);
    return listing;
  }

  /// Batches from nothing to twice the table, of keys that are spread out or a few hot ones.
  Keys random_keys() {
    const std::size_t shape = below(10);
    const std::size_t most = shape < 6 ? capacity() / 16 + 4 : (shape < 9 ? 4 : 2 * capacity());
    const std::size_t universe = below(4) == 0 ? 1 + below(40) : 3 * driver_.table.max_capacity();
    Keys keys(below(most + 1));
    for (Key& key : keys) key = static_cast<Key>((below(universe) - 2) * 0x0101010101010101);
    return keys;
  }

  Input<Model::Value> random_input(Call call) {
    Input<Model::Value> input{random_keys()};
    if (below(3) == 0) {
      std::set<Key> seen;
      const auto repeats = [&](Key key) { return !seen.insert(key).second; };
      input.keys.erase(std::remove_if(input.keys.begin(), input.keys.end(), repeats),
                       input.keys.end());
      input.distinct = script_.promise_when_distinct;
    }
    const std::size_t n = input.keys.size();
    input.rows.resize(n * script_.options.dim);
    for (auto& element : input.rows) element = static_cast<Model::Value>(random_());
    for (std::size_t i = 0; i < n; ++i) input.accumulate.push_back(below(2));

    const bool optional = call == Call::kAssign || call == Call::kScatterAdd;
    if (policy() == Policy::kCustom && (!optional || below(2) == 0)) {
      const std::size_t dropped_bits = std::vector<std::size_t>{0, 0, 40, 61}[below(4)];
      for (std::size_t i = 0; i < n; ++i) input.scores.push_back(random_() >> dropped_bits);
    }
    return input;
  }

  /// It stays under way during the next calls, none of which may be able to tell.
  void prefetch() { driver_.prefetch(below(2) == 0 ? random_keys() : driver_.contents().keys); }

  void batch_call(Call call) {
    SCOPED_TRACE("Call " + std::to_string(static_cast<int>(call)));
    const Input<Model::Value> input = random_input(call);
    const Reply<Model::Value> reply = driver_.call(call, input);
    // The listing touches every row, which would make a later commit drop all its moves.
    if (below(2) == 0) driver_.prefetch({});
    const Listing<Model::Value> after = driver_.contents();
    model_.follow(call, input, reply, after);
    model_.expect_listing(noted(after));
    note(reply.outcomes);
    note(reply.row_numbers);
    note(reply.rows);
    noted(reply.evicted);
  }

  Filter random_filter() {
    Filter filter;
    filter.key_mask = static_cast<Key>(below(32));
    filter.key_pattern = static_cast<Key>(below(32)) & filter.key_mask;
    if (model_.entries().empty()) return filter;
    const auto& [key, entry] =
        *std::next(model_.entries().begin(), static_cast<int>(below(model_.entries().size())));
    (below(2) == 0 ? filter.min_score : filter.max_score) = entry.score;
    (below(2) == 0 ? filter.min_key : filter.max_key) = key;
    return filter;
  }

  void other_call() {
    auto& table = driver_.table;
    const Filter filter = random_filter();
    const bool epochs =
        script_.options.track_age || policy() == Policy::kEpochLru || policy() == Policy::kEpochLfu;
    const std::size_t choice = below(20);
    SCOPED_TRACE("other call " + std::to_string(choice));
    if (choice < 3) {
      const Keys keys = random_keys();
      EXPECT_EQ(driver_.contains(keys), model_.contains(keys));
    } else if (choice < 6) {
      const Listing<Model::Value> matching = driver_.page({0, capacity()}, filter);
      model_.expect_listing(noted(matching), filter);
      EXPECT_EQ(driver_.count([&](auto* n, Stream on) { table.count_if(filter, n, on); }),
                matching.keys.size());
    } else if (choice < 8) {
      EXPECT_EQ(
          driver_.count([&](auto* n, Stream on) { table.erase_if(filter, n, on); }),
          model_.erase_where([&](Key key, auto& e) { return Model::matches(filter, key, e); }));
    } else if (choice < 11) {
      const std::size_t n = below(below(8) == 0 ? 2 * capacity() : capacity() / 16 + 2);
      model_.follow_evict(n, noted(driver_.evict(n)));
    } else if (choice < 13 &&
               (epochs || policy() == Policy::kLru || policy() == Policy::kNoEviction)) {
      const std::uint64_t age = below(epochs ? 4 : 60);
      EXPECT_EQ(driver_.count([&](auto* n, Stream on) { table.expire(age, n, on); }),
                model_.expire(age));
    } else if (choice < 17 && epochs) {
      epoch_ = below(6) == 0 && epoch_ > 0 ? epoch_ - 1 : epoch_ + 1;
      driver_.run([&](Stream on) { table.set_epoch(epoch_, on); });
      model_.set_epoch(epoch_);
    } else if (choice < 19) {
      const std::size_t wanted = std::min(table.max_capacity(), capacity() + below(5));
      driver_.run([&](Stream on) { table.reserve(wanted, on); });
      model_.reserve(wanted);
    } else {
      driver_.run([&](Stream on) { table.clear(on); });
      model_.clear();
    }
  }

  const Script& script_;
  std::mt19937_64 random_;
  Driver<Model::Value> driver_;
  Model model_;
  std::uint32_t epoch_ = 0;
  std::uint64_t digest_ = 0;
};

}  // namespace

std::vector<std::uint64_t> run_random_calls(const Script& script) {
  RandomCaller caller(script);
  std::vector<std::uint64_t> digests;
  for (int i = 0; i < script.calls && !::testing::Test::HasFailure(); ++i) {
    SCOPED_TRACE("policy " + std::to_string(static_cast<int>(script.options.policy)) +
                 ", capacity " + std::to_string(script.options.capacity) + ", seed " +
                 std::to_string(script.seed) + ", call " + std::to_string(i));
    digests.push_back(caller.step());
  }
  // The coldest of 32 has 3% below it, and somewhat more where pins thin the sample out.
  EXPECT_LT(caller.victim_warmth(), 0.08);
  return digests;
}

}  // namespace emberkv::testing
