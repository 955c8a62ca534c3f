// Each backend's layer is compiled in a file of its own.
#pragma once

#include <memory>

#include "merlin/core.hpp"

namespace emberkv::detail {

std::unique_ptr<MerlinCore> make_gpu_merlin(const MerlinSetup& setup);

}  // namespace emberkv::detail
