// Argument checks for Embeddings. All of them run before a call changes anything.
#pragma once

#include <vector>

#include "emberkv/embedding_arguments.h"
#include "emberkv/embedding_options.h"
#include "src/embedding/input/call_features.h"
#include "src/embedding/input/record.h"
#include "src/table/calls/checks.h"

namespace emberkv::detail {

/// HashTable's own checks cover table.options.
void check_table(const EmbeddingTable& table, std::size_t number);

void check_optimizer(const Optimizer& optimizer, std::size_t table);
void check_lr(const Checks& checks, float lr);

/// What a call does with its input and its matrices.
enum class Purpose {
  kPrefetch,  ///< It reads ids, and has no matrices.
  kLookup,    ///< It reads the input, and writes outputs.
  kUse,       ///< The same, and it needs scores for Policy::kCustom.
  kBackward,  ///< It reads gradients, and follows none of the input's pointers.
};

/// The feature's matrix is the i-th, and the last two describe its table.
FeatureView checked_view(Checks& checks, Purpose purpose, Feature feature, const Matrices& matrices,
                         std::size_t i, const TableTrainer& trainer, Policy policy);

/// Returns the batch's one matrix.
AnyMatrix check_flat_batch(Checks& checks, Purpose purpose, const FlatLayout& layout,
                           const FlatBatch& batch, const Matrices& matrices);

/// Throws for what a pass has left in `fault`, and clears it.
void throw_fault(const Checks& checks, Fault* fault, bool from_earlier_call);

void check_totals(const Checks& checks, std::size_t ids, std::size_t output_rows);

/// All but its copy on the device.
FlatLayout checked_layout(const Checks& checks, const std::vector<Column>& columns,
                          const std::vector<EmbeddingTable>& tables,
                          const std::vector<TableTrainer>& trainers, bool scatters);

}  // namespace emberkv::detail
