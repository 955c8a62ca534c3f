// Every use of Thrust and of CUB's device-wide algorithms. They are slow to compile, so they stay
// in this one file.
#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/sort.h>
#include <thrust/system_error.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

#include "src/backend/cuda/queue.cuh"
#include "src/backend/cuda/thrust_allocator.h"

namespace emberkv::detail {
namespace {

/// Up to here, comparing every pair of keys beats the radix sort's ten launches.
constexpr size_t kSmallSort = 8192;

/// A stable sort by counting: each warp finds the place of one key.
template <class K>
__global__ void __launch_bounds__(kBlockThreads)
    rank_kernel(const K* keys, const uint32_t* positions, uint32_t n, K* sorted_keys,
                uint32_t* sorted_positions) {
  const uint32_t i = blockIdx.x * kBlockWarps + threadIdx.x / kWarpSize;
  const uint32_t lane = threadIdx.x % kWarpSize;
  await_earlier_kernel();
  if (i >= n) return;
  const K key = keys[i];
  uint32_t place = 0;
#pragma unroll 8
  for (uint32_t j = lane; j < n; j += kWarpSize) {
    place += (j < i ? keys[j] <= key : keys[j] < key) ? 1 : 0;
  }
  for (uint32_t distance = kWarpSize / 2; distance > 0; distance /= 2) {
    place += __shfl_down_sync(kAllLanes, place, distance);
  }
  if (lane == 0) {
    sorted_keys[place] = key;
    sorted_positions[place] = positions[i];
  }
}

template <class K>
struct CopyPairs {
  __device__ void operator()(size_t i) const {
    keys[i] = from_keys[i];
    positions[i] = from_positions[i];
  }

  const K* from_keys;
  const uint32_t* from_positions;
  K* keys;
  uint32_t* positions;
};

struct WidenFlag {
  __host__ __device__ uint32_t operator()(uint8_t flag) const { return flag; }
};

// Given no memory, each of CUB's algorithms only says how much it needs.

size_t run_scan(Temporary temporary, const uint8_t* flags, uint32_t* sums, size_t n,
                Stream stream) {
  check_cuda(cub::DeviceScan::InclusiveSum(temporary.memory, temporary.bytes,
                                           thrust::make_transform_iterator(flags, WidenFlag{}),
                                           sums, static_cast<int>(n), stream),
             "scanning");
  return temporary.bytes;
}

size_t run_select(Temporary temporary, const uint8_t* flags, uint32_t* indices, uint32_t* count,
                  size_t n, Stream stream) {
  check_cuda(cub::DeviceSelect::Flagged(temporary.memory, temporary.bytes,
                                        thrust::counting_iterator<uint32_t>(0), flags, indices,
                                        count, static_cast<int>(n), stream),
             "selecting");
  return temporary.bytes;
}

/// Thrust asks once, for a second copy of the pairs and for what CUB's radix sort needs. It pads
/// each copy to 128 bytes.
template <class K>
size_t sort_bytes(size_t n) {
  cub::DoubleBuffer<K> keys;
  cub::DoubleBuffer<uint32_t> positions;
  size_t radix_bytes = 0;
  check_cuda(cub::DeviceRadixSort::SortPairs(nullptr, radix_bytes, keys, positions,
                                             static_cast<std::ptrdiff_t>(n)),
             "sizing a sort");
  return n * (sizeof(K) + sizeof(uint32_t)) + size_t{2} * 128 + radix_bytes;
}

}  // namespace

Start CudaQueue::earliest_start() {
  cudaFuncAttributes compiled{};
  check_cuda(cudaFuncGetAttributes(&compiled, rank_kernel<uint32_t>), "loading a kernel");
  return compiled.ptxVersion >= 90 ? Start::kEarly : Start::kInOrder;
}

size_t CudaQueue::temporary_bytes(size_t n) {
  return std::max({sort_bytes<uint32_t>(n), sort_bytes<uint64_t>(n),
                   run_scan({}, nullptr, nullptr, n, nullptr), select_bytes(n)});
}

size_t CudaQueue::select_bytes(size_t n) {
  return run_select({}, nullptr, nullptr, nullptr, n, nullptr);
}

template <class K>
void CudaQueue::sort(K* keys, uint32_t* positions, size_t n, Stability stability,
                     Temporary temporary) const {
  if (n <= kSmallSort) {
    auto* sorted_keys = reinterpret_cast<K*>(temporary.memory);
    auto* sorted_positions = reinterpret_cast<uint32_t*>(sorted_keys + n);
    enqueue<const K*, const uint32_t*>(rank_kernel<K>, divide_up(n, kBlockWarps), keys, positions,
                                       static_cast<uint32_t>(n), sorted_keys, sorted_positions);
    for_each(n, CopyPairs<K>{sorted_keys, sorted_positions, keys, positions});
    return;
  }

  // No comparator is passed: a lambda or std::less would silently select a merge sort.
  ThrustAllocator allocator(temporary.memory, temporary.bytes);
  const auto policy = thrust::cuda::par_nosync(allocator).on(stream_);
  try {
    if (stability == Stability::kStable) {
      thrust::stable_sort_by_key(policy, keys, keys + n, positions);
    } else {
      thrust::sort_by_key(policy, keys, keys + n, positions);
    }
  } catch (const thrust::system_error& error) {
    throw DeviceError(std::string("sorting: ") + error.what());
  }
}

template void CudaQueue::sort(uint32_t*, uint32_t*, size_t, Stability, Temporary) const;
template void CudaQueue::sort(uint64_t*, uint32_t*, size_t, Stability, Temporary) const;

void CudaQueue::scan(const uint8_t* flags, uint32_t* sums, size_t n, Temporary temporary) const {
  run_scan(temporary, flags, sums, n, stream_);
}

void CudaQueue::select(const uint8_t* flags, uint32_t* indices, uint32_t* count, size_t n,
                       Temporary temporary) const {
  run_select(temporary, flags, indices, count, n, stream_);
}

}  // namespace emberkv::detail
