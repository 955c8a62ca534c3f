#include <algorithm>

#include "benchmark/expected_rows.cuh"
#include "benchmark/gpu_bench.cuh"

namespace emberkv::bench {

namespace {

struct MakeKey {
  __device__ void operator()(size_t i) const { keys[i] = draw.key(i); }

  Draw draw;
  Key* keys;
};

struct IsSet {
  __device__ bool operator()(size_t i) const { return flags[i]; }

  const bool* flags;
};

}  // namespace

GpuBench::GpuBench(const Options& options, size_t batch)
    : dim(options.dim), batch_size(batch), table(options) {}

void GpuBench::fill_to(size_t total) {
  while (inserted_ < total) {
    const size_t n = std::min(batch_size, total - inserted_);
    table.insert_or_assign(draw(Mix::kNew, n, 0), rows.get(), {}, stream);
    inserted_ += n;
  }
}

void GpuBench::set_load(Load load) {
  if (load == Load::kHalf && load_ == Load::kFull) {
    table.clear(stream);
    inserted_ = 0;
  }
  load_ = load;
  fill_to(load == Load::kHalf ? table.capacity() * 48 / 100 : 2 * table.capacity());
}

Batch GpuBench::draw(Mix mix, size_t n, float version) {
  const size_t resident = load_ == Load::kHalf ? inserted_ : table.capacity() / 2;
  return make_batch({mix, inserted_, resident, ++seed_}, n, version);
}

Batch GpuBench::draw_numbers(size_t first, size_t n) {
  return make_batch({Mix::kNew, first, 0, 0}, n, 0);
}

Batch GpuBench::make_batch(const Draw& draw, size_t n, float version) {
  draw_ = draw;
  batch_ = {keys.get(), n, nullptr, draw.mix != Mix::kZipf};
  passes.for_each(n, MakeKey{draw, keys.get()});
  make_rows(*this, {keys.get(), n, dim, version}, rows.get());
  return batch_;
}

void GpuBench::settle_new_keys() {
  const size_t n = draw_.new_keys(batch_.size);
  if (load_ == Load::kFull) {
    inserted_ += n;
  } else {
    table.erase(draw_numbers(inserted_, n), nullptr, stream);
  }
}

void GpuBench::restore_rows() {
  table.insert_or_assign(make_batch(draw_, batch_.size, 0), rows.get(), {}, stream);
}

void GpuBench::expect_rows(const Key* of_keys, const float* actual, size_t n, float version,
                           const float* raises) {
  check_rows(*this, {of_keys, n, dim, version, raises}, actual);
}

void GpuBench::expect_stored(float version, const float* raises) {
  detail::fill(passes, out_rows.get(), batch_.size * dim, -1.0F);
  table.find(batch_, out_rows.get(), {}, stream);
  expect_rows(keys.get(), out_rows.get(), batch_.size, version, raises);
}

size_t GpuBench::count_stored() {
  table.contains(batch_, found.get(), stream);
  return count_found();
}

size_t GpuBench::count_found() { return count(batch_.size, IsSet{found.get()}); }

}  // namespace emberkv::bench
