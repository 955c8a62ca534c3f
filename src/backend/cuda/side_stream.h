#pragma once

#include "emberkv/types.h"
#include "src/backend/cuda/runtime.h"

namespace emberkv::detail {

/// Lets part of a call run beside the rest. One call at a time may use it.
class SideStream {
 public:
  /// Returns a stream that follows the work so far on `main`. Its kernels go ahead of those that
  /// are waiting for the GPU, or a large one on `main` would leave it no room.
  Stream fork(Stream main);

  /// Makes `main` follow the work so far on `side`.
  void join(Stream main, Stream side) noexcept;

 private:
  // A stream that has joined a capture stays in it until that ends, so other calls cannot share it.
  OwnedStream for_calls_ = make_stream(Priority::kHighest);
  OwnedStream for_captures_ = make_stream(Priority::kHighest);
  OwnedEvent event_ = make_event();
};

}  // namespace emberkv::detail
