#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "src/memory/buffer.h"

namespace emberkv::detail {

/// The memory that a table lends to one call at a time. It only grows, so a steady loop allocates
/// nothing.
class Scratch {
 public:
  explicit Scratch(MemorySource source) : source_(std::move(source)) {}

  std::byte* data() const { return current_.data(); }
  bool holds(std::size_t bytes) const { return bytes <= current_.size(); }

  /// `stream` must follow every call that has used the scratch.
  void grow(std::size_t bytes, Stream stream) {
    // Growing by half at least bounds the allocations when each batch is a little larger.
    Buffer next(source_, std::max(bytes, current_.size() / 2 * 3), stream, "scratch");
    if (keep_current_) kept_.push_back(std::move(current_));
    keep_current_ = false;
    current_.swap(next);
    next.release(stream);
  }

  /// Makes the present memory live as long as the table: a graph may be replayed at any time.
  void keep() { keep_current_ = true; }

  void release(Stream stream) noexcept {
    current_.release(stream);
    for (Buffer& buffer : kept_) buffer.release(stream);
  }

 private:
  MemorySource source_;
  Buffer current_;
  bool keep_current_ = false;
  std::vector<Buffer> kept_;
};

}  // namespace emberkv::detail
