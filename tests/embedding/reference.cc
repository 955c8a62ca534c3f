#include "tests/embedding/reference.h"

#include <cmath>
#include <numeric>
#include <variant>

namespace emberkv::testing {
namespace {

/// Calls visit(id, line, factor) for each of the feature's ids.
template <class Visit>
void for_each_id(const Ids& feature, const Visit& visit) {
  if (feature.pooling == Pooling::kNone) {
    for (std::size_t i = 0; i < feature.ids.size(); ++i) visit(feature.ids[i], i, 1.0);
  }
  for (std::size_t bag = 0; bag < feature.offsets.size(); ++bag) {
    const std::size_t begin = feature.offsets[bag];
    const std::size_t end =
        bag + 1 < feature.offsets.size() ? feature.offsets[bag + 1] : feature.ids.size();
    const double share =
        feature.pooling == Pooling::kMean ? 1.0 / static_cast<double>(end - begin) : 1;
    for (std::size_t i = begin; i < end; ++i) {
      visit(feature.ids[i], bag, feature.weights.empty() ? share : feature.weights[i]);
    }
  }
}

struct Update {
  void operator()(const Sgd& o) const {
    decay(o.weight_decay);
    for (std::size_t c = 0; c < w.size(); ++c) w[c] -= o.lr * g[c];
  }

  void operator()(const Adagrad& o) const {
    decay(o.weight_decay);
    for (std::size_t c = 0; c < w.size(); ++c) {
      first[c] += g[c] * g[c];
      w[c] -= o.lr * g[c] / (std::sqrt(o.initial_accumulator + first[c]) + o.eps);
    }
  }

  void operator()(const RowwiseAdagrad& o) const {
    decay(o.weight_decay);
    first[0] +=
        std::inner_product(g.begin(), g.end(), g.begin(), 0.0) / static_cast<double>(g.size());
    for (std::size_t c = 0; c < w.size(); ++c) {
      w[c] -= o.lr * g[c] / (std::sqrt(o.initial_accumulator + first[0]) + o.eps);
    }
  }

  void operator()(const Adam& o) const {
    decay(o.weight_decay);
    const double root_weight = std::sqrt(1 - std::pow(o.beta2, step));
    const double correction = root_weight / (1 - std::pow(o.beta1, step));
    const double eps = o.eps_after_correction ? o.eps * root_weight : o.eps;
    for (std::size_t c = 0; c < w.size(); ++c) {
      first[c] = o.beta1 * first[c] + (1 - o.beta1) * g[c];
      second[c] = o.beta2 * second[c] + (1 - o.beta2) * g[c] * g[c];
      w[c] -= o.lr * correction * first[c] / (std::sqrt(second[c]) + eps);
    }
  }

  void operator()(const AdamW& o) const {
    for (double& value : w) value *= 1 - o.lr * o.weight_decay;
    (*this)(Adam{o.lr, o.beta1, o.beta2, o.eps, 0, true});
  }

  void operator()(const Ftrl& o) const {
    for (std::size_t c = 0; c < w.size(); ++c) {
      const double old_root = std::sqrt(o.initial_accumulator + first[c]);
      first[c] += g[c] * g[c];
      const double root = std::sqrt(o.initial_accumulator + first[c]);
      second[c] += g[c] - (root - old_root) / o.lr * w[c];
      const double excess = std::max(std::abs(second[c]) - o.l1, 0.0);
      w[c] = -std::copysign(excess, second[c]) / ((o.beta + root) / o.lr + o.l2);
    }
  }

  void decay(double rate) const {
    for (std::size_t c = 0; c < w.size(); ++c) g[c] += rate * w[c];
  }

  std::vector<double>& w;
  std::vector<double>& g;
  std::vector<double>& first;
  std::vector<double>& second;
  int step;
};

}  // namespace

Matrices Reference::forward(const Features& features) {
  Matrices outputs;
  for (const Ids& feature : features) {
    const std::size_t dim = untrained_.tables[feature.table].options.dim;
    const Floats initial = untrained_.rows(feature.ids, feature.table);
    for (std::size_t i = 0; i < feature.ids.size(); ++i) {
      const std::vector<double> zeros(dim);
      rows_.insert({{feature.table, feature.ids[i]},
                    {{&initial[i * dim], &initial[i * dim] + dim}, {}, zeros, zeros}});
    }
    std::vector<double> output(feature.lines() * dim);
    for_each_id(feature, [&](Key id, std::size_t line, double factor) {
      const Row& row = rows_.at({feature.table, id});
      for (std::size_t c = 0; c < dim; ++c) output[line * dim + c] += factor * row.values[c];
    });
    outputs.emplace_back(output.begin(), output.end());
  }
  return outputs;
}

void Reference::backward(const Features& features, const Matrices& gradients) {
  for (std::size_t f = 0; f < features.size(); ++f) {
    named_tables_.insert(features[f].table);
    for_each_id(features[f], [&](Key id, std::size_t line, double factor) {
      Row& row = rows_.at({features[f].table, id});
      const std::size_t dim = row.values.size();
      row.gradient.resize(dim);
      for (std::size_t c = 0; c < dim; ++c)
        row.gradient[c] += factor * gradients[f][line * dim + c];
    });
  }
}

void Reference::step() {
  for (const std::size_t table : std::exchange(named_tables_, {})) ++steps_[table];
  for (auto& [place, row] : rows_) {
    if (row.gradient.empty()) continue;
    std::visit(Update{row.values, row.gradient, row.first, row.second, steps_[place.first]},
               untrained_.tables[place.first].optimizer);
    row.gradient.clear();
  }
}

}  // namespace emberkv::testing
