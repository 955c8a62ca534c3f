// How well the policies choose victims, beside exact LRU and LFU on the same stream of keys. Both
// backends evict the same keys, so this runs on the CPU.
#include <absl/container/flat_hash_map.h>

#include <array>
#include <map>
#include <utility>

#include "benchmark/harness.h"
#include "benchmark/workload.h"
#include "emberkv/hash_table.h"

namespace emberkv::bench {
namespace {

constexpr size_t kCapacity = size_t{1} << 15;
constexpr size_t kUniverse = 10 * kCapacity;

// The stream has two halves with different hot keys. Each is measured over its last quarter.
constexpr size_t kHalf = 128 * kCapacity;
constexpr size_t kMeasured = kHalf / 4;

struct HitRates {
  double warm;
  double after_shift;
};

std::vector<Key> make_stream() {
  std::vector<Key> keys(2 * kHalf);
  for (size_t i = 0; i < keys.size(); ++i) {
    keys[i] = key_of(permuted(zipf_rank(i, kUniverse), kUniverse, i / kHalf));
  }
  return keys;
}

/// misses(keys, n) feeds n keys to a cache, and returns how many were not there.
template <class Misses>
HitRates measure(const std::vector<Key>& stream, const Misses& misses) {
  const auto rate_in_half = [&](const Key* half) {
    misses(half, kHalf - kMeasured);
    return 100 - 100 * static_cast<double>(misses(half + kHalf - kMeasured, kMeasured)) / kMeasured;
  };
  return {rate_in_half(stream.data()), rate_in_half(stream.data() + kHalf)};
}

/// Admits every key, and evicts the lowest count, the oldest first. Under LRU all counts are 0.
HitRates exact_rates(const std::vector<Key>& stream, Policy policy) {
  using Rank = std::pair<uint64_t, uint64_t>;  // The count, then the time of the last use.
  std::map<Rank, Key> by_rank;
  absl::flat_hash_map<Key, Rank> by_key;
  uint64_t now = 0;
  return measure(stream, [&](const Key* keys, size_t n) {
    size_t misses = 0;
    for (size_t i = 0; i < n; ++i) {
      if (!by_key.contains(keys[i])) {
        ++misses;
        if (by_key.size() == kCapacity) by_key.erase(by_rank.extract(by_rank.begin()).mapped());
      }
      Rank& rank = by_key[keys[i]];
      by_rank.erase(rank);
      rank = {rank.first + (policy == Policy::kLfu ? 1 : 0), ++now};
      by_rank.emplace(rank, keys[i]);
    }
    return misses;
  });
}

/// A new key's repeats within its batch count as hits, as they do in the exact caches.
HitRates table_rates(const std::vector<Key>& stream, Policy policy, size_t batch) {
  Options options;
  options.capacity = kCapacity;
  options.dim = 1;
  options.policy = policy;
  options.device = Device::kCpu;
  options.threads = 1;
  HashTable<char> table(options);
  return measure(stream, [&](const Key* keys, size_t n) {
    const Statistics before = table.statistics();
    for (size_t i = 0; i < n; i += batch) {
      table.find_or_insert({keys + i, batch, nullptr, batch == 1}, Results<char>{});
    }
    const Statistics after = table.statistics();
    return after.inserts + after.refusals - before.inserts - before.refusals;
  });
}

/// Made when first needed, and shared by the cases.
struct Shared {
  std::vector<Key> stream;
  std::map<Policy, HitRates> exact;
};

double compare(benchmark::State& state, Shared& shared, Policy policy, size_t batch) {
  if (shared.stream.empty()) shared.stream = make_stream();
  if (shared.exact.count(policy) == 0) shared.exact[policy] = exact_rates(shared.stream, policy);
  const HitRates exact = shared.exact[policy];
  HitRates rates{};
  const double seconds = seconds_for([&] { rates = table_rates(shared.stream, policy, batch); });

  state.counters["warm"] = rates.warm;
  state.counters["warm_exact"] = exact.warm;
  state.counters["shifted"] = rates.after_shift;
  state.counters["shifted_exact"] = exact.after_shift;
  const double allowed = policy == Policy::kLru ? 0.2 : 1;
  require(std::min(rates.warm, rates.after_shift) >= exact.warm - allowed,
          "hit rates near the exact " + std::to_string(exact.warm) + "%, not " +
              std::to_string(rates.warm) + "% and " + std::to_string(rates.after_shift) + "%");
  return seconds;
}

}  // namespace

void add_hit_rate_cases() {
  const auto shared = std::make_shared<Shared>();
  for (const Policy policy : {Policy::kLru, Policy::kLfu}) {
    for (const size_t batch : {1, 16, 256, 4096, 16384}) {
      add_case(std::string("hit_rate/") + (policy == Policy::kLru ? "lru" : "lfu") +
                   "/batch:" + std::to_string(batch),
               [=](auto& state) { return compare(state, *shared, policy, batch); });
    }
  }
}

}  // namespace emberkv::bench
