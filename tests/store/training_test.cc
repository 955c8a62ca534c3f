// Small tables over stores train, bit for bit, as tables with room for everything do.
#include "tests/embedding/trainer.h"
#include "tests/store/support.h"

namespace emberkv::testing {
namespace {

constexpr std::size_t kIds = 3000;

void compare_training(const std::vector<EmbeddingTable>& tables) {
  std::vector<EmbeddingTable> roomy_tables = tables;
  for (EmbeddingTable& table : roomy_tables) {
    table.options.capacity = kIds;
    table.options.store = nullptr;
  }
  Trainer small(tables, {7});
  Trainer roomy(roomy_tables, {7});
  std::mt19937 random(1);
  for (int step = 0; step < 40; ++step) {
    const std::size_t count = step % 10 == 9 ? 2000 : 60;  // More ids than there is room for.
    const Features features = {random_ids(random, 0, count, kIds, Pooling::kSum),
                               random_ids(random, 1, count, kIds, Pooling::kNone),
                               random_ids(random, 0, 40, kIds, Pooling::kMean)};
    const Matrices gradients = random_gradients(random, tables, features);
    ASSERT_EQ(small.lookup(features), roomy.lookup(features)) << step;
    ASSERT_EQ(small.train(features, gradients), roomy.train(features, gradients)) << step;
  }
  EXPECT_GT(small.statistics().store.hits, 100U);
  for (std::size_t table = 0; table < 2; ++table) {
    EXPECT_EQ(small.statistics(table).size, roomy.statistics(table).size);
    EXPECT_EQ(small.rows(sequence(0, kIds), table), roomy.rows(sequence(0, kIds), table));
    EXPECT_EQ(small.state(sequence(0, kIds), table), roomy.state(sequence(0, kIds), table));
  }
}

EMBERKV_SUITE(TrainingOverStore);

TEST_P(TrainingOverStore, IsTheSameUnderEachOptimizerBesideATableWithoutOne) {
  for (const Optimizer& optimizer :
       std::vector<Optimizer>{Sgd{0.1}, Adagrad{}, RowwiseAdagrad{}, Adam{}, Ftrl{}}) {
    compare_training({table_with(over_a_map(options(100, 8)), optimizer, Uniform{}),
                      table_with(options(kIds, 5), optimizer, Uniform{})});
  }
}

TEST_P(TrainingOverStore, IsTheSameWithAdmissionPaddingAndAHostTier) {
  std::vector<EmbeddingTable> tables = {
      table_with(over_a_map(options(100, 8, Policy::kLfu)), Adam{}, Uniform{}),
      table_with(over_a_map(options(64, 4)), RowwiseAdagrad{}, Uniform{})};
  tables[0].admit_after = 2;
  tables[0].admission_counters = 1 << 12;
  tables[0].padding_id = 1;
  tables[1].options.hbm_budget = 256;  // Sixteen rows.
  compare_training(tables);
}

TEST_P(TrainingOverStore, ABackwardFindsTheRowsThatALookupHasDisplaced) {
  const std::vector<EmbeddingTable> tables = {table_with(over_a_map(options(10, 1)))};
  Trainer trainer(tables);
  trainer.train({{0, sequence(100, 10)}}, {Floats(10, 1)});
  Buffers buffers(tables, {{0, sequence(0, 10)}});
  trainer.forward(buffers);
  EXPECT_EQ(trainer.rows(sequence(100, 10)), Floats(10, -1));
  trainer.backward(buffers, {Floats(10, 2)});
  EXPECT_EQ(trainer.rows(sequence(0, 10)), Floats(10, -2));
  EXPECT_EQ(trainer.rows(sequence(100, 10)), Floats(10, -1));
}

}  // namespace
}  // namespace emberkv::testing
