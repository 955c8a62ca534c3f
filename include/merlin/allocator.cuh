// HierarchicalKV's interface for allocators, and how a table uses one.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdlib>

#include "emberkv/allocator.h"
#include "merlin/debug.hpp"
#include "merlin/utils.cuh"

namespace nv::merlin {

enum MemoryType { Device, Pinned, Host, Managed };

/// A table calls only alloc and free. Any alignment will do. The allocator must outlive the table.
class BaseAllocator {
 public:
  BaseAllocator() = default;
  BaseAllocator(const BaseAllocator&) = delete;
  BaseAllocator& operator=(const BaseAllocator&) = delete;
  virtual ~BaseAllocator() = default;

  virtual void alloc(MemoryType type, void** ptr, std::size_t size,
                     unsigned int pinned_flags = cudaHostAllocDefault) = 0;
  virtual void alloc_async(MemoryType type, void** ptr, std::size_t size, cudaStream_t stream) = 0;
  virtual void free(MemoryType type, void* ptr) = 0;
  virtual void free_async(MemoryType type, void* ptr, cudaStream_t stream) = 0;
};

/// The CUDA runtime and the C heap. Its calls in stream order take only MemoryType::Device.
class DefaultAllocator : public virtual BaseAllocator {
 public:
  void alloc(MemoryType type, void** ptr, std::size_t size,
             unsigned int pinned_flags = cudaHostAllocDefault) override {
    if (type == Device) CUDA_CHECK(cudaMalloc(ptr, size));
    if (type == Managed) CUDA_CHECK(cudaMallocManaged(ptr, size, cudaMemAttachGlobal));
    if (type == Pinned) CUDA_CHECK(cudaHostAlloc(ptr, size, pinned_flags));
    if (type == Host) *ptr = std::malloc(size);
  }

  void alloc_async(MemoryType type, void** ptr, std::size_t size, cudaStream_t stream) override {
    MERLIN_CHECK(type == Device, "alloc_async: the type is not MemoryType::Device");
    CUDA_CHECK(cudaMallocAsync(ptr, size, stream));
  }

  void free(MemoryType type, void* ptr) override {
    if (type == Host) return std::free(ptr);
    CUDA_CHECK(type == Pinned ? cudaFreeHost(ptr) : cudaFree(ptr));
  }

  void free_async(MemoryType type, void* ptr, cudaStream_t stream) override {
    if (ptr == nullptr) return;
    MERLIN_CHECK(type == Device, "free_async: the type is not MemoryType::Device");
    CUDA_CHECK(cudaFreeAsync(ptr, stream));
  }
};

}  // namespace nv::merlin

namespace emberkv::detail {

/// Gives a BaseAllocator the stream order that a table expects, by waiting. TensorFlow's pool, for
/// one, takes memory back at once and hands it out while kernels on its own stream still use it.
/// A table allocates only when it or its scratch grows, so the waits are rare.
class MerlinAllocator final : public Allocator {
 public:
  explicit MerlinAllocator(nv::merlin::BaseAllocator& source) : source_(source) {}

  void* allocate(MemoryKind kind, std::size_t bytes, Stream /*stream*/) override {
    void* memory = nullptr;
    const bool pinned = kind == MemoryKind::kPinned;
    source_.alloc(type_of(kind), &memory, bytes,
                  pinned ? cudaHostAllocMapped : cudaHostAllocDefault);
    // The runtime keeps a failure of either wait, and the table's next launch reports it.
    if (kind == MemoryKind::kDevice) static_cast<void>(cudaDeviceSynchronize());
    return memory;
  }

  void deallocate(MemoryKind kind, void* memory, std::size_t /*bytes*/,
                  Stream stream) noexcept override {
    if (kind != MemoryKind::kHost) static_cast<void>(cudaStreamSynchronize(stream));
    try {
      source_.free(type_of(kind), memory);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a destructor may be calling.
    }
  }

 private:
  static nv::merlin::MemoryType type_of(MemoryKind kind) {
    if (kind == MemoryKind::kDevice) return nv::merlin::Device;
    return kind == MemoryKind::kPinned ? nv::merlin::Pinned : nv::merlin::Host;
  }

  nv::merlin::BaseAllocator& source_;
};

}  // namespace emberkv::detail
