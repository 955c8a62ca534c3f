// The pooling kernels, for other components that launch them. embeddings.cu compiles them, once.
#pragma once

#include "src/backend/cuda/queue.cuh"
#include "src/embedding/passes/pooling.h"

namespace emberkv::detail {

extern template void pool_dim_group(const CudaQueue&, const CallFeatures&, const Forward&,
                                    const DimGroup&, ElementType, bool);
extern template void note_ids(const CudaQueue&, const CallFeatures&, const Forward&);

}  // namespace emberkv::detail
