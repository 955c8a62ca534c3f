#include "src/backend/cuda/backend.cuh"
#include "src/merlin/make_merlin.h"
#include "src/merlin/merlin_table.h"

namespace emberkv::detail {

std::unique_ptr<MerlinCore> make_gpu_merlin(const MerlinSetup& setup) {
  return std::make_unique<MerlinTable<CudaBackend>>(setup);
}

}  // namespace emberkv::detail
