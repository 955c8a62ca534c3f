#include "src/backend/cuda/gpu.h"

#include <string>

#include "emberkv/options.h"
#include "src/backend/cuda/runtime.h"

namespace emberkv {

int gpu_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());  // Having no driver is an answer here, not an error.
  return 0;
}

namespace detail {
namespace {

std::string room_on_gpu() {
  std::size_t free = 0;
  std::size_t total = 0;
  if (cudaMemGetInfo(&free, &total) != cudaSuccess) return "";
  return ", with " + std::to_string(free) + " of the GPU's " + std::to_string(total) +
         " bytes free";
}

}  // namespace

int choose_gpu(int gpu) {
  int count = 0;
  check_cuda(cudaGetDeviceCount(&count), "there is no usable GPU (Device::kCpu needs none)");
  if (gpu >= count) {
    throw DeviceError("there is no GPU " + std::to_string(gpu) + ": this machine has " +
                      std::to_string(count));
  }
  if (gpu < 0) check_cuda(cudaGetDevice(&gpu), "finding the current GPU");
  return gpu;
}

void* cuda_allocate(MemoryKind kind, std::size_t bytes, Stream stream) {
  const RelaxedCapture relaxed;  // Another thread may be capturing.
  void* memory = nullptr;
  if (kind == MemoryKind::kDevice) {
    const cudaError_t status = cudaMallocAsync(&memory, bytes, stream);
    check_cuda(status, status == cudaSuccess ? "" : ("cudaMallocAsync" + room_on_gpu()).c_str());
  } else {
    check_cuda(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
               "cudaHostAlloc");
  }
  return memory;
}

void cuda_deallocate(MemoryKind kind, void* memory, Stream stream) noexcept {
  const RelaxedCapture relaxed;
  if (kind == MemoryKind::kDevice) {
    defer_error(cudaFreeAsync(memory, stream));
  } else {
    defer_error(cudaStreamSynchronize(stream));  // Pinned memory has no stream-ordered free.
    defer_error(cudaFreeHost(memory));
  }
}

}  // namespace detail
}  // namespace emberkv
