#include "examples/allocator/pool_allocator.h"

#include <utility>

#include "emberkv/errors.h"

namespace example {
namespace {

using emberkv::MemoryKind;
using emberkv::Stream;

/// Makes `next` wait for the work that is now on `previous`, without holding up the host. Returns
/// whether it could.
bool make_wait([[maybe_unused]] Stream previous, [[maybe_unused]] Stream next) noexcept {
#ifdef __CUDACC__
  cudaEvent_t done = nullptr;
  if (cudaEventCreateWithFlags(&done, cudaEventDisableTiming) != cudaSuccess) return false;
  const bool ordered = cudaEventRecord(done, previous) == cudaSuccess &&
                       cudaStreamWaitEvent(next, done) == cudaSuccess;
  return cudaEventDestroy(done) == cudaSuccess && ordered;  // The wait outlives the event.
#else
  return false;
#endif
}

/// Whether `next` may now use memory that `previous` has been using.
bool hand_over(MemoryKind kind, Stream previous, Stream next) noexcept {
  return kind == MemoryKind::kHost || previous == next || make_wait(previous, next);
}

}  // namespace

PoolAllocator::PoolAllocator(std::shared_ptr<FrameworkPool> pool) : pool_(std::move(pool)) {}

void* PoolAllocator::allocate(MemoryKind kind, std::size_t bytes, Stream stream) {
  if (kind != pool_->kind()) return others_->allocate(kind, bytes, stream);
  void* block = pool_->take(bytes);
  // The block's last owner may still have work on the pool's stream.
  if (block == nullptr || hand_over(kind, pool_->stream(), stream)) return block;
  pool_->give_back(block);
  throw emberkv::DeviceError("cannot make the table's stream wait for the pool's");
}

void PoolAllocator::deallocate(MemoryKind kind, void* memory, std::size_t bytes,
                               Stream stream) noexcept {
  if (kind != pool_->kind()) return others_->deallocate(kind, memory, bytes, stream);
  // A leak does less harm than a block that the table and its next owner both write.
  if (hand_over(kind, stream, pool_->stream())) pool_->give_back(memory);
}

}  // namespace example
