#pragma once

#include "emberkv/types.h"
#include "src/backend/cuda/runtime.h"

namespace emberkv::detail {

/// Lets part of a call run beside the rest. Its kernels go ahead of those that are waiting for the
/// GPU, or a large one on the main stream would leave them no room.
class SideStream {
 public:
  Stream get() const { return stream_.get(); }

  /// Makes this stream follow the work so far on `main`.
  void fork(Stream main) const {
    check_cuda(cudaEventRecord(event_.get(), main), "ordering streams");
    check_cuda(cudaStreamWaitEvent(get(), event_.get()), "ordering streams");
  }

  /// Makes `main` follow the work so far on this stream.
  void join(Stream main) const noexcept {
    defer_error(cudaEventRecord(event_.get(), get()));
    defer_error(cudaStreamWaitEvent(main, event_.get()));
  }

 private:
  OwnedStream stream_ = make_stream(Priority::kHighest);
  OwnedEvent event_ = make_event();
};

}  // namespace emberkv::detail
