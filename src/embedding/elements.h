// Rows hold float32 or 16-bit floats, and all arithmetic is in float32.
#pragma once

#include <cmath>
#include <type_traits>

#include "src/embedding/initializer.h"
#include "src/rows/arithmetic.h"
#include "src/rows/sum_tree.h"

namespace emberkv::detail {

template <class Element>
EMBERKV_SHARED float to_float(Element x) {
  return Arithmetic<Element>::to_sum(x);
}

template <class Element>
EMBERKV_SHARED Element nearest(float x) {
  return Arithmetic<Element>::from_sum(x);
}

/// Picks one of the two elements around x, so that the mean over all `noise` is x. An update too
/// small to reach the next element is then not lost.
template <class Element>
EMBERKV_SHARED Element rounded_at_random(float x, [[maybe_unused]] uint64_t noise) {
  const auto near = nearest<Element>(x);
  if constexpr (std::is_same_v<Element, float>) {
    return near;
  } else {
    // Both formats order their magnitudes as their bits.
    const float shortfall = fabsf(x) - fabsf(to_float(near));
    const Element far{static_cast<std::uint16_t>(shortfall > 0 ? near.bits + 1 : near.bits - 1)};
    const float gap = fabsf(to_float(far) - to_float(near));
    return to_unit(noise) * gap < fabsf(shortfall) ? far : near;  // Never if a NaN is involved.
  }
}

/// How a pass cuts its rows: into pieces of kWidth elements.
template <class ElementT, int kCount>
struct Format {
  using Element = ElementT;
  static constexpr int kWidth = kCount;
  using Elements = Vector<Element, kWidth>;
  using Floats = Vector<float, kWidth>;

  EMBERKV_SHARED static Floats widened(const Elements& elements) {
    Floats floats;
    for (int c = 0; c < kWidth; ++c) floats.lanes[c] = to_float(elements.lanes[c]);
    return floats;
  }
};

inline constexpr int kWide = 4;

/// Calls body(Format{}). Pieces are `wide` only if every row of the pass is aligned for that.
template <class Body>
void with_format(ElementType type, bool wide, const Body& body) {
  const auto with_width = [&](auto element) {
    if (wide) return body(Format<decltype(element), kWide>{});
    body(Format<decltype(element), 1>{});
  };
  if (type == ElementType::kFloat16) return with_width(Float16{});
  if (type == ElementType::kBFloat16) return with_width(BFloat16{});
  with_width(float{});
}

}  // namespace emberkv::detail
