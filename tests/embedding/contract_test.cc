// The step keeps the table's contract on errors, memory, waiting and graphs.
#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "tests/embedding/trainer.h"
#include "tests/support/allocation_spy.h"
#include "tests/support/counting_allocator.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

/// A whole step, on a batch that is large enough for a sort of several passes.
struct Loop {
  explicit Loop(Trainer& trainer, bool accumulate) : trainer(trainer), accumulate(accumulate) {
    buffers.write_gradients(random_gradients(random, trainer.tables, features));
  }

  void enqueue() { enqueue(trainer.stream.get()); }

  void enqueue(Stream stream) {
    Embeddings& embeddings = trainer.embeddings;
    for (int i = 0; i < 2; ++i) {
      embeddings.forward(buffers.features, buffers.outputs, buffers.tape(), stream);
      embeddings.backward(buffers.features, buffers.gradients, buffers.tape(), stream);
    }
    if (accumulate) embeddings.step(nullptr, stream);
    embeddings.lookup(buffers.features, buffers.outputs, stream);
  }

  Trainer& trainer;
  bool accumulate;
  std::mt19937 random{1};
  Features features = {random_ids(random, 0, 9000, 9000, Pooling::kMean),
                       random_ids(random, 1, 500, 100, Pooling::kNone)};
  Buffers buffers{trainer.tables, features};
};

std::vector<EmbeddingTable> two_tables(const Options& options) {
  std::vector<EmbeddingTable> tables = {table_with(options, Adam{}), table_with(options)};
  tables[1].admit_after = 3;
  tables[1].admission_counters = 5000;
  return tables;
}

EMBERKV_SUITE(Step);

TEST_P(Step, NamesTheOptionThatIsWrong) {
  const auto making = [](const std::function<void(EmbeddingTable&)>& change) {
    std::vector tables(2, table_with(options(4)));
    change(tables[1]);
    return [=] { const Embeddings embeddings(tables); };
  };
  EXPECT_THAT([] { Embeddings({}, {}); }, throws("no tables"));
  EXPECT_THAT(making([](auto& t) { t.options.dim = 0; }), throws("options.dim"));
  EXPECT_THAT(making([](auto& t) { t.options.gpu = 3; }), throws("another device"));
  EXPECT_THAT(making([](auto& t) { t.element_type = ElementType::kInt8; }), throws("element_type"));
  EXPECT_THAT(making([](auto& t) { t.admit_after = 0; }), throws("tables[1], admit_after"));
  EXPECT_THAT(making([](auto& t) { t.admission_counters = 9; }), throws("admission_counters"));
  EXPECT_THAT(making([](auto& t) { t.initializer = Uniform{2, 1}; }), throws("low is above"));
  EXPECT_THAT(making([](auto& t) { t.initializer = Normal{0, -1}; }), throws("deviation"));
  EXPECT_THAT(making([](auto& t) { t.initializer = TruncatedNormal{0, 1, 8, 9}; }),
              throws("0.01%"));
  EXPECT_THAT(making([](auto& t) { t.optimizer = Sgd{NAN}; }), throws("lr is not finite"));
  EXPECT_THAT(making([](auto& t) { t.optimizer = AdamW{0.1F, 1}; }), throws("beta1"));
}

TEST_P(Step, NamesTheArgumentThatIsWrongAndChangesNothing) {
  Trainer trainer({table_with(options(4))});
  const auto calling = [&](const std::function<void(Buffers&)>& change) {
    return [&, change] {
      Buffers buffers(trainer.tables, {{0, {1}}, {0, {2}, Pooling::kSum, {0}, {1}}});
      change(buffers);
      trainer.forward(buffers);
    };
  };
  const Score score = 0;
  EXPECT_THAT(calling([](auto& b) { b.features[1].table = 1; }), throws("features[1]: table is 1"));
  EXPECT_THAT(calling([](auto& b) { b.features[0].ids = nullptr; }), throws("ids is null"));
  EXPECT_THAT(calling([](auto& b) { b.features[0].size = SIZE_MAX; }), throws("kMaxBatch"));
  EXPECT_THAT(calling([](auto& b) { b.features[1].bags = 0; }), throws("offsets name no bag"));
  EXPECT_THAT(calling([](auto& b) { b.features[1].pooling = Pooling::kMean; }), throws("weights"));
  EXPECT_THAT(calling([](auto& b) { b.features[1].pooling = Pooling::kNone; }), throws("offsets"));
  EXPECT_THAT(calling([&](auto& b) { b.features[0].scores = &score; }), throws("kCustom"));
  EXPECT_THAT(calling([](auto& b) { b.outputs[0].values = nullptr; }), throws("output is null"));
  EXPECT_THAT(calling([](auto& b) { b.outputs[0].stride = 3; }), throws("stride"));
  EXPECT_THAT(calling([](auto& b) { b.outputs.pop_back(); }), throws("2 features, but 1"));

  const Buffers b(trainer.tables, {{0, {1}}});
  Embeddings& embeddings = trainer.embeddings;
  EXPECT_THAT([&] { embeddings.forward(b.features, b.outputs, {b.tape().memory, 9}); },
              throws("the tape has 9 bytes, but tape_bytes(1) is"));
  EXPECT_THAT([&] { embeddings.step(); }, throws("accumulate is off"));
  EXPECT_THAT([&] { embeddings.set_lr(0, -1); }, throws("lr"));
  EXPECT_THAT([&] { embeddings.table<Float16>(0); }, throws("another type"));
  EXPECT_EQ(trainer.statistics().size, 0U);
}

const std::vector<std::vector<std::int64_t>> kBadOffsets = {
    {1, 2}, {0, 4}, {0, 2, 1}, {0, INT64_MIN, INT64_MAX}, {-1}};

TEST_P(Step, BadOffsetsThrowAtOnceIfAsked) {
  Trainer trainer({table_with(options(4))}, {0, false, device() == Device::kGpu});
  for (const auto& offsets : kBadOffsets) {
    const Features features = {{0, {1}}, {0, {1, 2, 3}, Pooling::kMean, offsets}};
    EXPECT_THAT([&] { trainer.forward(features); }, throws("forward: the offsets of features[1]"));
    EXPECT_THAT([&] { trainer.lookup(features); }, throws("lookup: the offsets of features[1]"));
  }
  EXPECT_EQ(trainer.statistics().size, 0U);

  const auto ending_at = [&](std::int64_t end) {
    Buffers buffers(trainer.tables, {{0, {1, 2, 3}, Pooling::kSum, {0, end}}});
    buffers.features[0].bags = 1;
    buffers.features[0].offsets_include_end = true;
    trainer.forward(buffers);
  };
  EXPECT_THAT([&] { ending_at(2); }, throws("offsets"));
  EXPECT_NO_THROW(ending_at(3));
}

TEST_P(Step, RefusesTheTapeOfOtherFeatures) {
  for (const bool accumulate : {false, true}) {
    Trainer trainer({table_with(options(4, 1))}, {0, accumulate, true});
    Buffers three(trainer.tables, {{0, {1, 2, 3}}});
    Buffers one(trainer.tables, {{0, {1}}});
    trainer.forward(three);
    EXPECT_THAT([&] { trainer.backward(one, {{1}}); }, throws("the tape is not"));
    EXPECT_THAT([&] { trainer.embeddings.backward(one.features, one.gradients, three.tape()); },
                throws("the tape is not"));
    EXPECT_THAT(trainer.rows({1, 2, 3}), Each(0));
  }
}

TEST_P(Step, TakesACopyOfItsTapeButNotABlankOne) {
  Trainer trainer({table_with(options(4, 1))}, {0, false, true});
  Buffers b(trainer.tables, {{0, {1, 2, 1}}});
  b.write_gradients({{1, 1, 1}});
  trainer.forward(b);
  std::vector<char> bytes(b.tape().bytes);
  const auto backward_from = [&](std::size_t offset) {
    const Array<char> copy(device(), bytes, offset);
    trainer.embeddings.backward(b.features, b.gradients, {copy.data(), copy.size()});
  };
  EXPECT_THAT([&] { backward_from(0); }, throws("the tape is not"));
  copy_bytes(device(), bytes.data(), b.tape().memory, bytes.size());
  EXPECT_THAT([&] { backward_from(1); }, throws("tape.memory is not aligned"));
  backward_from(24);
  EXPECT_THAT(trainer.rows({1, 2}), ElementsAre(-2, -1));
}

TEST_P(Step, TakesFeaturesWithoutIdsAndCallsWithoutFeatures) {
  for (const bool accumulate : {false, true}) {
    Trainer trainer({table_with(options(4, 1), Adam{})}, {0, accumulate});
    EXPECT_EQ(trainer.train({}, {}), Matrices{});
    EXPECT_EQ(trainer.train({{0}, {0, {}, Pooling::kMean, {0, 0}}}, {{}, {1, 1}}),
              (Matrices{{}, {0, 0}}));
    if (accumulate) trainer.embeddings.step();
    EXPECT_EQ(trainer.statistics().size, 0U);
  }
}

TEST_P(Step, AllocatesNothingInASteadyLoop) {
  for (const bool accumulate : {false, true}) {
    Trainer trainer(two_tables(options(1000)), {0, accumulate});
    Loop loop(trainer, accumulate);
    loop.enqueue();
    const std::size_t before = allocations_so_far().calls;
    loop.enqueue();
    EXPECT_EQ(allocations_so_far().calls, before);
    trainer.stream.wait();
  }
}

TEST_P(Step, SurvivesTheFailureOfAnyAllocationAndLeaksNone) {
  std::size_t failures = 0;
  for (std::size_t k = 1; failures + 1 == k; ++k) {
    const auto allocator = std::make_shared<CountingAllocator>();
    allocator->failing_call = k;
    const auto retried = [&](const std::function<void()>& call) {
      try {
        call();
      } catch (const OutOfMemory&) {
        ++failures;
        call();
      }
    };
    Options growing = options(2, 1);
    growing.max_capacity = 100;
    growing.allocator = allocator;
    std::unique_ptr<Trainer> trainer;
    retried([&] {
      trainer = std::make_unique<Trainer>(two_tables(growing), EmbeddingOptions{0, true});
    });
    Buffers buffers(trainer->tables, {{0, sequence(0, 50)}, {1, Keys(3, 7)}});
    retried([&] { trainer->forward(buffers); });
    retried([&] { trainer->backward(buffers, {Floats(50, 1), Floats(3, 1)}); });
    retried([&] { trainer->embeddings.step(); });
    EXPECT_EQ(trainer->statistics().size, 50U);
    EXPECT_THAT(trainer->rows({7}, 1), ElementsAre(-3));
    trainer.reset();
    EXPECT_EQ(allocator->live_bytes(), 0U);
  }
  EXPECT_GE(failures, 10U);
}

TEST_P(Step, ThreadsOnTheirOwnStreamsLoseNoUpdate) {
  Trainer trainer({table_with(options(100, 1)), table_with(options(100, 1))});
  std::vector<std::thread> threads;
  for (const std::size_t table : {0, 1, 0, 1}) {
    threads.emplace_back([&, table] {
      const TestStream stream(device());
      Buffers b(trainer.tables, {{table, {1, 2}}, {1 - table, {1}}});
      b.write_gradients({{1, 1}, {1}});
      for (int i = 0; i < 10; ++i) {
        trainer.embeddings.forward(b.features, b.outputs, b.tape(), stream.get());
        EXPECT_EQ(trainer.embeddings.table<float>(table).size(stream.get()), 2U);
        trainer.embeddings.backward(b.features, b.gradients, b.tape(), stream.get());
      }
      stream.wait();
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(trainer.lookup({{0, {1, 2}}, {1, {1, 2}}}), (Matrices{{-40, -20}, {-40, -20}}));
}

using StepOnGpu = OnGpu;

TEST_F(StepOnGpu, ReportsBadOffsetsLaterAndTrainsNothingWithThem) {
  for (const auto& offsets : kBadOffsets) {
    for (const bool accumulate : {false, true}) {
      Trainer trainer({table_with(options(4, 1))}, {0, accumulate});
      Buffers b(trainer.tables, {{0, {1, 2, 3}, Pooling::kSum, offsets}});
      b.write_gradients({Floats(offsets.size(), 1)});
      Graph(trainer.stream, [&] {
        trainer.embeddings.forward(b.features, b.outputs, b.tape(), trainer.stream.get());
        trainer.embeddings.backward(b.features, b.gradients, b.tape(), trainer.stream.get());
        if (accumulate) trainer.embeddings.step(nullptr, trainer.stream.get());
      }).replay();
      EXPECT_THAT(b.read_outputs()[0], Each(::testing::IsNan()));
      EXPECT_THAT([&] { trainer.embeddings.check(); }, throws("in an earlier call, the offsets"));
      EXPECT_EQ(trainer.statistics().size, 0U);
    }
  }
}

TEST_F(StepOnGpu, ReturnsWhileItsStreamIsStillBlocked) {
  for (const bool accumulate : {false, true}) {
    std::atomic<bool> released = false;
    Trainer trainer(two_tables(options(1000)), {0, accumulate});
    Loop loop(trainer, accumulate);
    loop.enqueue();  // A kernel's first launch may wait.
    trainer.stream.block_until([&] { return released.load(); });
    loop.enqueue();
    EXPECT_TRUE(trainer.stream.busy());
    released = true;
    trainer.stream.wait();
  }
}

TEST_F(StepOnGpu, ReplaysAsItRunsAndFollowsTheRate) {
  for (const bool accumulate : {false, true}) {
    Trainer direct(two_tables(options(1000)), {0, accumulate});
    Trainer replayed(direct.tables, {0, accumulate});
    Loop direct_loop(direct, accumulate);
    Loop replayed_loop(replayed, accumulate);
    const Graph graph(replayed.stream, [&] { replayed_loop.enqueue(); });
    for (const float lr : {0.1F, 0.01F, 0.5F}) {
      for (Trainer* trainer : {&direct, &replayed})
        trainer->embeddings.set_lr(0, lr, trainer->stream.get());
      direct_loop.enqueue();
      direct.stream.wait();
      graph.replay();
      EXPECT_EQ(replayed_loop.buffers.read_outputs(), direct_loop.buffers.read_outputs());
    }
  }
}

/// Runs a step, and captures one during which also(loop, other stream) takes a third.
void expect_three_steps(const Options& options,
                        const std::function<void(Loop&, const TestStream&)>& also) {
  Trainer direct(two_tables(options));
  Trainer mixed(direct.tables);
  Loop direct_loop(direct, false);
  Loop loop(mixed, false);
  const TestStream other(Device::kGpu);
  loop.enqueue();
  mixed.stream.wait();
  const Graph graph(mixed.stream, [&] {
    loop.enqueue();
    also(loop, other);
  });
  other.wait();
  graph.replay();
  for (int i = 0; i < 3; ++i) direct_loop.enqueue();
  direct.stream.wait();
  EXPECT_EQ(loop.buffers.read_outputs(), direct_loop.buffers.read_outputs());
}

TEST_F(StepOnGpu, RunsWhileACaptureIsOpen) {
  expect_three_steps(options(1000),
                     [](Loop& loop, const TestStream& other) { loop.enqueue(other.get()); });
}

TEST_F(StepOnGpu, IsCapturedWhileAnotherCaptureIsOpen) {
  expect_three_steps(options(1000), [](Loop& loop, const TestStream& other) {
    Graph(other, [&] { loop.enqueue(other.get()); }).replay();
  });
}

TEST_F(StepOnGpu, CannotBeCapturedApartFromItsBackward) {
  Trainer trainer({table_with(options(4, 1))}, {0, true});
  trainer.train({{0, {1}}}, {{1}});
  const auto step = [&] { trainer.embeddings.step(nullptr, trainer.stream.get()); };
  EXPECT_THAT([&] { Graph(trainer.stream, step); }, throws("together with all its backwards"));
  step();
  EXPECT_THAT(trainer.rows({1}), ElementsAre(-1));
}

}  // namespace
}  // namespace emberkv::testing
