// Finding a GPU and taking memory from it. A build without CUDA links no_gpu.cc for gpu.cc.
#pragma once

#include <cstddef>

#include "emberkv/allocator.h"

namespace emberkv::detail {

/// Turns Options::gpu into a device number. Throws DeviceError if there is no such GPU.
int choose_gpu(int gpu);

/// For device and pinned memory.
void* cuda_allocate(MemoryKind kind, std::size_t bytes, Stream stream);
void cuda_deallocate(MemoryKind kind, void* memory, Stream stream) noexcept;

}  // namespace emberkv::detail
