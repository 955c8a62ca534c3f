// Keeps the GPU backend behind one function, so that only one file needs nvcc.
#pragma once

#include "src/snapshot/snapshot.h"

namespace emberkv::detail {

std::unique_ptr<Snapshots> make_gpu_snapshots(TableCore& table, const Training& training);

}  // namespace emberkv::detail
