#include "tests/support/allocation_spy.h"

namespace emberkv::testing {
namespace {

thread_local Allocations seen;

}  // namespace

Allocations allocations_so_far() { return seen; }

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses,readability-identifier-naming)
// Each name is also in the BUILD file. The real functions are weak, as CUDA may not be linked.
#define EMBERKV_SPY(Result, name, parameters, arguments)            \
  extern "C" __attribute__((weak)) Result __real_##name parameters; \
  extern "C" Result __wrap_##name parameters {                      \
    ++seen.calls;                                                   \
    seen.bytes += bytes;                                            \
    return __real_##name arguments;                                 \
  }

using std::size_t;
EMBERKV_SPY(void*, _Znwm, (size_t bytes), (bytes))  // operator new
EMBERKV_SPY(void*, _Znam, (size_t bytes), (bytes))  // operator new[]
EMBERKV_SPY(void*, _ZnwmSt11align_val_t, (size_t bytes, size_t align), (bytes, align))
EMBERKV_SPY(int, posix_memalign, (void** out, size_t align, size_t bytes), (out, align, bytes))
EMBERKV_SPY(int, cudaMalloc, (void** out, size_t bytes), (out, bytes))
EMBERKV_SPY(int, cudaMallocAsync, (void** out, size_t bytes, void* stream), (out, bytes, stream))
EMBERKV_SPY(int, cudaMallocHost, (void** out, size_t bytes), (out, bytes))
EMBERKV_SPY(int, cudaMallocManaged, (void** out, size_t bytes, unsigned how), (out, bytes, how))
EMBERKV_SPY(int, cudaHostAlloc, (void** out, size_t bytes, unsigned how), (out, bytes, how))
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses,readability-identifier-naming)

}  // namespace emberkv::testing
