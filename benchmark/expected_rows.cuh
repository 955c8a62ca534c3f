// The rows that a batch of keys should have: made on the GPU, and checked there.
#pragma once

#include "benchmark/gpu_timer.cuh"
#include "benchmark/harness.h"
#include "benchmark/workload.h"

namespace emberkv::bench {

/// Each key's row, raised by `version` and by raises[i] if given. Both are whole numbers.
struct ExpectedRows {
  /// A float that an integer cannot hold has no defined cast to it, so this wraps by way of one
  /// that can.
  template <class Element>
  EMBERKV_SHARED Element element(size_t i) const {
    const float raise = version + (raises != nullptr ? raises[i / dim] : 0);
    return static_cast<Element>(static_cast<uint32_t>(element_of(keys[i / dim], i % dim) + raise));
  }

  const Key* keys;
  size_t count;
  size_t dim;
  float version = 0;
  const float* raises = nullptr;
};

template <class Element>
struct MakeElement : ExpectedRows {
  EMBERKV_SHARED void operator()(size_t i) const { rows[i] = element<Element>(i); }

  Element* rows;
};

template <class Element>
struct IsExpected : ExpectedRows {
  EMBERKV_SHARED bool operator()(size_t i) const { return rows[i] == element<Element>(i); }

  const Element* rows;
};

template <class Element>
void make_rows(GpuTimer& gpu, const ExpectedRows& expected, Element* rows) {
  gpu.passes.for_each(expected.count * expected.dim, MakeElement<Element>{expected, rows});
}

/// Fails the case unless the rows are as expected.
template <class Element>
void check_rows(GpuTimer& gpu, const ExpectedRows& expected, const Element* rows) {
  const size_t elements = expected.count * expected.dim;
  require(gpu.count(elements, IsExpected<Element>{expected, rows}) == elements, "each key's row");
}

}  // namespace emberkv::bench
