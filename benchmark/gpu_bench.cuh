// A filled GPU table with buffers for one batch, and the means to time a call and check it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "benchmark/workload.h"
#include "emberkv/hash_table.h"
#include "src/backend/cuda/passes.cuh"

namespace emberkv::bench {

struct CudaFree {
  void operator()(void* memory) const { detail::defer_error(cudaFree(memory)); }
};

template <class T>
using GpuArray = std::unique_ptr<T, CudaFree>;

/// It starts as zeros.
template <class T>
GpuArray<T> gpu_array(size_t n) {
  void* memory = nullptr;
  detail::check_cuda(cudaMalloc(&memory, n * sizeof(T)), "allocating a benchmark's buffer");
  GpuArray<T> array(static_cast<T*>(memory));
  detail::check_cuda(cudaMemset(memory, 0, n * sizeof(T)), "clearing a buffer");
  detail::check_cuda(cudaDeviceSynchronize(), "clearing a buffer");
  return array;
}

enum class Load {
  kHalf = 50,  ///< 48% of the capacity has been inserted.
  kFull = 100  ///< Twice the capacity has been, and the newest half of a capacity is "resident".
};

class GpuBench {
 public:
  GpuBench(const Options& options, size_t batch);

  /// Inserts the next keys, until `total` have been.
  void fill_to(size_t total);
  void set_load(Load load);

  /// Makes a fresh batch in `keys`, and its rows, each element raised by `version`, in `rows`.
  Batch draw(Mix mix, float version = 0) { return draw(mix, batch_size, version); }
  Batch draw(Mix mix, size_t n, float version);
  Batch draw_numbers(size_t first, size_t n);

  /// Brings the table back to its load after the batch was inserted.
  void settle_new_keys();

  /// Puts back the batch's rows after a call changed them.
  void restore_rows();

  /// Device seconds for the calls that `work` enqueues, starting with a cold cache.
  double time(const std::function<void()>& work);
  void wait() const;

  /// Fails the case unless each row is its key's, raised by `version` and by raises[i] if given.
  void expect_rows(const Key* keys, const float* rows, size_t n, float version = 0,
                   const float* raises = nullptr);

  /// The same for what the table holds for the batch.
  void expect_stored(float version = 0, const float* raises = nullptr);

  /// How many of the batch's keys are in the table, or were by the last call to fill `found`.
  size_t count_stored();
  size_t count_found();

  template <class T>
  std::vector<T> to_host(const T* array, size_t n) const {
    std::vector<T> copy(n);
    wait();
    detail::check_cuda(cudaMemcpy(copy.data(), array, n * sizeof(T), cudaMemcpyDefault), "copying");
    return copy;
  }

  template <class Test>
  size_t count(size_t n, const Test& test) {
    detail::fill(passes, tally_.get(), 1, uint64_t{0});
    passes.count(n, test, {tally_.get()});
    return to_host(tally_.get(), 1)[0];
  }

  Entries<float> entries() const {
    return {out_count.get(), out_keys.get(), out_rows.get(), out_scores.get()};
  }

 private:
  Batch make_batch(const Draw& draw, size_t n, float version);

  detail::OwnedStream owned_stream_ = detail::make_stream();

 public:
  const size_t dim;
  const size_t batch_size;
  Stream stream = owned_stream_.get();
  detail::CudaPasses passes{stream};
  HashTable<float> table;

  GpuArray<Key> keys = gpu_array<Key>(batch_size);
  GpuArray<float> rows = gpu_array<float>(batch_size * dim);
  GpuArray<bool> found = gpu_array<bool>(batch_size);
  GpuArray<Outcome> outcomes = gpu_array<Outcome>(batch_size);
  GpuArray<RowNumber> row_numbers = gpu_array<RowNumber>(batch_size);
  GpuArray<size_t> out_count = gpu_array<size_t>(1);
  GpuArray<Key> out_keys = gpu_array<Key>(batch_size);
  GpuArray<float> out_rows = gpu_array<float>(batch_size * dim);
  GpuArray<Score> out_scores = gpu_array<Score>(batch_size);

 private:
  static constexpr size_t kCacheEvictorWords = (size_t{256} << 20) / sizeof(uint4);

  GpuArray<uint4> cache_evictor_ = gpu_array<uint4>(kCacheEvictorWords);
  GpuArray<uint64_t> tally_ = gpu_array<uint64_t>(1);
  detail::OwnedEvent start_ = detail::make_event(cudaEventDefault);
  detail::OwnedEvent stop_ = detail::make_event(cudaEventDefault);
  Load load_ = Load::kHalf;
  size_t inserted_ = 0;
  uint64_t seed_ = 0;
  Draw draw_{};
  Batch batch_;
};

}  // namespace emberkv::bench
