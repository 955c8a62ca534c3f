// Where a table's memory comes from.
#pragma once

#include <cstddef>
#include <memory>

#include "emberkv/types.h"

namespace emberkv {

enum class MemoryKind {
  kDevice,  ///< On the current GPU, which a table sets to its own before it asks.
  kPinned,  ///< Page-locked host memory that the GPU can address.
  kHost,    ///< Ordinary host memory.
};

/// Supplies every buffer of a table, Thrust's and CUB's temporaries included.
///
/// Memory follows stream order, as with cudaMallocAsync. A table never calls its allocator from two
/// threads at once, nor with a stream that is being captured. Tables that share an allocator may
/// call it at the same time.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Returns memory that work enqueued on `stream` from now on may use. Any alignment will do.
  /// On failure, throws or returns null.
  virtual void* allocate(MemoryKind kind, std::size_t bytes, Stream stream) = 0;

  /// Takes back what allocate() gave for the same kind and size, perhaps on another stream. Work
  /// already enqueued on `stream` may still be using it.
  virtual void deallocate(MemoryKind kind, void* memory, std::size_t bytes,
                          Stream stream) noexcept = 0;
};

/// Uses cudaMallocAsync, cudaHostAlloc and the C heap. Its memory is aligned to 256 bytes.
std::shared_ptr<Allocator> default_allocator();

}  // namespace emberkv
