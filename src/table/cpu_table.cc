#include "src/backend/cpu/backend.h"
#include "src/table/make_table.h"
#include "src/table/table.h"

namespace emberkv::detail {

std::unique_ptr<TableCore> make_cpu_table(const Options& options, const Element& element,
                                          const Embedded& embedded) {
  return std::make_unique<Table<CpuBackend>>(options, element, embedded);
}

}  // namespace emberkv::detail
