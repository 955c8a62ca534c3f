#include "src/backend/cpu/backend.h"
#include "src/table/make_table.h"
#include "src/table/table.h"

namespace emberkv::detail {

std::unique_ptr<TableCore> make_cpu_table(const Options& options, const Element& element,
                                          std::size_t state_bytes) {
  return std::make_unique<Table<CpuBackend>>(options, element, state_bytes);
}

}  // namespace emberkv::detail
