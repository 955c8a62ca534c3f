// Stands in for gpu_snapshots.cu in a build without CUDA.
#include "emberkv/errors.h"
#include "src/snapshot/make_snapshots.h"

namespace emberkv::detail {

std::unique_ptr<Snapshots> make_gpu_snapshots(TableCore& /*table*/, const Training& /*training*/) {
  throw DeviceError("EmberKV was built without a CUDA toolkit");
}

}  // namespace emberkv::detail
