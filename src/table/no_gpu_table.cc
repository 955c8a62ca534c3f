// Stands in for gpu_table.cu in a build without CUDA.
#include "emberkv/errors.h"
#include "src/table/make_table.h"

namespace emberkv::detail {

std::unique_ptr<TableCore> make_gpu_table(const Options& /*options*/, const Element& /*element*/,
                                          const Embedded& /*embedded*/) {
  throw DeviceError("EmberKV was built without a CUDA toolkit");
}

}  // namespace emberkv::detail
