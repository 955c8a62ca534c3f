// What a GPU table owns of its backend: the device, a stream of its own, and the order of calls.
#pragma once

#include "emberkv/options.h"
#include "src/backend/cuda/queue.cuh"
#include "src/backend/cuda/runtime.h"
#include "src/backend/cuda/stream_order.h"

namespace emberkv::detail {

class CudaBackend {
 public:
  using Queue = CudaQueue;
  static constexpr Device kDevice = Device::kGpu;
  static constexpr MemoryKind kMemory = MemoryKind::kDevice;
  static constexpr MemoryKind kSharedMemory = MemoryKind::kPinned;  // The host can use it too.

  /// Spans a public call: makes the table's GPU current, and names the call in Nsight.
  class Scope {
   public:
    Scope(const CudaBackend& backend, const char* name);
    ~Scope();

   private:
    CurrentGpu gpu_;
  };

  /// Spans the enqueueing of a call's work, and orders it after the calls before. A call that is
  /// being captured is left for the caller to order.
  class StreamGuard {
   public:
    StreamGuard(CudaBackend& backend, Stream stream, Access access);
    ~StreamGuard() { leave(); }

    /// Later calls will not wait for what is enqueued from now on.
    void leave() noexcept;

    const Queue& queue() const { return queue_; }
    Stream stream() const { return stream_; }
    bool capturing() const { return capture_id_ != 0; }
    uint64_t capture_id() const { return capture_id_; }

   private:
    Stream stream_;
    Access access_;
    uint64_t capture_id_;
    Queue queue_;
    StreamOrder* order_ = nullptr;
    StreamOrder::StreamId id_ = 0;
  };

  /// Spans work on the table's own stream, which stays out of any graph that is being captured.
  class InternalStream {
   public:
    explicit InternalStream(const CudaBackend& backend) noexcept
        : gpu_(backend.gpu_), stream_(backend.own_stream_.get()) {}

    Stream stream() const { return stream_; }
    void wait() const { check_cuda(cudaStreamSynchronize(stream_), "waiting for the stream"); }
    void try_to_wait() const noexcept { defer_error(cudaStreamSynchronize(stream_)); }

   private:
    CurrentGpu gpu_;
    RelaxedCapture relaxed_;
    Stream stream_;
  };

  /// A point in a stream, such as the end of what a call enqueued after StreamGuard::leave().
  class PendingEvent {
   public:
    void record(Stream stream);
    void wait_on(Stream stream) const;
    void wait() const noexcept;

   private:
    OwnedEvent event_;
  };

  /// Runs passes that belong to no table, on the GPU that the options name.
  class Runner {
   public:
    Runner(const Options& options, bool beside_prefetch);

    size_t team_bytes() const { return max_blocks_ * sizeof(BlockReport); }

    /// Calls work(queue). `team_memory` is set to zero before its first team.
    template <class Work>
    void run(Stream stream, std::byte* team_memory, const Work& work) const {
      const CurrentGpu current(gpu_);
      work(Queue(stream, {max_blocks_, reinterpret_cast<BlockReport*>(team_memory)}));
    }

   private:
    int gpu_;
    size_t max_blocks_;
  };

  /// The GPU that the options name must exist, and be current.
  explicit CudaBackend(const Options& options);

  /// Teams need this much memory, set to zero, for as long as the table lives.
  size_t team_bytes() const { return team_.max_blocks * sizeof(BlockReport); }
  void set_team_memory(std::byte* memory) {
    team_.reports = reinterpret_cast<BlockReport*>(memory);
  }

  /// A team's block needs a multiprocessor to itself, so it would wait for a pass at
  /// Pace::kBackground. This makes all later teams smaller. It needs the write lock.
  void leave_room_for_prefetch();

  /// Says why kernels cannot use this pointer, or returns null if they can.
  const char* why_unreachable(const void* pointer) const;

  void wait_for_calls() noexcept { order_.wait_for_all(); }

 private:
  /// For a call with the write lock. A stream that has joined a capture stays in it until that
  /// ends, so a call in a second capture gets none.
  const SideStream* side_for(uint64_t capture_id) const;

  int gpu_;
  Start start_ = Queue::earliest_start();
  TeamResources team_;
  OwnedStream own_stream_;
  SideStream side_;
  SideStream captured_side_;
  StreamOrder order_;
};

}  // namespace emberkv::detail
