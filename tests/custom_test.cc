// The caller's own functions. nvcc compiles this file wherever CUDA is built.
#include "emberkv/custom.h"

#include "tests/custom_without_nvcc.h"
#include "tests/support/driver.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

static_assert(emberkv::kElementType<__half> == emberkv::ElementType::kFloat16);
static_assert(emberkv::kElementType<__nv_bfloat16> == emberkv::ElementType::kBFloat16);
template class emberkv::HashTable<__half>;
template class emberkv::HashTable<__nv_bfloat16>;
#endif

namespace emberkv::testing {
namespace {

using ::testing::ElementsAre;

struct AddKeyAndScore {
  EMBERKV_SHARED void operator()(Key key, Score score, std::int32_t* row) const {
    row[1] += static_cast<std::int32_t>(key * 100 + score);
  }
};

struct Maximum {
  EMBERKV_SHARED std::int32_t operator()(std::int32_t a, std::int32_t b) const {
    return a > b ? a : b;
  }
};

struct AppendDigit {
  EMBERKV_SHARED std::int32_t operator()(std::int32_t a, std::int32_t b) const {
    return a * 10 + b;
  }
};

/// Stands for a caller's kernel: it reads each key's second element, or gives -1.
struct ReadThroughView {
  EMBERKV_SHARED void operator()(std::size_t i) const {
    const std::int32_t* row = view.find(static_cast<Key>(i));
    out[i] = row != nullptr ? row[view.dim() - 1] : -1;
  }

  DeviceView<std::int32_t> view;
  std::int32_t* out;
};

/// A table with keys 1 to 3, whose calls on a GPU are all captured in graphs.
struct Filled : Driver<> {
  explicit Filled(const Options& options) : Driver(options) {
    through_graphs = options.device == Device::kGpu;
    call(Call::kInsertOrAssign, {{1, 2, 3}, {-1, 5, 2, 6, -3, 7}});
  }
};

EMBERKV_SUITE(Custom);

TEST_P(Custom, APredicateOnRowsPicksKeysToCountExportAndErase) {
  Filled driver(options(10, 2));
  auto& table = driver.table;
  const StartsNegative negative;
  EXPECT_EQ(driver.count([&](auto* n, Stream on) { count_if(table, negative, n, on); }), 2U);
  const auto listed =
      driver.list(10, [&](auto& out, Stream on) { export_if(table, {0, 10}, out, negative, on); });
  EXPECT_THAT(listed.rows, ElementsAre(-1, 5, -3, 7));
  EXPECT_EQ(driver.count([&](auto* n, Stream on) { erase_if(table, negative, n, on); }), 2U);
  EXPECT_THAT(driver.sorted_keys(), ElementsAre(2));
}

TEST_P(Custom, ForEachVisitsEveryKeyOnce) {
  Filled driver(options(10, 2));
  driver.erase({2});
  driver.run([&](Stream on) { for_each(driver.table, AddKeyAndScore{}, on); });
  EXPECT_THAT(driver.contents().rows, ElementsAre(-1, 106, -3, 308));
}

TEST_P(Custom, ScatterAppliesAnyFunctionInBatchOrder) {
  Filled driver(options(10, 2));
  const Array<Key> keys(device(), Keys{2, 9, 2, 1});
  const Array<std::int32_t> deltas(device(), {1, 9, 0, 0, 3, 2, 4, 0});
  const Batch batch{keys.data(), 4};
  driver.run([&](Stream on) { scatter(driver.table, batch, deltas.data(), Maximum{}, {}, on); });
  EXPECT_THAT(driver.contents().rows, ElementsAre(4, 5, 3, 9, -3, 7));
  driver.run(
      [&](Stream on) { scatter(driver.table, batch, deltas.data(), AppendDigit{}, {}, on); });
  EXPECT_THAT(driver.contents().rows, ElementsAre(44, 50, 313, 992, -3, 7));
}

TEST_P(Custom, AViewFindsRowsAndOutlivesGrowth) {
  Options growing = options(1, 2);
  growing.max_capacity = 10;
  Driver driver(growing);
  const Array<std::int32_t> out(device(), 4);
  const ReadThroughView read{DeviceView(driver.table), out.data()};
  driver.call(Call::kInsertOrAssign, {{1, 3}, {0, 10, 0, 30}});
  detail::ThreadPool threads(1);
  driver.run([&](Stream on) {
    detail::with_passes({device(), on, &threads}, [&](auto passes) { passes.for_each(4, read); });
  });
  EXPECT_THAT(out.read(), ElementsAre(-1, 10, -1, 30));
}

TEST_P(Custom, TwoFilesFromTwoCompilersShareATable) {
  Filled driver(options(10, 2));
  const auto count_there = [&] {
    return driver.count([&](auto* n, Stream) { count_without_nvcc(driver.table, n); });
  };
  if (device() == Device::kCpu) {
    EXPECT_EQ(count_there(), 2U);
  } else {
    EXPECT_THAT(count_there, throws("nvcc must compile the calling file"));
  }
}

}  // namespace
}  // namespace emberkv::testing
