// Keys and rows to test with, and the fixtures that run a test on each backend.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "emberkv/errors.h"
#include "emberkv/options.h"

namespace emberkv::testing {

using Keys = std::vector<Key>;
using Scores = std::vector<Score>;
using Outcomes = std::vector<Outcome>;

inline constexpr Outcome kAbsent = Outcome::kAbsent;
inline constexpr Outcome kFound = Outcome::kFound;
inline constexpr Outcome kInserted = Outcome::kInserted;
inline constexpr Outcome kRefused = Outcome::kRefused;

/// first, first + 1, and so on.
template <class T = Key>
std::vector<T> sequence(std::size_t first, std::size_t count) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), static_cast<T>(first));
  return values;
}

template <class T>
std::vector<T> joined(std::vector<T> front, const std::vector<T>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

/// Rows whose bits come from (key, column, version), so that no row can pass for another.
template <class Value = std::int32_t>
std::vector<Value> rows_of(const Keys& keys, std::size_t dim, std::uint64_t version = 0) {
  std::vector<Value> rows(keys.size() * dim);
  for (std::size_t i = 0; i < rows.size(); ++i) {
    std::uint64_t bits = static_cast<std::uint64_t>(keys[i / dim]) * 0x9e3779b97f4a7c15 +
                         (i % dim + 1) * 0xbf58476d1ce4e5b9 + version * 0x94d049bb133111eb;
    bits ^= bits >> 32;
    std::memcpy(static_cast<void*>(&rows[i]), &bits, std::min(sizeof(Value), sizeof(bits)));
  }
  return rows;
}

/// For comparing rows that may hold NaNs.
template <class Value>
std::vector<unsigned char> bits_of(const std::vector<Value>& values) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
  return {bytes, bytes + values.size() * sizeof(Value)};
}

/// Matches a function that throws an `Exception` whose message has this text.
template <class Exception = InvalidArgument>
auto throws(const std::string& text) {
  return ::testing::ThrowsMessage<Exception>(::testing::HasSubstr(text));
}

inline Options options_for(Device device, std::size_t capacity, std::size_t dim, Policy policy) {
  Options options;
  options.capacity = capacity;
  options.dim = dim;
  options.policy = policy;
  options.device = device;
  options.threads = 3;  // The same on every machine, and not a divisor of round sizes.
  return options;
}

class OnGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static Options options(std::size_t capacity, std::size_t dim = 4, Policy policy = Policy::kLru) {
    return options_for(Device::kGpu, capacity, dim, policy);
  }
};

class OnEachBackend : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device() == Device::kGpu && gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static Device device() { return GetParam(); }
  static Options options(std::size_t capacity, std::size_t dim = 4, Policy policy = Policy::kLru) {
    return options_for(device(), capacity, dim, policy);
  }
};

}  // namespace emberkv::testing

// NOLINTBEGIN(bugprone-macro-parentheses)
/// Declares a suite whose TEST_Ps run on the CPU and on the GPU.
#define EMBERKV_SUITE(Name)                                                                     \
  class Name : public OnEachBackend {};                                                         \
  INSTANTIATE_TEST_SUITE_P(, Name, ::testing::Values(Device::kCpu, Device::kGpu),               \
                           [](const ::testing::TestParamInfo<Device>& backend) -> std::string { \
                             return backend.param == Device::kCpu ? "Cpu" : "Gpu";              \
                           })
// NOLINTEND(bugprone-macro-parentheses)
