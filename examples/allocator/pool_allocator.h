// An example to copy: a table that takes its memory from a framework's pool.
#pragma once

#include <cstddef>
#include <memory>

#include "emberkv/allocator.h"

namespace example {

/// The shape that frameworks' pools share. They know of one stream, and may hand a block out again
/// the moment that it is given back, because later work on that stream runs after earlier work.
///
/// Tables may call take() and give_back() from several threads at once.
class FrameworkPool {
 public:
  virtual ~FrameworkPool() = default;

  /// kDevice for GPU tables, or kHost for CPU tables.
  virtual emberkv::MemoryKind kind() const = 0;

  /// On the tables' GPU. It must not be under capture while they allocate or free.
  virtual emberkv::Stream stream() const = 0;

  /// If the pool is exhausted, throws or returns null.
  virtual void* take(std::size_t bytes) = 0;
  virtual void give_back(void* block) noexcept = 0;
};

/// Serves the pool's kind of memory from the pool, on any stream, and the other kinds as usual.
class PoolAllocator final : public emberkv::Allocator {
 public:
  explicit PoolAllocator(std::shared_ptr<FrameworkPool> pool);

  void* allocate(emberkv::MemoryKind kind, std::size_t bytes, emberkv::Stream stream) override;
  void deallocate(emberkv::MemoryKind kind, void* memory, std::size_t bytes,
                  emberkv::Stream stream) noexcept override;

 private:
  std::shared_ptr<FrameworkPool> pool_;
  std::shared_ptr<emberkv::Allocator> others_ = emberkv::default_allocator();
};

}  // namespace example
