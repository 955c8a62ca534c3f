// A filled GPU table with buffers for one batch, and the means to check a call.
#pragma once

#include "benchmark/gpu_timer.cuh"
#include "benchmark/workload.h"
#include "emberkv/hash_table.h"

namespace emberkv::bench {

enum class Load {
  kHalf = 50,  ///< 48% of the capacity has been inserted.
  kFull = 100  ///< Twice the capacity has been, and the newest half of a capacity is "resident".
};

class GpuBench : public GpuTimer {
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

  /// Fails the case unless each row is its key's, raised by `version` and by raises[i] if given.
  void expect_rows(const Key* keys, const float* rows, size_t n, float version = 0,
                   const float* raises = nullptr);

  /// The same for what the table holds for the batch.
  void expect_stored(float version = 0, const float* raises = nullptr);

  /// How many of the batch's keys are in the table, or were by the last call to fill `found`.
  size_t count_stored();
  size_t count_found();

  Entries<float> entries() const {
    return {out_count.get(), out_keys.get(), out_rows.get(), out_scores.get()};
  }

  const size_t dim;
  const size_t batch_size;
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
  Batch make_batch(const Draw& draw, size_t n, float version);

  Load load_ = Load::kHalf;
  size_t inserted_ = 0;
  uint64_t seed_ = 0;
  Draw draw_{};
  Batch batch_;
};

}  // namespace emberkv::bench
