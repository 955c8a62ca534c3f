// Argument checks for Embeddings. All of them run before a call changes anything.
#pragma once

#include "emberkv/embedding_arguments.h"
#include "emberkv/embedding_options.h"
#include "src/embedding/step.h"
#include "src/table/checks.h"

namespace emberkv::detail {

/// HashTable's own checks cover table.options.
void check_table(const EmbeddingTable& table, std::size_t number);

void check_lr(const Checks& checks, float lr);

/// `matrix` is the feature's output or gradient, and the last two describe its table.
Span checked_span(Checks& checks, StepKind kind, const Feature& feature, Matrix<const float> matrix,
                  const Learner& learner, Policy policy);

}  // namespace emberkv::detail
