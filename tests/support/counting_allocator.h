#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <map>
#include <new>

#include "emberkv/allocator.h"

namespace emberkv::testing {

/// Counts what passes through it, fails on request, and aligns its memory to 4 bytes only.
class CountingAllocator : public Allocator {
 public:
  struct Block {
    MemoryKind kind;
    std::size_t bytes;
  };

  void* allocate(MemoryKind kind, std::size_t bytes, Stream stream) override {
    if (++calls == failing_call || bytes > largest_allowed) throw std::bad_alloc();
    auto* memory = static_cast<char*>(upstream_->allocate(kind, bytes + kSkew, stream)) + kSkew;
    live[memory] = {kind, bytes};
    latest = memory;
    bytes_ever += bytes;
    return memory;
  }

  void deallocate(MemoryKind kind, void* memory, std::size_t bytes,
                  Stream stream) noexcept override {
    const auto block = live.extract(memory);
    ASSERT_FALSE(block.empty()) << "freed twice, or never allocated";
    EXPECT_EQ(block.mapped().kind, kind);
    EXPECT_EQ(block.mapped().bytes, bytes);
    upstream_->deallocate(kind, static_cast<char*>(memory) - kSkew, bytes + kSkew, stream);
  }

  std::size_t live_bytes() const {
    std::size_t bytes = 0;
    for (const auto& [memory, block] : live) bytes += block.bytes;
    return bytes;
  }

  std::size_t calls = 0;
  std::size_t bytes_ever = 0;
  std::size_t failing_call = 0;  // Counting from 1.
  std::size_t largest_allowed = ~std::size_t{0};
  std::map<void*, Block> live;
  void* latest = nullptr;

 private:
  static constexpr std::size_t kSkew = 4;
  std::shared_ptr<Allocator> upstream_ = default_allocator();
};

}  // namespace emberkv::testing
