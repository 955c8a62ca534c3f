// The training step as the textbooks give it, in doubles on std::map. It shares no code with the
// library, and takes only initial values from it.
#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "tests/embedding/trainer.h"

namespace emberkv::testing {

class Reference {
 public:
  explicit Reference(const std::vector<EmbeddingTable>& tables)
      : untrained_(tables), steps_(tables.size()) {}

  Matrices forward(const Features& features);

  /// Adds to the gradients that the next step applies.
  void backward(const Features& features, const Matrices& gradients);
  void step();

  struct Row {
    std::vector<double> values;
    std::vector<double> gradient;  // Empty if there is none.
    std::vector<double> first;
    std::vector<double> second;
  };

 private:
  Trainer untrained_;
  std::map<std::pair<std::size_t, Key>, Row> rows_;
  std::vector<int> steps_;
  std::set<std::size_t> named_tables_;
};

}  // namespace emberkv::testing
