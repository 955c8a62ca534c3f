#pragma once

#include <unistd.h>

#include <new>
#include <utility>

namespace emberkv::detail {

/// An optional value that has threads. A forked child has none of them, and would wait for them for
/// ever. So to a child it is empty, and the parent's value is never destroyed there.
template <class T>
class Unforked {
 public:
  Unforked() {}  // NOLINT(modernize-use-equals-default): the union would delete that.
  ~Unforked() {
    if (get() != nullptr) value_.~T();
  }
  Unforked(const Unforked&) = delete;
  Unforked& operator=(const Unforked&) = delete;

  const T* get() const { return process_ == getpid() ? &value_ : nullptr; }

  template <class... Arguments>
  T& get_or_make(Arguments&&... arguments) {
    if (get() == nullptr) {
      new (&value_) T(std::forward<Arguments>(arguments)...);
      process_ = getpid();
    }
    return value_;
  }

 private:
  pid_t process_ = 0;
  union {
    T value_;
  };
};

}  // namespace emberkv::detail
