// Drives an Embeddings with host vectors.
#pragma once

#include <deque>
#include <map>
#include <random>
#include <vector>

#include "emberkv/embeddings.h"
#include "tests/support/array.h"
#include "tests/support/data.h"

namespace emberkv::testing {

using Floats = std::vector<float>;
using Matrices = std::vector<Floats>;  // One for each feature.

/// A feature on the host.
struct Ids {
  std::size_t lines() const { return pooling == Pooling::kNone ? ids.size() : offsets.size(); }

  std::size_t table = 0;
  Keys ids = {};
  Pooling pooling = Pooling::kNone;
  std::vector<std::int64_t> offsets = {};
  Floats weights = {};
  Scores scores = {};
};
using Features = std::vector<Ids>;

/// One call's arguments on the device.
class Buffers {
 public:
  /// `padding` floats go before each matrix and after each of its rows.
  Buffers(const std::vector<EmbeddingTable>& tables, const Features& host, std::size_t padding = 0);

  Matrices read_outputs() const;
  void write_gradients(const Matrices& matrices);
  Tape tape() const { return {tape_.data(), tape_.size()}; }

  std::vector<Feature> features;
  Outputs outputs;
  Gradients gradients;

 private:
  struct Arrays {
    Arrays(Device device, const Ids& host, std::size_t dim, std::size_t padding);

    std::size_t dim;
    std::size_t stride;
    Array<Key> ids;
    Array<std::int64_t> offsets;
    Array<float> weights;
    Array<Score> scores;
    Array<float> output;
    Array<float> gradient;
  };

  std::deque<Arrays> arrays_;
  Array<char> tape_;
};

class Trainer {
 public:
  explicit Trainer(const std::vector<EmbeddingTable>& tables, const EmbeddingOptions& options = {});

  Matrices lookup(const Features& features);
  Floats rows(const Keys& ids, std::size_t table = 0) { return lookup({{table, ids}})[0]; }

  Matrices forward(Buffers& buffers);
  Matrices forward(const Features& features);
  void backward(Buffers& buffers, const Matrices& gradients);

  /// A forward and its backward.
  Matrices train(const Features& features, const Matrices& gradients);

  Floats state(const Keys& ids, std::size_t table = 0);
  Statistics statistics(std::size_t table = 0) const {
    return embeddings.table<float>(table).statistics();
  }

  const std::vector<EmbeddingTable> tables;
  Embeddings embeddings;
  TestStream stream;
  std::size_t padding = 0;
};

inline EmbeddingTable table_with(const Options& options, const Optimizer& optimizer = Sgd{1},
                                 const Initializer& initializer = Constant{0}) {
  return {options, ElementType::kFloat32, initializer, optimizer};
}

/// Skewed ids below `universe`. Pooled features get empty bags too, and half of the sums weights.
Ids random_ids(std::mt19937& random, std::size_t table, std::size_t count, std::size_t universe,
               Pooling pooling);

Matrices random_gradients(std::mt19937& random, const std::vector<EmbeddingTable>& tables,
                          const Features& features);

/// Expects equality to within this share of each value, or of 1 if that is more.
void expect_near(const Matrices& actual, const Matrices& expected, float tolerance);

}  // namespace emberkv::testing
