// The GPU's queue: every pass is enqueued on one stream. See backend.h.
#pragma once

#include <algorithm>

#include "emberkv/detail/backend/cuda_passes.cuh"
#include "src/backend/backend.h"
#include "src/backend/cuda/join_parts.cuh"
#include "src/backend/cuda/runtime.h"
#include "src/backend/cuda/side_stream.h"
#include "src/backend/cuda/sum_bags.cuh"
#include "src/backend/cuda/team.cuh"
#include "src/backend/cuda/walk_runs.cuh"

namespace emberkv::detail {

/// Teams have at most one block on each multiprocessor, so that all of them run at once.
struct TeamResources {
  size_t max_blocks = 0;
  BlockReport* reports = nullptr;
};

class CudaQueue : public CudaPasses {
 public:
  CudaQueue(Stream stream, TeamResources team, Start start = Start::kInOrder,
            const SideStream* side = nullptr)
      : CudaPasses(stream, start), team_(team), side_(side) {}

  /// What the library's kernels allow, as they were compiled for the current GPU.
  static Start earliest_start();

  /// Enough for a sort, scan or select of up to n items.
  static size_t temporary_bytes(size_t n);
  static size_t select_bytes(size_t n);

  template <class K>
  void sort(K* keys, uint32_t* positions, size_t n, Stability stability, Temporary temporary) const;
  void scan(const uint8_t* flags, uint32_t* sums, size_t n, Temporary temporary) const;
  void select(const uint8_t* flags, uint32_t* indices, uint32_t* count, size_t n,
              Temporary temporary) const;

  template <class Pooler>
  void sum_bags(const BagShape& shape, const Pooler& pooler) const {
    const gpu::BagPlan plan(shape);
    enqueue(gpu::sum_bags_kernel<Pooler>, shape.lists * plan.list_blocks, plan, pooler);
  }

  static size_t sum_runs_bytes(const RunShape& shape, size_t piece_bytes) {
    return measure([&](Arena& arena) { return gpu::RunPlan(shape, piece_bytes, arena); });
  }

  template <class Terms, class Sink>
  void sum_runs(const RunShape& shape, const Terms& terms, const Sink& sink,
                Temporary temporary) const {
    Arena arena(temporary.memory);
    const gpu::RunPlan plan(shape, sizeof(typename Terms::Sums), arena);
    const size_t entries = plan.block_entries();
    const size_t shared_bytes =
        plan.planned_entries() * (sizeof(Term) + sizeof(typename Sink::Job));
    enqueue(shape.pieces > kWarpSize ? gpu::walk_kernel<true, Terms, Sink>
                                     : gpu::walk_kernel<false, Terms, Sink>,
            {divide_up(shape.most_entries, entries), kBlockThreads, shared_bytes}, plan, terms,
            sink);
    enqueue(gpu::join_kernel<Terms, Sink>,
            {divide_up(plan.most_tiles, plan.join_tiles()), plan.join_threads()}, plan.join_tiles(),
            plan, terms, sink);
  }

  template <class Program>
  void run_teams(size_t jobs, size_t work, Program program) const {
    // Every warp goes through the whole program, so little work is done sooner by small blocks.
    const bool little = work <= team_.max_blocks * kTeamThreads / 2;
    const uint32_t threads = little ? kTeamThreads / 2 : kTeamThreads;
    const auto blocks =
        static_cast<unsigned>(std::min(std::max(jobs, divide_up(work, threads)), team_.max_blocks));
    auto job_count = static_cast<uint32_t>(jobs);
    BlockReport* reports = team_.reports;
    void* arguments[] = {&job_count, static_cast<void*>(&reports), &program};
    check_cuda(
        cudaLaunchCooperativeKernel(team_kernel<Program>, blocks, threads, arguments, 0, stream_),
        "launching a cooperative kernel");
  }

  template <class Slight, class Heavy>
  void side_by_side(const Slight& slight, const Heavy& heavy) const {
    if (side_ == nullptr) {
      slight(*this);
      return heavy(*this);
    }
    struct Join {
      ~Join() { side.join(main); }

      const SideStream& side;
      Stream main;
    };
    side_->fork(stream_);
    const Join join{*side_, stream_};
    slight(CudaQueue(side_->get(), {}, start_));
    heavy(CudaQueue(stream_, team_, start_));
  }

  void wait() const { check_cuda(cudaStreamSynchronize(stream_), "waiting for the stream"); }

  void copy_and_wait(void* to, const void* from, size_t bytes) const {
    wait();  // A copy that waits for its stream would hold up other threads' launches meanwhile.
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copying");
    wait();
  }

 private:
  TeamResources team_;
  const SideStream* side_;
};

}  // namespace emberkv::detail
