#include "src/table/make_table.h"

#include "src/backend/cuda/gpu.h"
#include "src/table/checks.h"

namespace emberkv::detail {

std::unique_ptr<TableCore> TableCore::make(const Options& options, const Element& element,
                                           std::size_t state_bytes) {
  Options checked = checked_options(options, element);
  if (checked.device == Device::kCpu) return make_cpu_table(checked, element, state_bytes);
  checked.gpu = choose_gpu(checked.gpu);
  return make_gpu_table(checked, element, state_bytes);
}

}  // namespace emberkv::detail
