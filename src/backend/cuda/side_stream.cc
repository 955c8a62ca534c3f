#include "src/backend/cuda/side_stream.h"

namespace emberkv::detail {

Stream SideStream::fork(Stream main) {
  Stream side = for_calls_.get();
  if (const uint64_t capture = capture_id_of(main); capture != 0) {
    side = for_captures_.get();
    const uint64_t joined = capture_id_of(side);
    if (joined != 0 && joined != capture) return main;
  }
  check_cuda(cudaEventRecord(event_.get(), main), "ordering streams");
  check_cuda(cudaStreamWaitEvent(side, event_.get()), "ordering streams");
  return side;
}

void SideStream::join(Stream main, Stream side) noexcept {
  defer_error(cudaEventRecord(event_.get(), side));
  defer_error(cudaStreamWaitEvent(main, event_.get()));
}

}  // namespace emberkv::detail
