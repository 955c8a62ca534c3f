#include "tests/support/allocation_spy.h"

#include <new>

namespace emberkv::testing {
namespace {

thread_local Allocations seen;
thread_local std::size_t news_until_failure = 0;  // Or 0, if none is to fail.

void count(std::size_t bytes) {
  ++seen.calls;
  seen.bytes += bytes;
}

void count_or_fail(std::size_t bytes) {
  count(bytes);
  if (news_until_failure == 0) return;
  if (--news_until_failure == 0) throw std::bad_alloc();
}

}  // namespace

Allocations allocations_so_far() { return seen; }

FailingNew::FailingNew(std::size_t successes) { news_until_failure = successes + 1; }
FailingNew::~FailingNew() { news_until_failure = 0; }

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses,readability-identifier-naming)
// Each name is also in the BUILD file. The real functions are weak, as CUDA may not be linked.
#define EMBERKV_SPY(note, Result, name, parameters, arguments)      \
  extern "C" __attribute__((weak)) Result __real_##name parameters; \
  extern "C" Result __wrap_##name parameters {                      \
    note(bytes);                                                    \
    return __real_##name arguments;                                 \
  }

using std::size_t;
EMBERKV_SPY(count_or_fail, void*, _Znwm, (size_t bytes), (bytes))  // operator new
EMBERKV_SPY(count_or_fail, void*, _Znam, (size_t bytes), (bytes))  // operator new[]
EMBERKV_SPY(count_or_fail, void*, _ZnwmSt11align_val_t, (size_t bytes, size_t align),
            (bytes, align))
EMBERKV_SPY(count, int, posix_memalign, (void** out, size_t align, size_t bytes),
            (out, align, bytes))
EMBERKV_SPY(count, int, cudaMalloc, (void** out, size_t bytes), (out, bytes))
EMBERKV_SPY(count, int, cudaMallocAsync, (void** out, size_t bytes, void* stream),
            (out, bytes, stream))
EMBERKV_SPY(count, int, cudaMallocHost, (void** out, size_t bytes), (out, bytes))
EMBERKV_SPY(count, int, cudaMallocManaged, (void** out, size_t bytes, unsigned how),
            (out, bytes, how))
EMBERKV_SPY(count, int, cudaHostAlloc, (void** out, size_t bytes, unsigned how), (out, bytes, how))
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses,readability-identifier-naming)

}  // namespace emberkv::testing
