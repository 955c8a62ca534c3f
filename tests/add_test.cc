// scatter_add and accum_or_assign.
#include <cmath>
#include <random>

#include "src/backend/float16.h"
#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

using ::testing::ElementsAre;

template <class Value>
Value from_float(float x) {
  if constexpr (std::is_arithmetic_v<Value>) {
    return static_cast<Value>(x);
  } else {
    Value narrowed;
    detail::narrow(x, narrowed);
    return narrowed;
  }
}

/// A batch in which key k has about half as many occurrences as key k - 1.
Keys skewed_keys(std::size_t n) {
  std::mt19937_64 random(n);
  Keys keys(n);
  for (Key& key : keys) key = __builtin_ctzll(random() | 1U << 15);
  return keys;
}

Input<float> noisy_deltas(std::size_t n, std::size_t dim) {
  Input<float> input{skewed_keys(n), std::vector<float>(n * dim)};
  std::mt19937 random(1);
  for (float& delta : input.rows) delta = std::uniform_real_distribution<float>(-1, 2)(random);
  return input;
}

std::vector<float> sums_on(Device device, const Input<float>& deltas, std::size_t dim) {
  Driver<float> driver(options_for(device, 16, dim, Policy::kLru));
  driver.call(Call::kLocateOrInsert, {sequence(0, 16)});
  driver.call(Call::kScatterAdd, deltas);
  return driver.find(sequence(0, 16)).rows;
}

EMBERKV_SUITE(Add);

/// The deltas are -1, 0 and 1, and each sum is small, so every type holds the result exactly.
template <class Value>
void expect_exact_sums(Device device, std::size_t dim, std::size_t offset) {
  Driver<Value> driver(options_for(device, 16, dim, Policy::kLru));
  driver.offset = offset;
  std::vector<float> totals(16 * dim, 5);
  driver.call(Call::kInsertOrAssign,
              {sequence(0, 16), std::vector(16 * dim, from_float<Value>(5))});

  Input<Value> input{skewed_keys(1500)};
  std::mt19937 random(2);
  for (std::size_t i = 0; i < input.keys.size() * dim; ++i) {
    const auto delta = static_cast<float>(random() % 3) - 1;
    input.rows.push_back(from_float<Value>(delta));
    totals[input.keys[i / dim] * dim + i % dim] += delta;
  }
  driver.call(Call::kScatterAdd, input);

  std::vector<Value> expected(totals.size());
  std::transform(totals.begin(), totals.end(), expected.begin(), from_float<Value>);
  EXPECT_EQ(bits_of(driver.find(sequence(0, 16)).rows), bits_of(expected));
}

TEST_P(Add, SumsEveryArithmeticType) {
  for (const auto& [dim, offset] : {std::pair(32, 0), std::pair(32, 1), std::pair(7, 0)}) {
    expect_exact_sums<float>(device(), dim, offset);
    expect_exact_sums<double>(device(), dim, offset);
    expect_exact_sums<Float16>(device(), dim, offset);
    expect_exact_sums<BFloat16>(device(), dim, offset);
    expect_exact_sums<std::int8_t>(device(), dim, offset);
    expect_exact_sums<std::int32_t>(device(), dim, offset);
    expect_exact_sums<std::int64_t>(device(), dim, offset);
  }
}

TEST_P(Add, CountsEveryDeltaOfAHotKeyOnceAndRepeatsBitForBit) {
  constexpr std::size_t kDim = 4;
  const Input<float> deltas = noisy_deltas(300'000, kDim);
  std::vector<double> exact(16 * kDim);
  for (std::size_t i = 0; i < deltas.rows.size(); ++i) {
    exact[deltas.keys[i / kDim] * kDim + i % kDim] += deltas.rows[i];
  }
  const std::vector<float> sums = sums_on(device(), deltas, kDim);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    EXPECT_NEAR(sums[i], exact[i], 1e-6 * std::abs(exact[i]) + 1e-5);
  }
  EXPECT_EQ(bits_of(sums_on(device(), deltas, kDim)), bits_of(sums));
}

TEST_P(Add, SumsSixteenBitFloatsAsFloat) {
  Driver<BFloat16> driver(options(1, 8));
  driver.call(Call::kLocateOrInsert, {{1}});
  // Summed as bfloat16, one by one, this would stop at 256.
  driver.call(Call::kScatterAdd, {Keys(1000, 1), std::vector(8000, from_float<BFloat16>(1))});
  EXPECT_EQ(detail::widen(driver.find({1}).rows[7]), 1000);
}

TEST_P(Add, WrapsIntegers) {
  Driver<std::int8_t> driver(options(1, 1));
  driver.call(Call::kInsertOrAssign, {{1}, {127}});
  driver.call(Call::kScatterAdd, {{1, 1}, {1, 1}});
  EXPECT_THAT(driver.find({1}).rows, ElementsAre(-127));
}

TEST_P(Add, SkipsAbsentKeysAndSaysSo) {
  Driver driver(options(4, 1));
  driver.call(Call::kInsertOrAssign, {{1}, {10}});
  EXPECT_THAT(driver.call(Call::kScatterAdd, {{2, 1}, {5, 5}}).outcomes,
              ElementsAre(kAbsent, kFound));
  EXPECT_THAT(driver.contents().rows, ElementsAre(15));
}

TEST_P(Add, AccumOrAssignAddsToOldKeysAndInsertsNewOnesAndNotTheReverse) {
  Driver driver(options(4, 1));
  driver.call(Call::kInsertOrAssign, {{1, 2}, {10, 20}});
  const auto reply =
      driver.call(Call::kAccumOrAssign,
                  {{1, 2, 3, 4, 1, 4}, {1, 2, 3, 4, 5, 6}, {}, false, {1, 0, 1, 0, 1, 1}});
  EXPECT_THAT(reply.outcomes, ElementsAre(kFound, kFound, kAbsent, kInserted, kFound, kInserted));
  EXPECT_THAT(driver.find({1, 2, 4}).rows, ElementsAre(16, 20, 4));
}

using AddOnGpu = OnGpu;

TEST_F(AddOnGpu, GivesTheSameBitsAsTheCpu) {
  for (const std::size_t n : {100, 8192, 100'000}) {
    const Input<float> deltas = noisy_deltas(n, 12);
    EXPECT_EQ(bits_of(sums_on(Device::kGpu, deltas, 12)),
              bits_of(sums_on(Device::kCpu, deltas, 12)));
  }
}

/// Walks every finite positive value, and the midpoint between it and the next.
template <class Narrow>
void expect_nearest_even_rounding(std::uint16_t infinity) {
  const auto rounded = [](float x) { return from_float<Narrow>(x).bits; };
  for (std::uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const auto next = static_cast<std::uint16_t>(bits + 1);
    const float low = detail::widen(Narrow{bits});
    const float middle = low + (detail::widen(Narrow{next}) - low) / 2;
    ASSERT_EQ(rounded(low), bits);
    ASSERT_EQ(rounded(-low), bits | 0x8000);
    ASSERT_EQ(rounded(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(rounded(middle), bits % 2 == 0 ? bits : next);
    ASSERT_EQ(rounded(std::nextafter(middle, INFINITY)), next);
  }
  EXPECT_EQ(rounded(INFINITY), infinity);
  EXPECT_TRUE(std::isinf(detail::widen(Narrow{infinity})));
  EXPECT_TRUE(std::isnan(detail::widen(from_float<Narrow>(NAN))));
}

TEST(Float16, RoundsToTheNearestEven) {
  expect_nearest_even_rounding<Float16>(0x7c00);
  expect_nearest_even_rounding<BFloat16>(0x7f80);
  EXPECT_EQ(detail::widen(Float16{0x3c00}), 1);
  EXPECT_EQ(detail::widen(Float16{0x0001}), 0x1p-24F);
  EXPECT_EQ(from_float<Float16>(65519).bits, 0x7bff);
  EXPECT_EQ(from_float<Float16>(65520).bits, 0x7c00);
}

}  // namespace
}  // namespace emberkv::testing
