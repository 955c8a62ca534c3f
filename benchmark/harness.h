#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace emberkv::bench {

/// What the command line can change.
struct Settings {
  std::vector<std::size_t> dims = {8, 32, 64, 128};
  std::size_t capacity = 0;
  std::size_t batch = std::size_t{1} << 20;
  int samples = 15;
  std::string folder = "/var/tmp";  // Unlike /tmp, it is seldom in memory.

  std::size_t capacity_at(std::size_t dim) const {
    if (capacity != 0) return capacity;
    return std::size_t{1} << (dim < 128 ? 27 : 26);
  }

  /// The cases that hardly depend on the dim run at just one.
  std::size_t main_dim() const {
    return std::find(dims.begin(), dims.end(), 32) != dims.end() ? 32 : dims.front();
  }
};

/// Registers a case that runs once, and returns its time in seconds. If it throws, it has failed.
void add_case(const std::string& name, const std::function<double(benchmark::State&)>& run);

/// The median of `samples` times, after one more that warms up.
double median_of(int samples, const std::function<double()>& sample);

/// Host seconds that `work` takes.
double seconds_for(const std::function<void()>& work);

/// Reports keys/s and bytes/s.
void report_rates(benchmark::State& state, std::size_t keys, std::size_t bytes_each);

/// Throws, which fails the case, unless a result is right.
void require(bool right, const std::string& what);

bool any_case_failed();

void add_gpu_cases(const Settings& settings);
void add_train_cases(const Settings& settings);
void add_tier_cases(const Settings& settings);
void add_variation_cases(const Settings& settings);
void add_eviction_cases(const Settings& settings);
void add_cpu_cases(const Settings& settings);
void add_checkpoint_cases(const Settings& settings);
void add_hit_rate_cases();

}  // namespace emberkv::bench
