// Stands in for gpu_route.cu in a build without CUDA.
#include "emberkv/errors.h"
#include "src/routing/router.h"

namespace emberkv::detail {

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::unique_ptr<Route> make_gpu_route(const Router& /*router*/,
                                      const std::vector<Feature>& /*features*/, int /*gpu*/) {
  throw DeviceError("EmberKV was built without a CUDA toolkit");
}

}  // namespace emberkv::detail
