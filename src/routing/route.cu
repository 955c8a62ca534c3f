#include "src/dispatch/make_on_gpu.cuh"
#include "src/routing/route.h"

namespace emberkv::detail {

// The embeddings have compiled these kernels.
extern template void pool_dim_group(const CudaQueue&, const CallFeatures&, const Forward&,
                                    const DimGroup&, ElementType, bool);
extern template void note_ids(const CudaQueue&, const CallFeatures&, const Forward&);

template std::unique_ptr<Route> make_on_gpu<Route, RouteOn>(const Router&, const Input&);

}  // namespace emberkv::detail
