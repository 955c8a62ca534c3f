// Stands in for gpu_embeddings.cu in a build without CUDA.
#include "emberkv/errors.h"
#include "src/embedding/make_embeddings.h"

namespace emberkv::detail {

std::unique_ptr<EmbeddingCore> make_gpu_embeddings(const TableCores& /*cores*/,
                                                   const std::vector<EmbeddingTable>& /*tables*/,
                                                   const EmbeddingOptions& /*options*/) {
  throw DeviceError("EmberKV was built without a CUDA toolkit");
}

}  // namespace emberkv::detail
