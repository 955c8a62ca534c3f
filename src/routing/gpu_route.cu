#include "src/backend/cuda/queue.cuh"
#include "src/routing/route.h"

namespace emberkv::detail {
namespace {

struct OnGpu {
  template <class Work>
  void run(Stream stream, const Work& work) const {
    const CurrentGpu current(gpu);
    work(CudaQueue(stream, {}));  // Routing runs no teams.
  }

  int gpu;
};

}  // namespace

std::unique_ptr<Route> make_gpu_route(const Router& router, const std::vector<Feature>& features,
                                      int gpu) {
  return std::make_unique<RouteOn<OnGpu>>(router, features, OnGpu{gpu});
}

}  // namespace emberkv::detail
