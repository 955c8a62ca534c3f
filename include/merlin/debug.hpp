// The exceptions of HierarchicalKV's interface, and the macros that throw them.
#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace nv::merlin {

/// CUDA reported a failure, or memory ran out.
class CudaException : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or option is wrong.
class MerlinException : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace nv::merlin

namespace emberkv::detail {

template <class Exception, class Cause>
[[noreturn]] void throw_from(const char* file, int line, const Cause& cause) {
  std::ostringstream message;
  message << cause << " (at " << file << ':' << line << ')';
  throw Exception(message.str());
}

inline void throw_if_failed(cudaError_t status, const char* file, int line) {
  if (status == cudaSuccess) return;
  throw_from<nv::merlin::CudaException>(file, line, cudaGetErrorString(status));
}

}  // namespace emberkv::detail

#define CUDA_CHECK(status) ::emberkv::detail::throw_if_failed((status), __FILE__, __LINE__)

#define MERLIN_CHECK(condition, cause)                                                            \
  ((condition) ? void()                                                                           \
               : ::emberkv::detail::throw_from<::nv::merlin::MerlinException>(__FILE__, __LINE__, \
                                                                              (cause)))

/// With CUDA_ERROR_CHECK defined, waits for the GPU and throws if anything has failed.
#ifdef CUDA_ERROR_CHECK
#define CudaCheckError() (CUDA_CHECK(cudaGetLastError()), CUDA_CHECK(cudaDeviceSynchronize()))
#else
#define CudaCheckError() static_cast<void>(0)
#endif
