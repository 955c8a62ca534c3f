#include <nvtx3/nvToolsExt.h>

#include "src/backend/cuda/backend.cuh"

namespace emberkv::detail {
namespace {

size_t most_team_blocks(int gpu, bool beside_prefetch) {
  int multiprocessors = 0;
  check_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, gpu),
             "counting multiprocessors");
  const size_t blocks = lesser<size_t>(multiprocessors, kTeamThreads / 2);
  return blocks - (beside_prefetch ? lesser(kBackgroundBlocks, blocks / 2) : 0);
}

}  // namespace

CudaBackend::CudaBackend(const Options& options)
    : gpu_(options.gpu), team_{most_team_blocks(gpu_, false)}, own_stream_(make_stream()) {}

CudaBackend::Runner::Runner(const Options& options, bool beside_prefetch)
    : gpu_(options.gpu), max_blocks_(most_team_blocks(gpu_, beside_prefetch)) {}

void CudaBackend::leave_room_for_prefetch() { team_.max_blocks = most_team_blocks(gpu_, true); }

const char* CudaBackend::why_unreachable(const void* pointer) const {
  cudaPointerAttributes attributes{};
  check_cuda(cudaPointerGetAttributes(&attributes, pointer), "examining a pointer");
  if (attributes.type == cudaMemoryTypeUnregistered) {
    return "points to ordinary host memory, but the table is on a GPU";
  }
  if (attributes.type == cudaMemoryTypeDevice && attributes.device != gpu_) {
    return "points to memory of another GPU than the table's";
  }
  return nullptr;
}

const SideStream* CudaBackend::side_for(uint64_t capture_id) const {
  if (capture_id == 0) return &side_;
  const uint64_t joined = capture_id_of(captured_side_.get());
  return joined == 0 || joined == capture_id ? &captured_side_ : nullptr;
}

CudaBackend::Scope::Scope(const CudaBackend& backend, const char* name) : gpu_(backend.gpu_) {
  // Thrust would swallow a pending error, and CUB might report it halfway through a call.
  check_cuda(cudaPeekAtLastError(), "an earlier CUDA call on this thread failed");
  nvtxRangePushA(name);
}

CudaBackend::Scope::~Scope() { nvtxRangePop(); }

CudaBackend::StreamGuard::StreamGuard(CudaBackend& backend, Stream stream, Access access)
    : stream_(stream),
      access_(access),
      capture_id_(capture_id_of(stream)),
      queue_(stream, backend.team_, capturing() ? Start::kInOrder : backend.start_,
             access == Access::kWrite ? backend.side_for(capture_id_) : nullptr) {
  if (capturing()) return;
  id_ = backend.order_.enter(stream, access);
  order_ = &backend.order_;
}

void CudaBackend::StreamGuard::leave() noexcept {
  if (order_ != nullptr) order_->leave(stream_, id_, access_);
  order_ = nullptr;
}

void CudaBackend::PendingEvent::record(Stream stream) {
  if (event_ == nullptr) event_ = make_event();
  check_cuda(cudaEventRecord(event_.get(), stream), "ordering streams");
}

void CudaBackend::PendingEvent::wait_on(Stream stream) const {
  check_cuda(cudaStreamWaitEvent(stream, event_.get()), "ordering streams");
}

void CudaBackend::PendingEvent::wait() const noexcept {
  if (event_ != nullptr) defer_error(cudaEventSynchronize(event_.get()));
}

}  // namespace emberkv::detail
