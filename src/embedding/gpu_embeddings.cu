#include "src/backend/cuda/backend.cuh"
#include "src/embedding/embeddings.h"
#include "src/embedding/make_embeddings.h"

namespace emberkv::detail {

std::unique_ptr<EmbeddingCore> make_gpu_embeddings(const TableCores& cores,
                                                   const std::vector<EmbeddingTable>& tables,
                                                   const EmbeddingOptions& options) {
  return std::make_unique<FusedEmbeddings<CudaBackend>>(cores, tables, options);
}

}  // namespace emberkv::detail
