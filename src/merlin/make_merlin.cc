#include "src/merlin/make_merlin.h"

#include "src/backend/cpu/backend.h"
#include "src/merlin/merlin_table.h"

namespace emberkv::detail {

std::unique_ptr<MerlinCore> MerlinCore::make(const MerlinSetup& setup) {
  if (setup.device == Device::kGpu) return make_gpu_merlin(setup);
  return std::make_unique<MerlinTable<CpuBackend>>(setup);
}

}  // namespace emberkv::detail
