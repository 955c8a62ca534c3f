#include "src/backend/cpu/backend.h"
#include "src/snapshot/snapshots.h"

namespace emberkv::detail {

std::unique_ptr<Snapshots> Snapshots::of(TableCore& table, const Training& training) {
  if (table.options().device == Device::kGpu) return make_gpu_snapshots(table, training);
  return std::make_unique<SnapshotsOn<CpuBackend>>(table, training);
}

}  // namespace emberkv::detail
