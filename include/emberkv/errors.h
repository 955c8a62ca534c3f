// What a call throws. After InvalidArgument or OutOfMemory the table is as it was.
#pragma once

#include <stdexcept>

namespace emberkv {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or option is wrong. The message names it.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The allocator could not give the memory. The message states the size and the kind.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// The GPU is not there, or CUDA reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace emberkv
