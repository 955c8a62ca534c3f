#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/support/machine.h"

namespace emberkv::testing {

inline constexpr unsigned char kPoisonByte = 0xa5;

/// What an output holds until it is written.
template <class T>
T poison() {
  T value;
  std::memset(static_cast<void*>(&value), kPoisonByte, sizeof(T));  // NOLINT(*-sizeof-expression)
  return value;
}

/// An array on a device. It starts poisoned, between guard bytes that every read checks.
template <class T>
class Array {
 public:
  /// `offset` moves it that many elements away from a well aligned address.
  Array(Device device, std::size_t size, std::size_t offset = 0)
      : device_(device),
        size_(size),
        front_(kGuard + offset * kElement),
        bytes_(front_ + size * kElement + kGuard),
        memory_(static_cast<unsigned char*>(allocate_on(device, bytes_))) {
    copy_bytes(device, memory_, std::vector<unsigned char>(bytes_, kPoisonByte).data(), bytes_);
  }

  Array(Device device, const std::vector<T>& values, std::size_t offset = 0)
      : Array(device, values.size(), offset) {
    write(values);
  }

  ~Array() { free_on(device_, memory_); }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  /// Null if it is empty.
  T* data() const { return size_ > 0 ? reinterpret_cast<T*>(memory_ + front_) : nullptr; }
  std::size_t size() const { return size_; }

  void write(const std::vector<T>& values) {
    copy_bytes(device_, static_cast<void*>(data()), static_cast<const void*>(values.data()),
               values.size() * kElement);
  }

  /// The first `count` elements. All after them must still be poison.
  std::vector<T> read(std::size_t count) const {
    std::vector<unsigned char> bytes(bytes_);
    copy_bytes(device_, bytes.data(), memory_, bytes_);
    count = std::min(count, size_);
    const unsigned char* begin = bytes.data() + front_;
    const auto poisoned = [](const unsigned char* from, const unsigned char* to) {
      return std::all_of(from, to, [](unsigned char byte) { return byte == kPoisonByte; });
    };
    EXPECT_TRUE(poisoned(bytes.data(), begin)) << "bytes before an array were written";
    EXPECT_TRUE(poisoned(begin + count * kElement, bytes.data() + bytes_))
        << "bytes past the end of an output were written";
    std::vector<T> values(count);
    copy_bytes(Device::kCpu, static_cast<void*>(values.data()), begin, count * kElement);
    return values;
  }

  std::vector<T> read() const { return read(size_); }
  T value() const { return read().at(0); }

 private:
  static constexpr std::size_t kGuard = 64;
  static constexpr std::size_t kElement = sizeof(T);  // NOLINT(*-sizeof-expression)

  Device device_;
  std::size_t size_;
  std::size_t front_;
  std::size_t bytes_;
  unsigned char* memory_;
};

}  // namespace emberkv::testing
