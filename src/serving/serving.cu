#include "src/dispatch/make_on_gpu.cuh"
#include "src/embedding/passes/pooling.cuh"
#include "src/serving/serving.h"

namespace emberkv::detail {

template std::unique_ptr<ServingCore> make_on_gpu<ServingCore, ServingOn>(
    const std::vector<EmbeddingTable>&, const RowType&);

}  // namespace emberkv::detail
