// The outputs, gradients and tape of a step, as they come from Python.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "emberkv/embedding_arguments.h"
#include "python/binding/binding.h"

namespace emberkv::python {

using Bytes = Dense<std::uint8_t>;

/// Rows that are each dense, but may lie apart.
template <class Float>
using Matrices = std::vector<std::optional<nb::ndarray<Float, nb::ndim<2>>>>;

template <class Float>
std::vector<Matrix<Float>> matrices_of(const Matrices<Float>& arrays) {
  std::vector<Matrix<Float>> matrices;
  matrices.reserve(arrays.size());
  for (const auto& array : arrays) {
    Matrix<Float>& matrix = matrices.emplace_back();
    if (!array) continue;
    // The stride of a lone row is arbitrary.
    matrix = {array->data(), static_cast<std::size_t>(array->shape(0) > 1 ? array->stride(0) : 0)};
  }
  return matrices;
}

inline Tape tape_of(const Bytes& bytes) { return {bytes.data(), bytes.size()}; }

}  // namespace emberkv::python
