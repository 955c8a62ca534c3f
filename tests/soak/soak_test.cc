#include "tests/soak/soak.h"

#include <iostream>

#include "tests/support/data.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(Soak);

TEST_P(Soak, AShortOneLosesNoRow) {
  const SoakTotals totals =
      soak({device(), 1, 3'000'000, 6, 13, ::testing::TempDir(), false}, std::cout);
  EXPECT_GT(totals.evictions, 0U);
  EXPECT_GT(totals.rows_moved, 0U);
  EXPECT_GT(totals.denials, 0U);
}

}  // namespace
}  // namespace emberkv::testing
