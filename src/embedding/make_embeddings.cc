#include "src/embedding/make_embeddings.h"

#include <string>

#include "emberkv/errors.h"
#include "src/embedding/checks.h"
#include "src/embedding/step.h"

namespace emberkv::detail {

std::unique_ptr<EmbeddingCore> EmbeddingCore::make(const std::vector<EmbeddingTable>& tables,
                                                   const EmbeddingOptions& options) {
  if (tables.empty()) throw InvalidArgument("Embeddings: there are no tables");
  for (size_t t = 0; t < tables.size(); ++t) {
    check_table(tables[t], t);
    const Options& own = tables[t].options;
    if (own.device != tables[0].options.device || own.gpu != tables[0].options.gpu) {
      throw InvalidArgument("Embeddings: tables[" + std::to_string(t) +
                            "] names another device than tables[0]");
    }
  }

  TableCores cores;
  for (const EmbeddingTable& table : tables) {
    const size_t bytes = table.element_type == ElementType::kFloat32 ? 4 : 2;
    const size_t state_dim = Rule::of(table.optimizer).state_dim(table.options.dim);
    cores.push_back(TableCore::make(table.options, {bytes, bytes, table.element_type},
                                    state_dim * sizeof(float)));
  }
  if (tables[0].options.device == Device::kCpu) return make_cpu_embeddings(cores, tables, options);
  return make_gpu_embeddings(cores, tables, options);
}

size_t EmbeddingCore::tape_bytes(size_t ids) {
  if (ids > kMaxBatch) throw InvalidArgument("tape_bytes: ids is more than kMaxBatch");
  return measure([&](Arena& arena) { return Record(arena, ids); });
}

}  // namespace emberkv::detail
