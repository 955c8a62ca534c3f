// Arrays and loops on a table's device, so that the model is written once for both devices.
// Everything runs in order on the default stream. Without nvcc, only the CPU is left.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "emberkv/errors.h"
#include "emberkv/options.h"

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

namespace example {

using emberkv::Device;

#ifdef __CUDACC__
inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw emberkv::DeviceError(cudaGetErrorString(status));
}

template <class Body>
__global__ void for_each_index_kernel(std::size_t count, Body body) {
  const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}
#endif

/// Calls `body(index)` for each index below `count`, in any order.
template <class Body>
void for_each_index([[maybe_unused]] Device device, std::size_t count, Body body) {
#ifdef __CUDACC__
  if (device == Device::kGpu && count > 0) {
    constexpr unsigned kThreads = 64;
    const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
    for_each_index_kernel<<<blocks, kThreads>>>(count, body);
    return check(cudaGetLastError());
  }
#endif
  for (std::size_t index = 0; index < count; ++index) body(index);
}

/// An array of at least one element, in memory that the device can address.
template <class T>
class DeviceArray {
 public:
  DeviceArray(Device device, std::size_t size)
      : kind_(device == Device::kGpu ? emberkv::MemoryKind::kDevice : emberkv::MemoryKind::kHost),
        size_(size),
        data_(static_cast<T*>(allocator_->allocate(kind_, bytes(), nullptr))) {
    if (data_ == nullptr) throw std::bad_alloc();
  }

  DeviceArray(Device device, const std::vector<T>& values) : DeviceArray(device, values.size()) {
    copy(data_, values.data());
  }

  ~DeviceArray() { allocator_->deallocate(kind_, data_, bytes(), nullptr); }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;

  T* data() const { return data_; }
  std::size_t size() const { return size_; }

  /// Waits for the work that came before.
  std::vector<T> to_host() const {
    std::vector<T> values(size_);
    copy(values.data(), data_);
    return values;
  }

 private:
  std::size_t bytes() const { return size_ * sizeof(T); }

  void copy(T* to, const T* from) const {
#ifdef __CUDACC__
    if (kind_ == emberkv::MemoryKind::kDevice) {
      return check(cudaMemcpy(to, from, bytes(), cudaMemcpyDefault));
    }
#endif
    std::memcpy(to, from, bytes());
  }

  std::shared_ptr<emberkv::Allocator> allocator_ = emberkv::default_allocator();
  emberkv::MemoryKind kind_;
  std::size_t size_;
  T* data_;
};

}  // namespace example
