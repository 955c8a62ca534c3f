#include <nvtx3/nvToolsExt.h>

#include "benchmark/gpu_timer.cuh"

namespace emberkv::bench {
namespace {

using detail::check_cuda;

struct ReadWord {
  __device__ bool operator()(size_t i) const {
    const uint4 word = words[i];
    return (word.x | word.y | word.z | word.w) != 0;
  }

  const uint4* words;
};

}  // namespace

void timed(const std::function<void()>& work) {
  nvtxRangePushA("timed");
  work();
  nvtxRangePop();
}

double GpuTimer::time(const std::function<void()>& work) {
  passes.count(kCacheEvictorWords, ReadWord{cache_evictor_.get()}, {tally_.get()});
  check_cuda(cudaEventRecord(start_.get(), stream), "timing");
  timed(work);
  check_cuda(cudaEventRecord(stop_.get(), stream), "timing");
  wait();
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "timing");
  return milliseconds / 1e3;
}

void GpuTimer::wait() const { check_cuda(cudaStreamSynchronize(stream), "waiting"); }

}  // namespace emberkv::bench
