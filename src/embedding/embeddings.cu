#include "src/dispatch/make_on_gpu.cuh"
#include "src/embedding/embeddings.h"

namespace emberkv::detail {

template std::unique_ptr<EmbeddingCore> make_on_gpu<EmbeddingCore, FusedEmbeddings>(
    const TableCores&, const std::vector<EmbeddingTable>&, const EmbeddingOptions&);

// See passes/pooling.cuh.
template void pool_dim_group(const CudaQueue&, const CallFeatures&, const Forward&, const DimGroup&,
                             ElementType, bool);
template void note_ids(const CudaQueue&, const CallFeatures&, const Forward&);

}  // namespace emberkv::detail
