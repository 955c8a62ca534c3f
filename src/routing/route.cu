#include "src/dispatch/make_on_gpu.cuh"
#include "src/embedding/passes/pooling.cuh"
#include "src/routing/route.h"

namespace emberkv::detail {

template std::unique_ptr<Route> make_on_gpu<Route, RouteOn>(const Router&, const Input&);

}  // namespace emberkv::detail
