#pragma once

#include <cstddef>

namespace emberkv::detail {

/// Throws OutOfMemory, with both sizes, if neither the machine nor this process's container could
/// supply that much host memory. Linux would promise it anyway, and kill the process once it is
/// used.
void require_available_host_memory(std::size_t bytes);

}  // namespace emberkv::detail
