// Training as PyTorch does it: a forward reads, a backward keeps, and a step writes.
#include <cmath>
#include <numeric>

#include "tests/embedding/trainer.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class DeferredTrainer : public Trainer {
 public:
  using Trainer::Trainer;

  Matrices keep(const Features& features, const Matrices& gradients, bool uses = true) {
    Buffers& b = kept_.emplace_back(tables, features);
    b.write_gradients(gradients);
    core.read(b.features, b.outputs, b.tape(), nullptr);
    core.keep(b.features, b.gradients, b.tape(), uses, detail::kNoReceipt, nullptr);
    return b.read_outputs();
  }

  void apply(float factor = 1) {
    core.apply({factor}, {}, nullptr);
    core.check(nullptr);
    kept_.clear();
  }

  float norm(std::size_t most_ids) {
    const Array<float> norms(device_, most_ids);
    core.gradient_norms({}, norms.data(), most_ids, nullptr);
    const Floats each = norms.read();
    return std::sqrt(std::inner_product(each.begin(), each.end(), each.begin(), 0.0F));
  }

  /// Returns the distinct ids.
  Keys fold(float factor = 1) {
    std::vector<Matrix<float>> sums;
    std::size_t total = 0;
    for (const auto [table, count] : core.count_kept(nullptr)) {
      sums.push_back({sums_.emplace_back(device_, count * tables[table].options.dim).data()});
      total += count;
    }
    const Array<Key> ids(device_, total);
    const Array<char>& tape = tapes_.emplace_back(
        device_, detail::EmbeddingCore::tape_bytes(total, 0, detail::TapeContents::for_fold()), 8);
    core.fold({factor}, ids.data(), sums, {tape.data(), tape.size()}, nullptr);
    core.check(nullptr);
    kept_.clear();
    return ids.read();
  }

  detail::EmbeddingCore& core = embeddings.core();

 private:
  Device device_ = tables[0].options.device;
  std::deque<Buffers> kept_;
  std::deque<Array<float>> sums_;
  std::deque<Array<char>> tapes_;
};

Scores scores_of(const Trainer& trainer, const Keys& ids, std::size_t table = 0) {
  const Device device = trainer.tables[0].options.device;
  const Array<Key> keys(device, ids);
  const Array<Score> scores(device, Scores(ids.size()));
  const Array<float> rows(device, ids.size() * trainer.tables[table].options.dim);
  Results<float> results;
  results.scores = scores.data();
  trainer.embeddings.table<float>(table).find({keys.data(), keys.size()}, rows.data(), results);
  return scores.read();
}

EMBERKV_SUITE(Deferred);

TEST_P(Deferred, AStepDoesWhatOneForwardAndBackwardOnAllItsBatchesDo) {
  for (const Policy policy : {Policy::kLru, Policy::kLfu, Policy::kEpochLfu, Policy::kNoEviction}) {
    std::vector<EmbeddingTable> tables = {
        table_with(options_for(device(), 120, 4, policy), Adagrad{0.1F, 1e-3F}, Normal{}),
        table_with(options_for(device(), 50, 3, policy), Sgd{0.01F}, Normal{})};
    tables[1].admit_after = 3;
    Trainer at_once(tables);
    DeferredTrainer deferred(tables);
    std::mt19937 random(7);
    for (int step = 0; step < 8; ++step) {
      Features all;
      Matrices all_gradients;
      Matrices outputs;
      for (int part = 0; part <= step % 3; ++part) {
        const Features features = {random_ids(random, 1, 200, 400, Pooling::kMean),
                                   random_ids(random, 0, 300, 400, static_cast<Pooling>(part))};
        const Matrices gradients = random_gradients(random, tables, features);
        outputs = joined(outputs, deferred.keep(features, gradients));
        all = joined(all, features);
        all_gradients = joined(all_gradients, gradients);
      }
      if (step % 2 == 1) deferred.fold();
      deferred.apply();
      expect_near(outputs, at_once.train(all, all_gradients), 1e-4F);
      for (const std::size_t t : {0, 1}) {
        EXPECT_EQ(scores_of(deferred, sequence(-1, 400), t),
                  scores_of(at_once, sequence(-1, 400), t));
        EXPECT_EQ(deferred.statistics(t).hits, at_once.statistics(t).hits);
        EXPECT_EQ(deferred.statistics(t).misses, at_once.statistics(t).misses);
      }
    }
  }
}

TEST_P(Deferred, OnlyALiveStepChangesTheTable) {
  DeferredTrainer trainer({table_with(options(4, 1))});
  trainer.keep({{0, {1, 2}}}, {{1, 1}});
  EXPECT_EQ(trainer.statistics().size, 0U);
  trainer.apply(NAN);
  const Progress progress = trainer.embeddings.progress(0);
  EXPECT_EQ(trainer.statistics().size + trainer.statistics().misses + progress.steps, 0U);
  EXPECT_EQ(progress.clock, 1U);
}

TEST_P(Deferred, AnIdThatLostItsRowAfterTheForwardGetsANewOne) {
  DeferredTrainer trainer({table_with(options(2, 1))});
  trainer.train({{0, {1, 2}}}, {{5, 5}});
  trainer.keep({{0, {1, 7, 1}}}, {{1, 1, 1}});
  trainer.train({{0, {7, 8}}}, {{10, 10}});
  trainer.apply();
  EXPECT_THAT(trainer.rows({1, 7, 8}), ElementsAre(-2, -11, 0));
}

TEST_P(Deferred, ABatchThatDoesNotUseItsIdsTrainsOnlyThoseWithRows) {
  Options custom = options(4, 1);
  custom.policy = Policy::kCustom;
  for (const bool folds : {false, true}) {
    DeferredTrainer trainer({table_with(custom)});
    trainer.forward({{0, {1}, Pooling::kNone, {}, {}, {10}}});
    trainer.keep({{0, {1, 2}}}, {{1, 1}}, false);
    trainer.apply();
    EXPECT_THAT(trainer.rows({1, 2}), ElementsAre(-1, 0));

    Buffers scored(trainer.tables, {{0, {3}, Pooling::kNone, {}, {}, {30}}});
    const Array<char> tape(device(), 2 * scored.tape().bytes, 8);
    scored.write_gradients({{1}});
    trainer.core.read(scored.features, scored.outputs, {tape.data(), tape.size()}, nullptr);
    trainer.core.keep(scored.features, scored.gradients, {tape.data(), tape.size()}, true,
                      detail::kNoReceipt, nullptr);
    trainer.keep({{0, {1, 2, 3}}}, {{1, 1, 1}}, false);
    if (folds) trainer.fold();
    trainer.apply();
    EXPECT_THAT(trainer.rows({1, 2, 3}), ElementsAre(-2, 0, -2));
    EXPECT_THAT(scores_of(trainer, {1, 3}), ElementsAre(10, 30));
  }
}

TEST_P(Deferred, TheNormAndAFoldSeeEachIdsSumButNoPaddingOrFrozenTable) {
  std::vector tables(2, table_with(options(4, 1)));
  tables[0].padding_id = 0;
  DeferredTrainer trainer(tables);
  trainer.forward({{0, {1}}, {1, {1}}});
  trainer.core.set_role(1, {false, true}, nullptr);
  trainer.keep({{0, {1, 2, 0}}, {1, {1, 2}}}, {{1, 6, 50}, {50, 50}});
  trainer.keep({{0, {2, 1}}}, {{-2, 2}});
  EXPECT_EQ(trainer.norm(7), 5);
  EXPECT_THAT(trainer.fold(2), ElementsAre(2, 1)) << "in the order of their last uses";
  EXPECT_EQ(trainer.norm(2), 10);
  trainer.keep({{1, {1, 2}}}, {{50, 50}});
  trainer.apply();
  EXPECT_THAT(trainer.rows({0, 1, 2}), ElementsAre(0, -6, -8));
  EXPECT_THAT(trainer.rows({1}, 1), Each(0));
  EXPECT_EQ(trainer.statistics(1).size, 1U);
}

TEST_P(Deferred, ANormBeforeTheStepChangesNoBitOfIt) {
  for (const std::size_t dim : {1, 7, 32, 33, 128, 200, 301}) {
    const std::vector tables(2, table_with(options(3000, dim), RowwiseAdagrad{{0.1F}}, Normal{}));
    DeferredTrainer plain(tables);
    DeferredTrainer measured(tables);
    std::mt19937 random(3);
    for (const std::size_t count : {50, 6000}) {
      const Features features = {random_ids(random, 0, count, 2000, Pooling::kSum),
                                 random_ids(random, 1, count, 3, Pooling::kNone)};
      const Matrices gradients = random_gradients(random, tables, features);
      plain.keep(features, gradients);
      measured.keep(features, gradients);
      const float norm = measured.norm(2 * count);
      EXPECT_EQ(measured.norm(2 * count), norm);
      plain.apply(0.3F);
      measured.apply(0.3F);
      EXPECT_EQ(measured.lookup(features), plain.lookup(features)) << dim << ' ' << count;
    }
  }
}

TEST_P(Deferred, ATableThatThawsAfterTheNormGetsItsWholeGradient) {
  DeferredTrainer trainer({table_with(options(4, 1))});
  Floats gradient(100, 1);
  gradient[0] = 2;
  trainer.core.set_role(0, {false, true}, nullptr);
  trainer.keep({{0, Keys(100, 7)}}, {gradient});
  EXPECT_EQ(trainer.norm(100), 0);
  trainer.core.set_role(0, {}, nullptr);
  trainer.apply();
  EXPECT_THAT(trainer.rows({7}), ElementsAre(-101));
}

TEST_P(Deferred, ATableTakesAnotherOptimizerAndKeepsItsRows) {
  for (const std::size_t budget : {kUnlimited, std::size_t{8000}, std::size_t{1000}}) {
    Options sized = options(100, 5);
    sized.max_capacity = 300;
    sized.hbm_budget = budget;
    DeferredTrainer trainer({table_with(sized, Sgd{1}, Normal{})});
    const Keys ids = sequence(0, 200);
    trainer.train({{0, ids}}, {Floats(1000, 1)});
    for (const Optimizer& optimizer :
         {Optimizer(Adam{1}), Optimizer(Adagrad{1}), Optimizer(Sgd{0.25F})}) {
      Floats rows = trainer.rows(ids);
      const Buffers coming(trainer.tables, {{0, sequence(150, 50)}});
      trainer.embeddings.prefetch(coming.features);
      trainer.keep({{0, ids}}, {Floats(1000, 4)});
      trainer.core.reset_optimizer(0, optimizer, nullptr);
      EXPECT_EQ(trainer.rows(ids), rows);
      EXPECT_THAT(trainer.state(ids), Each(0));
      trainer.apply();
      for (float& value : rows) value -= 1;
      expect_near({trainer.rows(ids)}, {rows}, 1e-4F);
    }
    EXPECT_THAT([&] { trainer.core.set_optimizer(0, Adam{}, nullptr); }, throws("another kind"));
  }
}

}  // namespace
}  // namespace emberkv::testing
