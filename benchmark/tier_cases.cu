// A table whose rows are mostly in host memory.
#include "benchmark/gpu_samples.cuh"
#include "benchmark/harness.h"

namespace emberkv::bench {
namespace {

constexpr size_t kDim = 64;
constexpr size_t kRowBytes = kDim * sizeof(float);
constexpr size_t kKeys = size_t{1} << 25;
constexpr size_t kHbmRows = kKeys / 4;
constexpr size_t kBatch = size_t{1} << 20;

Options tiered(size_t capacity, size_t dim, size_t hbm_budget) {
  Options options{capacity, 0, dim};
  options.hbm_budget = hbm_budget;
  return options;
}

/// Reports what the tiers did during `work`.
double with_tier_counters(benchmark::State& state, GpuBench& bench,
                          const std::function<double()>& work) {
  const Statistics before = bench.table.statistics(bench.stream);
  const double seconds = work();
  const Statistics after = bench.table.statistics(bench.stream);
  const auto in_hbm = static_cast<double>(after.hbm_tier.hits - before.hbm_tier.hits);
  const auto in_host = static_cast<double>(after.host_tier.hits - before.host_tier.hits);
  state.counters["hbm_hit_percent"] = 100 * in_hbm / (in_hbm + in_host);
  state.counters["rows_moved"] =
      static_cast<double>(after.hbm_tier.bytes_moved_in - before.hbm_tier.bytes_moved_in) /
      kRowBytes;
  report_rates(state, kBatch, sizeof(Key) + 2 * kRowBytes);
  return seconds;
}

/// Unlike the sample for one tier, it does not put the rows back: that would be a second use of the
/// same keys, and the traffic would no longer be uniform.
double overwrite(GpuBench& b, Mix mix) {
  const size_t calls_so_far = b.table.statistics(b.stream).hits / kBatch;
  const auto version = static_cast<float>(calls_so_far + 1);
  const Batch batch = b.draw(mix, version);
  const double seconds =
      b.time([&] { b.table.insert_or_assign(batch, b.rows.get(), {}, b.stream); });
  b.expect_stored(version);
  return seconds;
}

/// Fills a table that the card could not hold, and checks every row.
double beyond_hbm(benchmark::State& state) {
  constexpr size_t kLongDim = 256;
  size_t free = 0;
  size_t total = 0;
  detail::check_cuda(cudaMemGetInfo(&free, &total), "sizing the GPU");
  const size_t keys = total / 10 * 11 / (kLongDim * sizeof(float));
  GpuBench bench(tiered(keys, kLongDim, free / 10 * 8), kBatch);
  const double seconds = seconds_for([&] {
    bench.fill_to(keys);
    for (size_t first = 0; first < keys; first += kBatch) {
      bench.draw_numbers(first, std::min(kBatch, keys - first));
      bench.expect_stored();
    }
  });
  require(bench.table.size(bench.stream) == keys, "every key to be kept");
  state.counters["row_bytes"] = static_cast<double>(keys * kLongDim * sizeof(float));
  state.counters["gpu_bytes"] = static_cast<double>(total);
  return seconds;
}

}  // namespace

void add_tier_cases(const Settings& settings) {
  const auto add = [&](const char* name, double (*sample)(GpuBench&, Mix), Mix mix) {
    add_case(name, [=](benchmark::State& state) {
      GpuBench bench(tiered(2 * kKeys, kDim, kHbmRows * kRowBytes), kBatch);
      bench.fill_to(kKeys);
      if (mix == Mix::kZipf) {
        for (int batch = 0; batch < 256; ++batch) {
          bench.table.find_or_insert(bench.draw(mix), bench.rows.get(), {}, bench.stream);
        }
        state.counters["best_hit_percent"] = 100 * zipf_share(kHbmRows, kKeys);
      }
      return with_tier_counters(state, bench, [&] {
        return median_of(settings.samples, [&] { return sample(bench, mix); });
      });
    });
  };
  add("tier_find", find, Mix::kResident);
  add("tier_find_zipf", find, Mix::kZipf);
  add("tier_upsert_resident", overwrite, Mix::kResident);
  add_case("tier_beyond_hbm", beyond_hbm);
}

}  // namespace emberkv::bench
