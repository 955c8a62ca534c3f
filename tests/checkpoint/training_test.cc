// Checkpoints of an Embeddings.
#include <cmath>

#include "tests/checkpoint/support.h"
#include "tests/embedding/trainer.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(SavedTraining);

/// One for each optimizer. They evict, and between them have admission and every element type.
std::vector<EmbeddingTable> every_kind_of_table(Device device) {
  const std::vector<Optimizer> optimizers = {Sgd{0.1F, 0.01F},
                                             Adagrad{0.1F, 1e-6F, 0.2F, 0.05F},
                                             RowwiseAdagrad{{0.1F}},
                                             Adam{0.05F, 0.8, 0.95, 1e-2F, 0.05F},
                                             AdamW{0.05F, 0.9, 0.999, 1e-3F, 0.3F},
                                             Ftrl{0.1F, 0.5F, 0.003F, 0.2F, 0.1F}};
  const std::vector<Initializer> initializers = {Uniform{-1, 2}, Normal{1, 0.3F}, Constant{0.1F},
                                                 TruncatedNormal{0, 1, -INFINITY, 1}};
  const ElementType types[] = {ElementType::kFloat32, ElementType::kBFloat16,
                               ElementType::kFloat16};
  std::vector<EmbeddingTable> tables;
  for (std::size_t t = 0; t < optimizers.size(); ++t) {
    const Policy policy = t % 2 == 0 ? Policy::kLru : Policy::kLfu;
    tables.push_back({tracking(options_for(device, 40, 1 + t, policy)), types[t % 3],
                      initializers[t % 4], optimizers[t], 1 + t % 2, t % 2 * 1001});
  }
  return tables;
}

/// Returns every output.
Matrices train(Trainer& trainer, unsigned seed, int steps = 5) {
  std::mt19937 random(seed);
  Matrices outputs;
  for (int step = 0; step < steps; ++step) {
    Features features;
    for (std::size_t t = 0; t < trainer.tables.size(); ++t) {
      features.push_back(random_ids(random, t, 60, 200, Pooling::kNone));
    }
    const Matrices gradients = random_gradients(random, trainer.tables, features);
    outputs = joined(outputs, trainer.train(features, gradients));
  }
  return outputs;
}

TEST_P(SavedTraining, GoesOnAsIfItHadNeverStopped) {
  const std::vector<EmbeddingTable> tables = every_kind_of_table(device());
  Trainer original(tables, {7});
  train(original, 1);
  original.embeddings.set_lr(3, 0.5F);
  const ScratchFolder folder;
  save(original.embeddings, folder / "0");
  train(original, 2);
  original.embeddings.set_seed(8);
  save_delta_in_background(original.embeddings, folder / "1").wait();

  Trainer fresh(tables);
  fresh.embeddings = load_embeddings(folder / "0");
  Trainer reused(tables, {99});
  train(reused, 9);
  load_into(reused.embeddings, folder / "0");

  const Matrices expected = train(original, 3, 10);
  for (Trainer* copy : {&fresh, &reused}) {
    load_into(copy->embeddings, folder / "1");
    EXPECT_EQ(train(*copy, 3, 10), expected);
  }
}

TEST_P(SavedTraining, ADeltaHoldsAChangeToTheStateAlone) {
  for (const Optimizer& optimizer : std::vector<Optimizer>{Adagrad{}, RowwiseAdagrad{}}) {
    const std::vector tables = {table_with(tracking(options(40, 4)), optimizer)};
    Trainer original(tables);
    original.forward({{0, {1, 2}}});
    const ScratchFolder folder;
    save(original.embeddings, folder / "0");
    const Floats changed(original.embeddings.state_dim(0), 5);
    const Array<Key> key(device(), Keys{2});
    const Array<float> state(device(), changed);
    original.embeddings.restore_state(0, {key.data(), 1}, state.data());
    save_delta(original.embeddings, folder / "1");

    Trainer copy(tables);
    load_into(copy.embeddings, folder / "0");
    load_into(copy.embeddings, folder / "1");
    EXPECT_EQ(copy.state({2}), changed);
  }
}

TEST_P(SavedTraining, OneTableServesWithoutItsStateAndFollowsDeltas) {
  Trainer trainer(every_kind_of_table(device()));
  train(trainer, 1);
  const ScratchFolder folder;
  save(trainer.embeddings, folder / "0", {"", {"a", "b", "c", "users", "e", "f"}});
  train(trainer, 2);
  save_delta(trainer.embeddings, folder / "1");
  EXPECT_EQ(inspect(folder / "1").tables[3].name, "users");
  EXPECT_THAT([&] { load_table<float>(folder / "0"); }, refuses("name one of \"a\", \"b\""));

  LoadOptions one;
  one.table = "users";
  Driver<float> server(load_table<float>(folder / "0", one));
  load_into(server.table, folder / "1");
  EXPECT_TRUE(server.contents() == Driver<float>(trainer.embeddings.table<float>(3)).contents());
  EXPECT_THAT([&] { save_delta(server.table, folder / "2"); }, throws("needs a full save"));
}

TEST_P(SavedTraining, ACompactedChainHasAllThatItsLinksHad) {
  const std::vector<EmbeddingTable> tables = every_kind_of_table(device());
  Trainer original(tables, {7});
  const ScratchFolder folder;
  const std::vector<std::string> chain = {folder / "0", folder / "1", folder / "2", folder / "3"};
  for (unsigned link = 0; link < chain.size(); ++link) {
    train(original, link);
    original.embeddings.set_lr(3, 0.1F * static_cast<float>(link));
    (link == 0 ? save : save_delta)(original.embeddings, chain[link], small_chunks());
  }
  EXPECT_THAT([&] { compact({chain[0], chain[2]}, folder / "c"); }, refuses("needs delta 1"));
  EXPECT_THAT([&] { compact({chain[1]}, folder / "c"); }, refuses("one full checkpoint"));
  EXPECT_THAT([&] { compact(chain, chain[0]); }, throws("is in the chain"));
  compact(chain, folder / "c");

  Trainer copy(tables);
  copy.embeddings = load_embeddings(folder / "c");
  const Keys ids = sequence(-200, 400);
  for (std::size_t t = 0; t < tables.size(); ++t) {
    EXPECT_EQ(copy.rows(ids, t), original.rows(ids, t));
    EXPECT_EQ(bits_of(copy.state(ids, t)), bits_of(original.state(ids, t)));
    const Progress expected = original.embeddings.progress(t);
    const Progress actual = copy.embeddings.progress(t);
    EXPECT_EQ(std::tie(actual.steps, actual.clock, actual.admission_counts),
              std::tie(expected.steps, expected.clock, expected.admission_counts));
  }
  train(original, 9);
  save_delta(original.embeddings, folder / "4");
  load_into(copy.embeddings, folder / "4");
  EXPECT_EQ(copy.rows(ids), original.rows(ids));
}

TEST_P(SavedTraining, AnotherOptimizerStartsAfreshOnlyOnRequest) {
  Trainer original({table_with(options(100), Adam{0.1F})});
  train(original, 1);
  Disk disk;
  disk.save(original.embeddings, "/adam");
  disk.save(original.embeddings.table<float>(0), "/rows");
  const Keys ids = {-1, 0, 1};

  Trainer other({table_with(options(100), Adagrad{0.1F})});
  EXPECT_THAT([&] { disk.load_into(other.embeddings, "/adam"); }, refuses("optimizer adam"));
  for (const bool plain : {false, true}) {
    train(other, 2);
    disk.load_into(other.embeddings, plain ? "/rows" : "/adam", {{}, false, false, plain});
    EXPECT_EQ(other.rows(ids), original.rows(ids));
    EXPECT_EQ(other.state(ids), Floats(12, 0));
    EXPECT_EQ(other.embeddings.progress(0).steps, 0U);
  }
}

TEST_P(SavedTraining, AShareKeepsItsStateAndAdmissionCounts) {
  EmbeddingTable table = table_with(options(300), Adam{0.1F});
  table.admit_after = 3;
  Trainer original({table});
  train(original, 1);
  const ScratchFolder folder;
  save(original.embeddings, folder / "c");

  Trainer half({table});
  half.embeddings = load_embeddings(folder / "c", {{1, 2, ShareBy::kRemainder}});
  EXPECT_EQ(half.state({-1, 1}), original.state({-1, 1}));
  EXPECT_EQ(half.rows({0}), Floats(4, 0));
  EXPECT_TRUE(half.embeddings.progress(0).admission_counts ==
              original.embeddings.progress(0).admission_counts);
}

TEST_P(SavedTraining, ALoadDropsKeptGradients) {
  Trainer trainer({table_with(options(10, 1))}, {0, true});
  trainer.forward({{0, {1}}});
  Disk disk;
  disk.save(trainer.embeddings, "/c");
  trainer.train({{0, {1}}}, {{5}});
  disk.load_into(trainer.embeddings, "/c");
  trainer.embeddings.step();
  EXPECT_EQ(trainer.rows({1}), Floats{0});
}

TEST_P(SavedTraining, AFaultInTheLastTableLeavesTheFirstAlone) {
  const std::vector<EmbeddingTable> tables = every_kind_of_table(device());
  Trainer trainer(tables);
  Trainer twin(tables);
  Disk disk;
  for (const unsigned seed : {1, 2}) {
    disk.save(trainer.embeddings, "/c");
    train(trainer, seed);
    train(twin, seed);
  }
  disk.contents(disk.file_of("/c", "t5-p0-admission")).back() ^= 1;
  EXPECT_THAT([&] { disk.load_into(trainer.embeddings, "/c"); }, refuses("t5-p0-admission"));
  EXPECT_EQ(train(trainer, 3), train(twin, 3));
}

}  // namespace
}  // namespace emberkv::testing
