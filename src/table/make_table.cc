#include "src/table/make_table.h"

#include "src/backend/cuda/gpu.h"
#include "src/table/checks.h"

namespace emberkv::detail {

std::unique_ptr<TableCore> TableCore::make(const Options& options, const Element& element,
                                           const Embedded& embedded) {
  Options checked = checked_options(options, element);
  if (checked.device == Device::kCpu) return make_cpu_table(checked, element, embedded);
  checked.gpu = choose_gpu(checked.gpu);
  return make_gpu_table(checked, element, embedded);
}

}  // namespace emberkv::detail
