// The arithmetic of the step: pooling, sums of gradients, optimizers and rounding.
#include <numeric>

#include "tests/embedding/reference.h"

namespace emberkv::testing {
namespace {

using ::testing::AnyOf;
using ::testing::Each;
using ::testing::ElementsAre;

const std::vector<Optimizer> kOptimizers = {Sgd{0.02F, 0.1F},
                                            Adagrad{0.1F, 1e-6F, 0.2F, 0.05F},
                                            RowwiseAdagrad{{0.1F, 1e-6F, 0.1F, 0.05F}},
                                            Adam{0.05F, 0.8, 0.95, 1e-2F, 0.05F},
                                            AdamW{0.05F, 0.9, 0.999, 1e-3F, 0.3F},
                                            Ftrl{0.1F, 0.5F, 0.3F, 0.2F, 0.1F}};

/// A table for each optimizer and dim. They all get the same ids, which must not mix.
std::vector<EmbeddingTable> mixed_tables(Device device, const std::vector<std::size_t>& dims) {
  std::vector<EmbeddingTable> tables;
  for (const Optimizer& optimizer : kOptimizers) {
    for (const std::size_t dim : dims) {
      tables.push_back(
          table_with(options_for(device, 300, dim, Policy::kLru), optimizer, Normal{}));
    }
  }
  return tables;
}

/// Some tables get several features, and some none.
Features random_features(std::mt19937& random, std::size_t tables, std::size_t most_ids) {
  Features features;
  for (std::size_t f = 0; f < tables + 2; ++f) {
    const std::size_t table = random() % tables;
    const std::size_t count = random() % 8 == 0 ? 0 : random() % most_ids;
    const auto pooling = static_cast<Pooling>(random() % 3);
    features.push_back(random_ids(random, table, count, 300, pooling));
  }
  return features;
}

void follow_the_reference(const std::vector<EmbeddingTable>& tables, int backwards_a_step,
                          std::size_t most_ids) {
  std::mt19937 random(backwards_a_step);
  Trainer trainer(tables, {0, backwards_a_step > 1});
  Reference reference(tables);
  for (int round = 1; round <= 12; ++round) {
    trainer.padding = std::vector<std::size_t>{0, 4, 1}[round % 3];
    const Features features = random_features(random, tables.size(), most_ids);
    const Matrices gradients = random_gradients(random, tables, features);
    const Matrices expected = reference.forward(features);
    expect_near(trainer.lookup(features), expected, 2e-4F);
    expect_near(trainer.train(features, gradients), expected, 2e-4F);
    reference.backward(features, gradients);
    if (round % backwards_a_step != 0) continue;
    reference.step();
    if (backwards_a_step > 1) trainer.embeddings.step();
  }
}

/// Every output of a run of training.
Matrices outputs_of_training(const std::vector<EmbeddingTable>& tables) {
  std::mt19937 random(5);
  Trainer trainer(tables);
  Matrices outputs;
  for (int round = 0; round < 4; ++round) {
    const Features features = random_features(random, tables.size(), 4000);
    outputs = joined(outputs, trainer.train(features, random_gradients(random, tables, features)));
  }
  return outputs;
}

EMBERKV_SUITE(Training);

TEST_P(Training, FollowsTheReferenceForEveryOptimizerDimAndPooling) {
  follow_the_reference(mixed_tables(device(), {1, 4, 7, 24, 136}), 1, 100);
}

TEST_P(Training, FollowsTheReferenceForVeryWideRows) {
  follow_the_reference(mixed_tables(device(), {520}), 1, 600);
}

TEST_P(Training, FollowsTheReferenceOnLargeBatches) {
  follow_the_reference(mixed_tables(device(), {8}), 1, 4000);
}

TEST_P(Training, FollowsTheReferenceWhenGradientsAccumulate) {
  follow_the_reference(mixed_tables(device(), {3, 8}), 3, 600);
}

TEST_P(Training, PoolsWithWeightsAndEmptyBags) {
  Trainer trainer({table_with(options(10, 1), Sgd{1}, Constant{3})});
  const Ids weighted{0, {5, 6, 5}, Pooling::kSum, {0, 0, 2, 3}, {1, 2, 4}};
  const Ids mean{0, {6, 7}, Pooling::kMean, {0, 2}};
  EXPECT_EQ(trainer.train({weighted, mean}, {{100, 1, 10, 100}, {8, 100}}),
            (Matrices{{0, 9, 12, 0}, {3, 0}}));
  EXPECT_THAT(trainer.rows({5, 6, 7}), ElementsAre(3 - 41, 3 - 2 - 4, 3 - 4));
}

TEST_P(Training, PoolsBagsOfAnyLengthSideBySide) {
  std::mt19937 random(11);
  for (const std::size_t dim : {1, 8, 33, 128, 200}) {
    const std::vector tables = {table_with(options(300, dim), Sgd{1e-3F}, Uniform{})};
    Trainer trainer(tables);
    Reference reference(tables);
    for (const Pooling pooling : {Pooling::kSum, Pooling::kMean}) {
      Ids bags{0, {}, pooling};
      for (const std::size_t length : {0, 1, 513, 3, 0, 128, 129, 2000, 1, 512, 0}) {
        bags.offsets.push_back(static_cast<std::int64_t>(bags.ids.size()));
        bags.ids = joined(bags.ids, random_ids(random, 0, length, 300, Pooling::kNone).ids);
      }
      const Matrices gradients = random_gradients(random, tables, {bags});
      const Matrices expected = reference.forward({bags});
      const Statistics before = trainer.statistics();
      expect_near(trainer.lookup({bags}), expected, 2e-4F);
      const Statistics after = trainer.statistics();
      EXPECT_EQ(after.hits + after.misses, before.hits + before.misses + bags.ids.size());
      expect_near(trainer.train({bags}, gradients), expected, 2e-4F);
      reference.backward({bags}, gradients);
      reference.step();
    }
  }
}

TEST_P(Training, CountsEveryGradientOfAVeryHotId) {
  constexpr std::size_t kCopies = 300'001;
  Trainer trainer({table_with(options(10)), table_with(options(10))});
  trainer.train({{0, joined({6}, Keys(kCopies, 7))}, {1, Keys(40, 7)}},
                {Floats(4 + kCopies * 4, 1), Floats(160, 1)});
  EXPECT_THAT(trainer.rows({7}), Each(-float{kCopies}));
  EXPECT_THAT(trainer.rows({7}, 1), Each(-40));
}

TEST_P(Training, RepeatsBitForBitOnAnyNumberOfThreads) {
  std::vector<EmbeddingTable> tables = mixed_tables(device(), {8});
  tables[0].element_type = ElementType::kBFloat16;
  const Matrices first = outputs_of_training(tables);
  for (EmbeddingTable& table : tables) table.options.threads = 1;
  EXPECT_EQ(outputs_of_training(tables), first);
}

using TrainingOnGpu = OnGpu;

TEST_F(TrainingOnGpu, AgreesWithTheCpuWithinRounding) {
  expect_near(outputs_of_training(mixed_tables(Device::kGpu, {8})),
              outputs_of_training(mixed_tables(Device::kCpu, {8})), 2e-4F);
}

TEST_P(Training, UpdatesTooSmallForSixteenBitsAreNotLost) {
  for (const auto& [type, gap] :
       {std::pair(ElementType::kFloat16, 0x1p-10F), std::pair(ElementType::kBFloat16, 0x1p-7F)}) {
    for (const float start : {1.5F, -1.5F}) {
      EmbeddingTable table = table_with(options(1000, start > 0 ? 8 : 7), Sgd{1}, Constant{start});
      table.element_type = type;
      Trainer trainer({table});
      const Keys ids = sequence(0, 1000);
      const Floats tenth_of_a_gap(1000 * table.options.dim, gap / 10);
      trainer.train({{0, ids}}, {tenth_of_a_gap});
      EXPECT_THAT(trainer.rows(ids), Each(AnyOf(start, start - gap)));
      for (int step = 1; step < 20; ++step) trainer.train({{0, ids}}, {tenth_of_a_gap});

      // Each element falls by a binomial number of gaps, with a mean of 2 and a variance of 1.8.
      const Floats rows = trainer.rows(ids);
      double falls = 0;
      double squares = 0;
      for (const float value : rows) {
        falls += (start - value) / gap;
        squares += std::pow((start - value) / gap - 2, 2);
      }
      EXPECT_NEAR(falls / static_cast<double>(rows.size()), 2, 0.07);
      EXPECT_NEAR(squares / static_cast<double>(rows.size()), 1.8, 0.2);
    }
  }
}

TEST_P(Training, SixteenBitRowsFollowFloatRowsToTheirPrecision) {
  std::vector<EmbeddingTable> tables = mixed_tables(device(), {3, 4});
  const Matrices exact = outputs_of_training(tables);
  for (EmbeddingTable& table : tables) table.element_type = ElementType::kFloat16;
  const Matrices rounded = outputs_of_training(tables);
  double error = 0;
  double size = 0;
  for (std::size_t f = 0; f < exact.size(); ++f) {
    for (std::size_t i = 0; i < exact[f].size(); ++i) {
      error += std::abs(rounded[f][i] - exact[f][i]);
      size += std::abs(exact[f][i]);
    }
  }
  EXPECT_GT(error, 0);
  EXPECT_LT(error, 0x1p-10 * size);
}

TEST_P(Training, AFeatureWithoutAGradientTakesNoPart) {
  for (const bool accumulate : {false, true}) {
    const EmbeddingTable decaying = table_with(options(4, 1), Sgd{1, 0.5F}, Constant{8});
    Trainer trainer({decaying, decaying}, {0, accumulate});
    Buffers buffers(trainer.tables, {{1, {1}}, {0, {2, 1}}, {0, {1}}});
    trainer.forward(buffers);
    buffers.gradients[0] = buffers.gradients[1] = {};
    trainer.backward(buffers, {{1}, {1, 1}, {1}});
    if (accumulate) trainer.embeddings.step();
    EXPECT_EQ(trainer.lookup({{0, {1, 2}}, {1, {1}}}), (Matrices{{3, 8}, {8}}));
    EXPECT_EQ(trainer.embeddings.progress(1).steps, 0U);
  }
}

TEST_P(Training, ARateOfZeroChangesNoRowUnderAnyOptimizer) {
  for (const Optimizer& optimizer : kOptimizers) {
    Trainer trainer({table_with(options(4, 1), optimizer, Constant{2})});
    trainer.embeddings.set_lr(0, 0);
    trainer.train({{0, {1}}}, {{3}});
    EXPECT_THAT(trainer.rows({1}), ElementsAre(2));
  }
}

TEST_P(Training, ARowWhoseGradientIsNotFiniteIsSkippedAndCounted) {
  for (const Optimizer& optimizer : kOptimizers) {
    for (const std::size_t dim : {2, 132}) {
      Trainer trainer({table_with(options(4, dim), optimizer, Constant{2})});
      Floats gradient(103 * dim, 1);
      gradient[dim - 1] = NAN;
      gradient[50 * dim] = INFINITY;
      trainer.train({{0, joined({1, 2, 3}, Keys(100, 3))}}, {gradient});
      EXPECT_THAT(trainer.rows({1, 3}), Each(2));
      EXPECT_THAT(trainer.state({1, 3}), Each(0));
      EXPECT_THAT(trainer.rows({2}), Each(::testing::Lt(2)));
      EXPECT_EQ(trainer.statistics().skipped_updates, 2U);
    }
  }
}

TEST_P(Training, FtrlKeepsItsRowsWhenTheRateChanges) {
  Trainer trainer({table_with(options(4, 1), Ftrl{0.5F, 0.1F, 0.01F, 0.02F})});
  for (int step = 0; step < 100; ++step) trainer.train({{0, {1}}}, {{trainer.rows({1})[0] - 1}});
  const float trained = trainer.rows({1})[0];
  EXPECT_NEAR(trained, 1, 0.01);
  for (const float lr : {0.05F, 5.0F}) {
    trainer.embeddings.set_lr(0, lr);
    trainer.train({{0, {1}}}, {{0}});
    EXPECT_NEAR(trainer.rows({1})[0], trained, 1e-6);
  }
}

TEST_P(Training, AdamWHasPyTorchsDecayAndEps) {
  Trainer trainer({table_with(options(4, 1), AdamW{}, Constant{1})});
  trainer.train({{0, {1}}}, {{1e-7F}});
  EXPECT_NEAR(trainer.rows({1})[0], 1 - 0.001 * 0.01 - 0.001 / 1.1, 2e-7);
}

TEST_P(Training, PaddingIsLeftOutOfBagsAndNeverTrained) {
  EmbeddingTable table = table_with(options(4, 1), Sgd{1}, Constant{6});
  table.padding_id = -1;
  Trainer trainer({table});
  const Features features = {{0, {-1, 1}},
                             {0, {2, -1, 3, -1}, Pooling::kMean, {0, 3}},
                             {0, {-1, 1}, Pooling::kSum, {0}, {5, 2}}};
  EXPECT_EQ(trainer.train(features, {{1, 1}, {4, 1}, {1}}), (Matrices{{0, 6}, {6, 0}, {12}}));
  EXPECT_THAT(trainer.rows({-1, 1, 2, 3}), ElementsAre(0, 3, 4, 4));
  EXPECT_EQ(trainer.statistics().size, 3U);
  EXPECT_EQ(trainer.statistics().misses, 4U);
}

TEST_P(Training, ARowGivenToThePaddingIsNeitherEvictedNorExpired) {
  for (const Policy policy : {Policy::kLru, Policy::kEpochLru, Policy::kLfu}) {
    EmbeddingTable table = table_with(options(2, 1, policy));
    table.options.track_age = true;
    table.padding_id = -1;
    Trainer trainer({table});
    auto rows = trainer.embeddings.table<float>(0);
    const Array<Key> padding(device(), Keys{-1});
    const Array<float> row(device(), Floats{7});
    rows.insert_or_assign({padding.data(), 1}, row.data());
    for (Key id = 0; id < 10; id += 2) {
      trainer.train({{0, {id, id, id + 1, id + 1}}}, {Floats(4, 1)});
    }
    rows.set_epoch(1);
    rows.expire(0);
    EXPECT_EQ(rows.size(), 1U);
    EXPECT_THAT(trainer.rows({-1}), ElementsAre(7));
  }
}

TEST_P(Training, AStepScalesItsGradientsAndDropsThemIfTheScaleIsNotFinite) {
  Trainer trainer({table_with(options(4, 1))}, {0, true});
  for (const float scale : {INFINITY, 0.25F, NAN}) {
    const Array<float> on_device(device(), Floats{scale});
    trainer.train({{0, {1}}}, {{100}});
    trainer.embeddings.drop_gradients();
    trainer.train({{0, {1, 1}}}, {{3, 5}});
    trainer.embeddings.step(on_device.data(), trainer.stream.get());
    trainer.embeddings.step();
    trainer.stream.wait();
  }
  EXPECT_THAT(trainer.rows({1}), ElementsAre(-2));
  EXPECT_EQ(trainer.embeddings.progress(0).steps, 1U);
}

TEST_P(Training, GivesTheSameBitsWhicheverRowsTheIdsHave) {
  std::mt19937 random(5);
  for (const std::size_t dim : {1, 8, 33, 128, 300}) {
    const std::vector tables = {table_with(options(3000, dim), RowwiseAdagrad{{0.1F}})};
    Trainer first(tables);
    Trainer second(tables);
    Keys ids = sequence(0, 3000);
    first.forward({{0, ids}});
    std::shuffle(ids.begin(), ids.end(), random);
    second.forward({{0, ids}});
    for (const std::size_t count : {100, 20'000}) {
      const Features features = {random_ids(random, 0, count, 3000, Pooling::kSum),
                                 {0, Keys(count / 5, 7)}};
      const Matrices gradients = random_gradients(random, tables, features);
      first.train(features, gradients);
      second.train(features, gradients);
    }
    EXPECT_TRUE(bits_of(first.rows(ids)) == bits_of(second.rows(ids))) << "dim " << dim;
  }
}

}  // namespace
}  // namespace emberkv::testing
