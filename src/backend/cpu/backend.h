// What a CPU table owns of its backend. CudaBackend has the same members, and explains them.
#pragma once

#include "emberkv/options.h"
#include "src/backend/cpu/queue.h"

namespace emberkv::detail {

class CpuBackend {
 public:
  using Queue = CpuQueue;
  static constexpr Device kDevice = Device::kCpu;
  static constexpr MemoryKind kMemory = MemoryKind::kHost;
  static constexpr MemoryKind kSharedMemory = MemoryKind::kHost;

  struct Scope {
    Scope(const CpuBackend& /*backend*/, const char* /*name*/) {}
  };

  class StreamGuard {
   public:
    StreamGuard(CpuBackend& backend, Stream /*stream*/, Access /*access*/)
        : queue_(&backend.threads_) {}

    void leave() noexcept {}
    const Queue& queue() const { return queue_; }
    static Stream stream() { return nullptr; }
    static bool capturing() { return false; }
    static uint64_t capture_id() { return 0; }

   private:
    Queue queue_;
  };

  struct InternalStream {
    explicit InternalStream(const CpuBackend& /*backend*/) {}
    static Stream stream() { return nullptr; }
    void wait() const {}
    void try_to_wait() const noexcept {}
  };

  struct PendingEvent {
    void record(Stream /*stream*/) {}
    void wait_on(Stream /*stream*/) const {}
    void wait() const noexcept {}
  };

  class Runner {
   public:
    Runner(const Options& options, bool /*beside_prefetch*/) : threads_(options.threads) {}

    static size_t team_bytes() { return 0; }

    template <class Work>
    void run(Stream /*stream*/, std::byte* /*team_memory*/, const Work& work) {
      work(Queue(&threads_));
    }

   private:
    ThreadPool threads_;
  };

  explicit CpuBackend(const Options& options) : threads_(options.threads) {}

  static size_t team_bytes() { return 0; }
  void set_team_memory(std::byte* /*memory*/) {}
  void leave_room_for_prefetch() {}
  static const char* why_unreachable(const void* /*pointer*/) { return nullptr; }
  void wait_for_calls() noexcept {}

 private:
  ThreadPool threads_;
};

}  // namespace emberkv::detail
