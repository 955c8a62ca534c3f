#include "benchmark/harness.h"

#include <chrono>
#include <stdexcept>

namespace emberkv::bench {
namespace {

bool failed = false;

}  // namespace

void add_case(const std::string& name, const std::function<double(benchmark::State&)>& run) {
  const auto guarded = [run](benchmark::State& state) {
    for ([[maybe_unused]] auto once : state) {
      try {
        state.SetIterationTime(run(state));
      } catch (const std::exception& error) {
        failed = true;
        state.SkipWithError(error.what());
        break;
      }
    }
  };
  benchmark::RegisterBenchmark(name, guarded)
      ->Iterations(1)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

double median_of(int samples, const std::function<double()>& sample) {
  sample();
  std::vector<double> times(samples);
  std::generate(times.begin(), times.end(), sample);
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

double seconds_for(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void report_rates(benchmark::State& state, std::size_t keys, std::size_t bytes_each) {
  state.counters["keys"] = {static_cast<double>(keys), benchmark::Counter::kIsRate};
  state.counters["bytes"] = {static_cast<double>(keys * bytes_each), benchmark::Counter::kIsRate};
}

void require(bool right, const std::string& what) {
  if (!right) throw std::runtime_error("wrong result: expected " + what);
}

bool any_case_failed() { return failed; }

}  // namespace emberkv::bench
