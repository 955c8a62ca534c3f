#include "tests/embedding/trainer.h"

#include <algorithm>
#include <cmath>

namespace emberkv::testing {
namespace {

std::size_t ids_in(const Features& features) {
  std::size_t count = 0;
  for (const Ids& feature : features) count += feature.ids.size();
  return count;
}

}  // namespace

Buffers::Arrays::Arrays(Device device, const Ids& host, std::size_t dim, std::size_t padding)
    : dim(dim),
      stride(dim + padding),
      ids(device, host.ids),
      offsets(device, host.offsets),
      weights(device, host.weights),
      scores(device, host.scores),
      output(device, host.lines() * stride, padding),
      gradient(device, output.size(), padding) {}

Buffers::Buffers(const std::vector<EmbeddingTable>& tables, const Features& host,
                 std::size_t padding)
    : tape_(tables[0].options.device, Embeddings::tape_bytes(ids_in(host)), 8) {
  for (const Ids& feature : host) {
    const Options& options = tables.at(feature.table).options;
    const Arrays& a = arrays_.emplace_back(options.device, feature, options.dim, padding);
    features.push_back({feature.table, a.ids.data(), a.ids.size(), feature.pooling,
                        a.offsets.data(), a.offsets.size(), false, a.weights.data(),
                        a.scores.data()});
    outputs.push_back({a.output.data(), padding > 0 ? a.stride : 0});
    gradients.push_back({a.gradient.data(), padding > 0 ? a.stride : 0});
  }
}

Matrices Buffers::read_outputs() const {
  Matrices matrices;
  for (const Arrays& a : arrays_) {
    const Floats padded = a.output.read();
    Floats& matrix = matrices.emplace_back();
    std::size_t trampled = 0;
    for (std::size_t i = 0; i < padded.size(); ++i) {
      if (i % a.stride < a.dim) {
        matrix.push_back(padded[i]);
      } else if (padded[i] != poison<float>()) {
        ++trampled;
      }
    }
    EXPECT_EQ(trampled, 0U) << "floats between the rows of an output were written";
  }
  return matrices;
}

void Buffers::write_gradients(const Matrices& matrices) {
  for (std::size_t f = 0; f < arrays_.size(); ++f) {
    Arrays& a = arrays_[f];
    Floats padded(a.gradient.size(), NAN);
    for (std::size_t i = 0; i < matrices[f].size(); ++i) {
      padded.at(i / a.dim * a.stride + i % a.dim) = matrices[f][i];
    }
    a.gradient.write(padded);
  }
}

Trainer::Trainer(const std::vector<EmbeddingTable>& tables, const EmbeddingOptions& options)
    : tables(tables), embeddings(tables, options), stream(tables[0].options.device) {}

Matrices Trainer::lookup(const Features& features) {
  const Buffers buffers(tables, features, padding);
  embeddings.lookup(buffers.features, buffers.outputs, stream.get());
  stream.wait();
  return buffers.read_outputs();
}

Matrices Trainer::forward(Buffers& buffers) {
  embeddings.forward(buffers.features, buffers.outputs, buffers.tape(), stream.get());
  stream.wait();
  return buffers.read_outputs();
}

Matrices Trainer::forward(const Features& features) {
  Buffers buffers(tables, features, padding);
  return forward(buffers);
}

void Trainer::backward(Buffers& buffers, const Matrices& gradients) {
  buffers.write_gradients(gradients);
  embeddings.backward(buffers.features, buffers.gradients, buffers.tape(), stream.get());
  stream.wait();
}

Matrices Trainer::train(const Features& features, const Matrices& gradients) {
  Buffers buffers(tables, features, padding);
  Matrices outputs = forward(buffers);
  backward(buffers, gradients);
  return outputs;
}

Floats Trainer::state(const Keys& ids, std::size_t table) {
  const Array<Key> keys(tables[0].options.device, ids);
  const Array<float> floats(tables[0].options.device, ids.size() * embeddings.state_dim(table));
  embeddings.find_state(table, {keys.data(), keys.size()}, floats.data(), stream.get());
  stream.wait();
  return floats.read();
}

Ids random_ids(std::mt19937& random, std::size_t table, std::size_t count, std::size_t universe,
               Pooling pooling) {
  Ids feature{table, {}, pooling};
  const bool weighted = pooling == Pooling::kSum && random() % 2 == 0;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t range = 1 + random() % (random() % 2 == 0 ? 3 : universe);
    feature.ids.push_back(static_cast<Key>(random() % range) - 1);
    if (weighted) feature.weights.push_back(static_cast<float>(random() % 9) / 4 - 1);
  }
  if (pooling == Pooling::kNone) return feature;
  for (std::size_t start = 0; start <= count; start += random() % 12) {
    feature.offsets.push_back(static_cast<std::int64_t>(start));
  }
  return feature;
}

Matrices random_gradients(std::mt19937& random, const std::vector<EmbeddingTable>& tables,
                          const Features& features) {
  std::uniform_real_distribution<float> uniform(-0.5F, 1);
  Matrices matrices;
  for (const Ids& feature : features) {
    Floats& matrix = matrices.emplace_back(feature.lines() * tables[feature.table].options.dim);
    std::generate(matrix.begin(), matrix.end(), [&] { return uniform(random); });
  }
  return matrices;
}

void expect_near(const Matrices& actual, const Matrices& expected, float tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t f = 0; f < actual.size(); ++f) {
    ASSERT_EQ(actual[f].size(), expected[f].size());
    for (std::size_t i = 0; i < actual[f].size(); ++i) {
      ASSERT_NEAR(actual[f][i], expected[f][i],
                  tolerance * std::max(1.0F, std::abs(expected[f][i])))
          << "element " << i << " of feature " << f;
    }
  }
}

}  // namespace emberkv::testing
