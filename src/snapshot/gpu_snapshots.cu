#include "src/backend/cuda/backend.cuh"
#include "src/snapshot/snapshots.h"

namespace emberkv::detail {

std::unique_ptr<Snapshots> make_gpu_snapshots(TableCore& table, const Training& training) {
  return std::make_unique<SnapshotsOn<CudaBackend>>(table, training);
}

}  // namespace emberkv::detail
