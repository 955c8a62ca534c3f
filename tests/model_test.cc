#include "tests/model/random_calls.h"
#include "tests/support/data.h"

namespace emberkv::testing {
namespace {

const std::vector<Policy> kPolicies = {Policy::kLru,      Policy::kLfu,    Policy::kEpochLru,
                                       Policy::kEpochLfu, Policy::kCustom, Policy::kNoEviction};

/// Large enough for sampled eviction, the radix sort, and several threads or blocks.
constexpr std::size_t kLarge = 9001;

Script script_for(Device device, Policy policy, std::size_t capacity, int calls) {
  const std::uint64_t seed = capacity * 10 + static_cast<int>(policy);
  Script script{options_for(device, capacity, 1 + seed % 4, policy), seed, calls};
  script.options.lfu_half_life = 2;
  return script;
}

EMBERKV_SUITE(RandomCalls);

TEST_P(RandomCalls, FollowTheModelOnSmallTables) {
  for (const Policy policy : kPolicies) {
    for (const std::size_t capacity : {1, 2, 33, 300}) {
      run_random_calls(script_for(device(), policy, capacity, 250));
    }
  }
}

TEST_P(RandomCalls, FollowTheModelOnLargeTables) {
  for (const Policy policy : kPolicies) run_random_calls(script_for(device(), policy, kLarge, 120));
}

TEST_P(RandomCalls, FollowTheModelWhileTheTableGrows) {
  for (const Policy policy : kPolicies) {
    Script script = script_for(device(), policy, 3, 250);
    script.options.max_capacity = 1000;
    run_random_calls(script);
  }
}

TEST_P(RandomCalls, FollowTheModelWhileAgesAreTracked) {
  for (const Policy policy : kPolicies) {
    Script script = script_for(device(), policy, 50, 400);
    script.options.max_capacity = 200;
    script.options.track_age = true;
    run_random_calls(script);
  }
}

TEST_P(RandomCalls, GiveTheSameResultsWithAndWithoutThePromiseOfDistinctKeys) {
  Script script = script_for(device(), Policy::kLfu, 5000, 80);
  const auto promised = run_random_calls(script);
  script.promise_when_distinct = false;
  EXPECT_EQ(run_random_calls(script), promised);
}

TEST_P(RandomCalls, GiveTheSameResultsWhereverTheRowsLive) {
  for (const Policy policy : {Policy::kLru, Policy::kLfu, Policy::kCustom, Policy::kNoEviction}) {
    Script script = script_for(device(), policy, policy == Policy::kLru ? kLarge : 40, 150);
    script.options.max_capacity = std::max<std::size_t>(script.options.capacity, 300);
    const auto in_one_tier = run_random_calls(script);
    const std::size_t row_bytes = script.options.dim * sizeof(std::int32_t);
    for (const std::size_t rows :
         {std::size_t{0}, std::size_t{1}, script.options.max_capacity / 3}) {
      if (policy == Policy::kLru && rows < 2) continue;  // The small tables cover these.
      script.options.hbm_budget = rows * row_bytes;
      EXPECT_EQ(run_random_calls(script), in_one_tier) << rows << " rows in HBM";
    }
  }
}

TEST(RandomCallsOnCpu, GiveTheSameResultsOnAnyNumberOfThreads) {
  Script script = script_for(Device::kCpu, Policy::kCustom, 20011, 50);
  script.options.threads = 1;
  const auto alone = run_random_calls(script);
  script.options.threads = 7;
  EXPECT_EQ(run_random_calls(script), alone);
}

using RandomCallsOnGpu = OnGpu;

TEST_F(RandomCallsOnGpu, GiveTheSameTableAsTheCpu) {
  for (const Policy policy : kPolicies) {
    for (const std::size_t capacity : {70, 40009}) {
      EXPECT_EQ(run_random_calls(script_for(Device::kGpu, policy, capacity, 60)),
                run_random_calls(script_for(Device::kCpu, policy, capacity, 60)));
    }
  }
}

TEST_F(RandomCallsOnGpu, GiveTheSameResultsWhenEachIsCapturedInAGraph) {
  for (const Policy policy : kPolicies) {
    Script script = script_for(Device::kGpu, policy, policy == Policy::kLru ? kLarge : 200, 200);
    const auto direct = run_random_calls(script);
    if (policy == Policy::kLfu) script.options.hbm_budget = 300;
    script.through_graphs = true;
    EXPECT_EQ(run_random_calls(script), direct);
  }
}

}  // namespace
}  // namespace emberkv::testing
