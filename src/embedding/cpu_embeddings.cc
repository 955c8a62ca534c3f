#include "src/backend/cpu/backend.h"
#include "src/embedding/embeddings.h"
#include "src/embedding/make_embeddings.h"

namespace emberkv::detail {

std::unique_ptr<EmbeddingCore> make_cpu_embeddings(const TableCores& cores,
                                                   const std::vector<EmbeddingTable>& tables,
                                                   const EmbeddingOptions& options) {
  return std::make_unique<FusedEmbeddings<CpuBackend>>(cores, tables, options);
}

}  // namespace emberkv::detail
