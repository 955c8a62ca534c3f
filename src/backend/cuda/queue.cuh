// The GPU's queue: every pass is enqueued on one stream. See backend.h.
#pragma once

#include <algorithm>

#include "src/backend/cuda/passes.cuh"
#include "src/backend/cuda/team.cuh"

namespace emberkv::detail {

/// A team has at most one block on each multiprocessor, so that all of them run at once.
struct TeamResources {
  size_t max_blocks = 0;
  BlockReport* reports = nullptr;
};

class CudaQueue : public CudaPasses {
 public:
  CudaQueue(Stream stream, TeamResources team) : CudaPasses(stream), team_(team) {}

  /// Enough for a sort, scan or select of up to n items.
  static size_t temporary_bytes(size_t n);
  static size_t select_bytes(size_t n);

  void sort(uint64_t* keys, uint32_t* positions, size_t n, Stability stability,
            Temporary temporary) const;
  void scan(const uint8_t* flags, uint32_t* sums, size_t n, Temporary temporary) const;
  void select(const uint8_t* flags, uint32_t* indices, uint32_t* count, size_t n,
              Temporary temporary) const;

  /// `work` is about how many items the program's passes have.
  template <class Program>
  void run_team(size_t work, Program program) const {
    const size_t blocks = std::clamp<size_t>(divide_up(work, kTeamThreads), 1, team_.max_blocks);
    BlockReport* reports = team_.reports;
    void* arguments[] = {static_cast<void*>(&reports), &program};
    check_cuda(cudaLaunchCooperativeKernel(team_kernel<Program>, static_cast<unsigned>(blocks),
                                           kTeamThreads, arguments, 0, stream_),
               "launching a cooperative kernel");
  }

  /// Waits for the passes so far, and copies a value to the host.
  template <class T>
  T fetch(const T* value) const {
    T copy;
    check_cuda(cudaMemcpyAsync(&copy, value, sizeof(T), cudaMemcpyDeviceToHost, stream_),
               "copying to the host");
    check_cuda(cudaStreamSynchronize(stream_), "waiting for the stream");
    return copy;
  }

 private:
  TeamResources team_;
};

}  // namespace emberkv::detail
