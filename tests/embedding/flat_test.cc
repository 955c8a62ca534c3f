// A flat batch gives what the list of its features gives.
#include <algorithm>
#include <numeric>

#include "tests/embedding/trainer.h"

namespace emberkv::testing {
namespace {

using ::testing::Each;
using Offsets = std::vector<std::int64_t>;

struct HostBatch {
  std::size_t features;
  std::size_t bags;
  Keys ids = {};
  Offsets offsets = {0};
  Floats weights = {};

  Ids feature(const Column& column) const {
    const auto first = offsets.begin() + static_cast<std::ptrdiff_t>(column.feature * bags);
    const std::int64_t end = first[static_cast<std::ptrdiff_t>(bags)];
    Ids own{column.table, Keys(ids.begin() + *first, ids.begin() + end), column.pooling};
    if (!weights.empty()) own.weights.assign(weights.begin() + *first, weights.begin() + end);
    if (column.pooling == Pooling::kNone) return own;
    std::transform(first, first + static_cast<std::ptrdiff_t>(bags),
                   std::back_inserter(own.offsets),
                   [&](std::int64_t offset) { return offset - *first; });
    return own;
  }
};

HostBatch random_batch(std::mt19937& random, std::size_t features, std::size_t bags, bool ragged,
                       bool weighted = false) {
  HostBatch batch{features, bags};
  for (std::size_t bag = 0; bag < features * bags; ++bag) {
    const std::size_t size = ragged ? random() % (1 + 3 * (bag / bags)) : 2;
    batch.ids = joined(batch.ids, random_ids(random, 0, size, 500, Pooling::kNone).ids);
    batch.offsets.push_back(static_cast<std::int64_t>(batch.ids.size()));
  }
  for (std::size_t i = 0; weighted && i < batch.ids.size(); ++i) {
    batch.weights.push_back(static_cast<float>(random() % 5));
  }
  return batch;
}

/// A flat batch on the device, with room for its output.
struct FlatBuffers {
  FlatBuffers(Device device, const Layout& layout, const HostBatch& host, bool pooled, bool ragged)
      : ids(device, host.ids),
        offsets(device, host.offsets),
        weights(device, host.weights),
        matrix(device, (pooled ? host.bags : host.ids.size()) * layout.width),
        memory(device, Embeddings::tape_bytes(host.ids.size(), host.features), 8),
        batch{
            ids.data(),    ids.size(), host.features, host.bags, ragged ? offsets.data() : nullptr,
            weights.data()} {}

  Tape tape() const { return {memory.data(), memory.size()}; }

  Array<Key> ids;
  Array<std::int64_t> offsets;
  Array<float> weights;
  Array<float> matrix;
  Array<char> memory;
  FlatBatch batch;
};

/// Pooled features side by side, or unpooled ones one after another.
Floats join(const Matrices& matrices, std::size_t rows) {
  Floats all;
  for (std::size_t row = 0; row < rows; ++row) {
    for (const Floats& matrix : matrices) {
      const std::size_t dim = matrix.size() / rows;
      all.insert(all.end(), matrix.data() + row * dim, matrix.data() + (row + 1) * dim);
    }
  }
  return all;
}

struct Shape {
  std::vector<std::size_t> dims;
  std::vector<Column> columns;
  std::size_t features;
  bool weighted = false;
};

void expect_same_training(const Options& options, const Shape& shape, bool ragged,
                          bool accumulate) {
  std::vector<EmbeddingTable> tables;
  for (const std::size_t dim : shape.dims) {
    tables.push_back(table_with(options, RowwiseAdagrad{{0.1F, 1e-3F}}, Normal{}));
    tables.back().options.dim = dim;
  }
  Trainer listed(tables, {0, accumulate});
  Trainer flat(tables, {0, accumulate});
  const Layout layout = flat.embeddings.layout(shape.columns);
  const bool pooled = shape.columns[0].pooling != Pooling::kNone;
  std::mt19937 random(3);
  for (const std::size_t bags : {1, 150, 0, 37, 150, 20}) {
    const HostBatch host = random_batch(random, shape.features, bags, ragged, shape.weighted);
    Features features;
    for (const Column& column : shape.columns) features.push_back(host.feature(column));
    const Matrices gradients = random_gradients(random, tables, features);
    const Floats expected = join(listed.train(features, gradients), pooled ? bags : 1);

    FlatBuffers b(options.device, layout, host, pooled, ragged);
    flat.embeddings.prefetch(layout, b.batch);
    flat.embeddings.lookup(layout, b.batch, {b.matrix.data()});
    expect_near({b.matrix.read()}, {expected}, 1e-4F);
    flat.embeddings.forward(layout, b.batch, {b.matrix.data()}, b.tape());
    expect_near({b.matrix.read()}, {expected}, 1e-4F);
    b.matrix.write(join(gradients, pooled ? bags : 1));
    flat.embeddings.backward(layout, b.batch, {b.matrix.data()}, b.tape());
    flat.embeddings.check();
    if (!accumulate || bags == 1 || bags == 37) continue;
    for (Trainer* trainer : {&listed, &flat}) trainer->embeddings.step();
  }
  for (std::size_t t = 0; t < tables.size(); ++t) {
    expect_near({flat.rows(sequence(-1, 500), t)}, {listed.rows(sequence(-1, 500), t)}, 1e-4F);
    EXPECT_EQ(flat.statistics(t).evictions, listed.statistics(t).evictions);
  }
}

constexpr Pooling kNone = Pooling::kNone;

const std::vector<Shape> kShapes = {
    {{8, 8, 8}, {{0, 0}, {1, 1}, {2, 2}}, 3, true},
    {{4, 3, 4}, {{3, 2, Pooling::kMean}, {0, 1}, {2, 0}, {4, 2}}, 6},
    {{4, 4}, {{0, 1, kNone}, {1, 0, kNone}, {2, 1, kNone}}, 3},
};

EMBERKV_SUITE(Flat);

TEST_P(Flat, TrainsAsTheListOfItsFeatures) {
  for (const Shape& shape : kShapes) {
    for (const bool ragged : {false, true}) {
      for (const bool accumulate : {false, true}) {
        expect_same_training(options(100), shape, ragged, accumulate);
      }
    }
  }
}

TEST_P(Flat, TrainsTablesThatGrowIntoTwoTiers) {
  Options tiered = options(10);
  tiered.max_capacity = 400;
  tiered.hbm_budget = 4000;
  for (const Shape& shape : kShapes) expect_same_training(tiered, shape, true, false);
}

TEST_P(Flat, NamesWhatIsWrongWithItsColumnsOrBatch) {
  Trainer trainer({table_with(options(4, 1)), table_with(options(4, 2))});
  Embeddings& embeddings = trainer.embeddings;
  const auto making = [&](const std::vector<Column>& columns) {
    return [&, columns] { embeddings.layout(columns); };
  };
  EXPECT_THAT(making({}), throws("no columns"));
  EXPECT_THAT(making({{0, 2}}), throws("table is 2"));
  EXPECT_THAT(making({{0, 0}, {0, 1}}), throws("two columns name feature 0"));
  EXPECT_THAT(making({{0, 0}, {1, 1, kNone}}), throws("only some"));
  EXPECT_THAT(making({{0, 0, kNone}, {1, 1, kNone}}), throws("differ in dim"));

  const Layout layout = embeddings.layout({{0, 0}, {1, 1}});
  EXPECT_EQ(layout.width, 3U);
  EXPECT_EQ(embeddings.layout({{0, 0}, {1, 1}}).stored, layout.stored);
  const FlatBuffers b(device(), layout, {2, 1, {1, 2, 3}, {0, 1, 3}}, true, false);
  const auto calling = [&](const Layout& on, std::size_t features) {
    return [&, on, features] {
      embeddings.lookup(on, {b.batch.ids, 3, features, 1}, {b.matrix.data()});
    };
  };
  EXPECT_THAT(calling(layout, 1), throws("has 1 features, but the layout is for 2"));
  EXPECT_THAT(calling(layout, 2), throws("3 ids do not make 2 bags"));
  EXPECT_THAT(calling({}, 3), throws("not made by these"));
}

TEST_P(Flat, BadOffsetsGiveNoResultAndTrainNothing) {
  for (const Pooling pooling : {Pooling::kSum, kNone}) {
    for (const std::size_t first_table : {0, 1}) {
      Trainer trainer({table_with(options(4, 1)), table_with(options(4, 1))});
      const Layout layout =
          trainer.embeddings.layout({{0, first_table, pooling}, {1, 1 - first_table, pooling}});
      for (const Offsets& offsets :
           {Offsets{1, 2, 3}, {0, 1, 2}, {0, 4, 3}, {0, -1, 3}, {0, 1, 9}}) {
        const FlatBuffers b(device(), layout, {2, 1, {1, 2, 3}, offsets}, pooling != kNone, true);
        const auto train = [&] {
          trainer.embeddings.forward(layout, b.batch, {b.matrix.data()}, b.tape());
          trainer.embeddings.check();
        };
        EXPECT_THAT(train, throws("the offsets of features["));
        EXPECT_THAT(b.matrix.read(), Each(::testing::AnyOf(0, ::testing::IsNan())));
        EXPECT_EQ(trainer.statistics(0).size + trainer.statistics(1).size, 0U);
      }
    }
  }
}

}  // namespace
}  // namespace emberkv::testing
