// How each element type is added: widened to a Sum, and narrowed once at the end.
#pragma once

#include <type_traits>

#include "emberkv/element.h"
#include "src/backend/float16.h"

namespace emberkv::detail {

/// Integers are taken as unsigned, so that they wrap.
template <class Element>
struct Arithmetic {
  using Sum = Element;
  EMBERKV_SHARED static Sum to_sum(Element x) { return x; }
  EMBERKV_SHARED static Element from_sum(Sum x) { return x; }
};

template <class Element>
struct Arithmetic16 {
  using Sum = float;
  EMBERKV_SHARED static Sum to_sum(Element x) { return widen(x); }
  EMBERKV_SHARED static Element from_sum(Sum x) {
    Element narrowed;
    narrow(x, narrowed);
    return narrowed;
  }
};

template <>
struct Arithmetic<Float16> : Arithmetic16<Float16> {};
template <>
struct Arithmetic<BFloat16> : Arithmetic16<BFloat16> {};

/// Calls body(Element{}) with the type that stands for `type`, unless that is opaque.
template <class Body>
void with_element(ElementType type, const Body& body) {
  switch (type) {
    case ElementType::kFloat16:
      return body(Float16{});
    case ElementType::kBFloat16:
      return body(BFloat16{});
    case ElementType::kFloat32:
      return body(float{});
    case ElementType::kFloat64:
      return body(double{});
    case ElementType::kInt8:
      return body(uint8_t{});
    case ElementType::kInt32:
      return body(uint32_t{});
    case ElementType::kInt64:
      return body(uint64_t{});
    case ElementType::kOpaque:
      return;
  }
}

}  // namespace emberkv::detail
