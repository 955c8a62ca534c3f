// The helpers that programs written for HierarchicalKV use in their own code.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <limits>

#include "merlin/debug.hpp"

namespace nv::merlin {

constexpr std::size_t KB(std::size_t n) { return n * 1024; }
constexpr std::size_t MB(std::size_t n) { return KB(n) * 1024; }
constexpr std::size_t GB(std::size_t n) { return MB(n) * 1024; }

constexpr bool ispow2(std::size_t n) { return n != 0 && (n & (n - 1)) == 0; }

/// Blocks for a thread an item. Past INT_MAX items there are 2^30 threads, which must stride.
inline std::size_t SAFE_GET_GRID_SIZE(std::size_t items, int block_size) {
  const std::size_t threads = items > INT_MAX ? GB(1) : std::max<std::size_t>(items, 1);
  return (threads + block_size - 1) / block_size;
}

/// `block_size`, or the GPU's limit if that is lower. A `device` of -1 means the current one.
inline int SAFE_GET_BLOCK_SIZE(int block_size, int device = -1) {
  if (device < 0) CUDA_CHECK(cudaGetDevice(&device));
  int limit = 0;
  CUDA_CHECK(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxThreadsPerBlock, device));
  return std::min(block_size, limit);
}

/// Frees memory from cudaMalloc, cudaMallocAsync, cudaMallocHost or malloc, whichever each is.
inline void free_pointers(cudaStream_t stream, std::initializer_list<void*> pointers) {
  for (void* pointer : pointers) {
    if (pointer == nullptr) continue;
    cudaPointerAttributes attributes{};
    CUDA_CHECK(cudaPointerGetAttributes(&attributes, pointer));
    if (attributes.type == cudaMemoryTypeUnregistered) {
      std::free(pointer);
    } else if (attributes.type == cudaMemoryTypeHost) {
      CUDA_CHECK(cudaFreeHost(pointer));
    } else {
      CUDA_CHECK(cudaFreeAsync(pointer, stream));
    }
  }
}

}  // namespace nv::merlin

#define CUDA_FREE_POINTERS(stream, ...) ::nv::merlin::free_pointers((stream), {__VA_ARGS__});

#ifdef __CUDACC__
#include <cooperative_groups.h>
#include <cuda_fp16.h>

// Callers' functors count on these names, and on atomics for the 64-bit types of <cstdint>.
namespace cg = cooperative_groups;
using namespace cooperative_groups;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type.
#define EMBERKV_ATOMICS_FOR(T)                                                      \
  __device__ inline T atomicAdd(T* word, T amount) {                                \
    return atomicAdd(reinterpret_cast<unsigned long long*>(word), amount);          \
  }                                                                                 \
  __device__ inline T atomicExch(T* word, T value) {                                \
    return atomicExch(reinterpret_cast<unsigned long long*>(word), value);          \
  }                                                                                 \
  __device__ inline T atomicCAS(T* word, T expected, T value) {                     \
    return atomicCAS(reinterpret_cast<unsigned long long*>(word), expected, value); \
  }
// NOLINTEND(bugprone-macro-parentheses)
EMBERKV_ATOMICS_FOR(std::int64_t)
EMBERKV_ATOMICS_FOR(std::uint64_t)
#undef EMBERKV_ATOMICS_FOR
#endif
