// The input, outputs, gradients and tape of a step, as they come from Python.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "emberkv/detail/embedding_core.h"
#include "python/binding/binding.h"

namespace emberkv::python {

using Bytes = Dense<std::uint8_t>;

inline Tape tape_of(const Bytes& bytes) { return {bytes.data(), bytes.size()}; }

/// Matrices of one kind of float, whose rows are each dense but may lie apart.
using Arrays = std::vector<std::optional<nb::ndarray<nb::ndim<2>>>>;

class MatrixViews {
 public:
  explicit MatrixViews(const Arrays& arrays) {
    matrices_.reserve(arrays.size());
    for (const auto& array : arrays) {
      Matrix<void>& matrix = matrices_.emplace_back();
      if (!array) continue;
      // The stride of a lone row is arbitrary.
      matrix = {array->data(),
                static_cast<std::size_t>(array->shape(0) > 1 ? array->stride(0) : 0)};
      if (array->itemsize() == sizeof(float)) continue;
      const bool brain = array->dtype().code == static_cast<int>(nb::dlpack::dtype_code::Bfloat);
      type_ = brain ? ElementType::kBFloat16 : ElementType::kFloat16;
    }
  }

  operator detail::Matrices() const { return {matrices_, type_}; }

 private:
  std::vector<Matrix<void>> matrices_;
  ElementType type_ = ElementType::kFloat32;
};

/// Python keeps the arrays alive for as long as a call may read them.
struct InputViews {
  operator detail::Input() const {
    detail::Input input = layout ? detail::Input(*layout, batch) : features;
    input.scatter = scatter;
    input.renewal = renewal;
    return input;
  }

  std::vector<Feature> features;
  std::optional<Layout> layout = {};
  FlatBatch batch = {};
  detail::Scatter scatter = {};
  detail::Renewal renewal = detail::Renewal::kNone;
};

}  // namespace emberkv::python
