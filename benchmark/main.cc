#include <CLI/CLI.hpp>
#include <iostream>

#include "benchmark/harness.h"
#include "emberkv/errors.h"
#include "emberkv/options.h"

namespace {

std::string why_no_gpu() {
  try {
    emberkv::check_gpus();
  } catch (const emberkv::DeviceError& error) {
    return error.what();
  }
  return "There is no GPU";
}

int run(int argc, char** argv) {
  emberkv::bench::Settings settings;
  CLI::App app("Measures EmberKV. docs/benchmarks.md describes the cases.");
  app.option_defaults()->always_capture_default();
  app.add_option("--dim", settings.dims, "Floats in a row; separate several with commas")
      ->delimiter(',')
      ->check(CLI::Range(std::size_t{1}, emberkv::kMaxRowBytes / sizeof(float)));
  app.add_option("--capacity", settings.capacity,
                 "Keys in a table; 0 is 2^27, or 2^26 from dim 128")
      ->check(CLI::Range(std::size_t{0}, emberkv::kMaxCapacity));
  app.add_option("--batch", settings.batch, "Keys in a call, at most a quarter of the capacity")
      ->check(CLI::Range(std::size_t{1}, emberkv::kMaxBatch));
  app.add_option("--samples", settings.samples, "Timed calls in each case; the median is reported")
      ->check(CLI::PositiveNumber);
  app.add_option("--folder", settings.folder, "On the disk that the checkpoint cases are to use");
  app.footer(
      "Google Benchmark's flags work too, such as --benchmark_filter=REGEX,\n"
      "--benchmark_list_tests and --benchmark_out=FILE.json.");

  app.allow_extras();
  CLI11_PARSE(app, argc, argv);
  std::vector<std::string> extras = app.remaining();
  argc = 1;
  for (std::string& extra : extras) argv[argc++] = extra.data();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;

  for (const std::size_t dim : settings.dims) {
    if (settings.batch <= settings.capacity_at(dim) / 4) continue;
    std::cerr << "--batch " << settings.batch << " is more than a quarter of --capacity "
              << settings.capacity_at(dim) << '\n';
    return 2;
  }

  if (emberkv::gpu_count() == 0) {
    std::cerr << why_no_gpu() << ". Only the cases that run on the CPU are listed.\n";
  }
  emberkv::bench::add_checkpoint_cases(settings);
#ifdef EMBERKV_GPU_CASES
  if (emberkv::gpu_count() > 0) {
    emberkv::bench::add_train_cases(settings);  // First, because the other cases keep their table.
    emberkv::bench::add_tier_cases(settings);
    emberkv::bench::add_variation_cases(settings);
    emberkv::bench::add_eviction_cases(settings);
    emberkv::bench::add_gpu_cases(settings);
  }
#endif
  emberkv::bench::add_cpu_cases(settings);
  emberkv::bench::add_hit_rate_cases();
  const std::size_t cases = benchmark::RunSpecifiedBenchmarks();
  benchmark::ClearRegisteredBenchmarks();  // They own tables, which must go while CUDA is still up.
  benchmark::Shutdown();
  return cases == 0 || emberkv::bench::any_case_failed() ? 1 : 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
