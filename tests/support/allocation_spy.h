#pragma once

#include <cstddef>

namespace emberkv::testing {

/// What this thread has asked of operator new, the C heap and CUDA, by whatever route. The linker
/// sends those calls through allocation_spy.cc.
struct Allocations {
  std::size_t calls = 0;
  std::size_t bytes = 0;
};
Allocations allocations_so_far();

/// While it lives, this thread's operator new succeeds so many times, and then throws once.
class FailingNew {
 public:
  explicit FailingNew(std::size_t successes);
  ~FailingNew();
};

}  // namespace emberkv::testing
