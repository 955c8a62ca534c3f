// Keys with structure, which a weak hash would crowd together, beside random ones.
#include "benchmark/gpu_bench.cuh"
#include "benchmark/harness.h"
#include "src/index/index.h"

namespace emberkv::bench {
namespace {

struct MakeMultiple {
  __device__ void operator()(size_t i) const {
    const uint64_t number = permuted(first + i, count, seed);
    keys[i] = step == 0 ? key_of(number) : static_cast<Key>(number * step);
  }

  uint64_t step;
  uint64_t count;
  uint64_t seed;
  uint64_t first;
  Key* keys;
};

/// Fills a table with the multiples of `step`, or with random keys if that is 0, and times `find`.
double find_multiples(benchmark::State& state, const Settings& settings, uint64_t step) {
  const size_t dim = settings.main_dim();
  const size_t capacity = settings.capacity_at(dim);
  GpuBench b({capacity, 0, dim}, settings.batch);
  const auto draw = [&](uint64_t seed, size_t first) {
    const size_t n = std::min(b.batch_size, capacity - first);
    b.passes.for_each(n, MakeMultiple{step, capacity, seed, first, b.keys.get()});
    return Batch{b.keys.get(), n, nullptr, true};
  };
  const double filling = b.time([&] {
    for (size_t first = 0; first < capacity; first += b.batch_size) {
      b.table.insert_or_assign(draw(0, first), b.rows.get(), {}, b.stream);
    }
  });
  state.counters["us_an_insert"] =
      1e6 * filling / static_cast<double>(detail::divide_up(capacity, b.batch_size));

  uint64_t seed = 0;
  const double seconds = median_of(settings.samples, [&] {
    const Batch batch = draw(++seed, 0);
    return b.time([&] { b.table.find(batch, b.rows.get(), {}, b.stream); });
  });
  require(b.table.statistics(b.stream).hits == seed * b.batch_size, "every key to be found");
  return seconds;
}

}  // namespace

void add_key_pattern_cases(const Settings& settings) {
  const uint64_t buckets = detail::Index::buckets_for(settings.capacity_at(settings.main_dim()));
  const std::pair<const char*, uint64_t> patterns[] = {{"keys_random", 0},
                                                       {"keys_sequential", 1},
                                                       {"keys_times_2_to_32", uint64_t{1} << 32},
                                                       {"keys_times_buckets", buckets}};
  for (const auto& [name, step] : patterns) {
    add_case(name, [=, step = step](auto& state) { return find_multiples(state, settings, step); });
  }
}

}  // namespace emberkv::bench
