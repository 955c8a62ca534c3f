// Inserts into a full table where finding victims is hard: ages are shuffled over the rows, or most
// keys are pinned. Now and then a call scans the table for later ones, so these report the mean.
#include <algorithm>
#include <numeric>

#include "benchmark/gpu_bench.cuh"
#include "benchmark/harness.h"

namespace emberkv::bench {
namespace {

struct Hardship {
  Policy policy;
  bool shuffled;
  int pinned_percent;
  size_t capacity;
  size_t batch;
};

/// Picks keys from the table's first ones, in a random order that the seed fixes.
struct MakeShuffledKey {
  __device__ void operator()(size_t i) const { keys[i] = key_of(permuted(first + i, count, seed)); }

  uint64_t first;
  uint64_t count;
  uint64_t seed;
  Key* keys;
};

/// Calls use(batch) on the keys from `first` to `end` of that order.
template <class Use>
void in_shuffled_order(GpuBench& b, uint64_t seed, size_t first, size_t end, const Use& use) {
  for (; first < end; first += b.batch_size) {
    const size_t n = std::min(b.batch_size, end - first);
    b.passes.for_each(n, MakeShuffledKey{first, b.table.capacity(), seed, b.keys.get()});
    use(Batch{b.keys.get(), n, nullptr, true});
  }
}

double run(benchmark::State& state, size_t dim, const Hardship& h) {
  constexpr uint64_t kAges = 1;
  constexpr uint64_t kPins = 2;
  GpuBench b({h.capacity, 0, dim, h.policy}, h.batch);
  b.fill_to(h.capacity);
  in_shuffled_order(b, kAges, 0, h.shuffled ? h.capacity : 0,
                    [&](const Batch& batch) { b.table.assign_scores(batch, {}, b.stream); });
  in_shuffled_order(b, kPins, 0, h.capacity * h.pinned_percent / 100,
                    [&](const Batch& batch) { b.table.pin(batch, {}, b.stream); });

  const size_t calls = h.capacity / 4 * 3 / h.batch;
  std::vector<double> times;
  for (size_t call = 0; call < calls; ++call) {
    const Batch batch = b.draw_numbers(h.capacity + call * h.batch, h.batch);
    times.push_back(b.time([&] { b.table.insert_or_assign(batch, b.rows.get(), {}, b.stream); }));
    b.expect_stored();
  }

  if (h.shuffled && h.pinned_percent == 0) {
    size_t lost = 0;
    in_shuffled_order(b, kAges, calls * h.batch, h.capacity, [&](const Batch& batch) {
      b.table.contains(batch, b.found.get(), b.stream);
      lost += batch.size - b.count_found();
    });
    state.counters["newest_kept_percent"] =
        100 - 100 * static_cast<double>(lost) / static_cast<double>(h.capacity);
  }
  std::sort(times.begin(), times.end());
  state.counters["us_median"] = 1e6 * times[calls / 2];
  state.counters["us_longest"] = 1e6 * times.back();
  report_rates(state, h.batch, sizeof(Key) + 2 * dim * sizeof(float));
  return std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(calls);
}

}  // namespace

void add_eviction_cases(const Settings& settings) {
  const size_t dim = settings.main_dim();
  const size_t capacity = settings.capacity_at(dim);
  const auto add = [&](const char* name, Policy policy, bool shuffled) {
    const auto add_one = [&](int pinned, size_t its_capacity, size_t batch) {
      const Hardship hardship{policy, shuffled, pinned, its_capacity, batch};
      add_case(name + ("/keys:" + std::to_string(batch)) + "/pinned:" + std::to_string(pinned),
               [=](benchmark::State& state) { return run(state, dim, hardship); });
    };
    for (const int pinned : {0, 95}) add_one(pinned, capacity, settings.batch);
    if (settings.batch < 16) return;
    for (const int pinned : {0, 90, 95}) add_one(pinned, capacity / 2, settings.batch / 16);
  };
  add("evict_ordered", Policy::kLru, false);
  add("evict_shuffled", Policy::kLru, true);
  add("evict_lfu", Policy::kLfu, false);
}

}  // namespace emberkv::bench
