// Rows hold float32 or 16-bit floats, and all arithmetic is in float32.
#pragma once

#include <cmath>
#include <type_traits>

#include "src/backend/sums.h"
#include "src/embedding/trainer/initializer.h"
#include "src/rows/arithmetic.h"

namespace emberkv::detail {

template <class Element>
EMBERKV_SHARED float to_float(Element x) {
  return Arithmetic<Element>::to_sum(x);
}

template <class Element>
EMBERKV_SHARED Element nearest(float x) {
  return Arithmetic<Element>::from_sum(x);
}

EMBERKV_SHARED inline float rounded_to(ElementType type, float x) {
  if (type == ElementType::kFloat16) return to_float(nearest<Float16>(x));
  return type == ElementType::kBFloat16 ? to_float(nearest<BFloat16>(x)) : x;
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

  EMBERKV_SHARED static Elements load(const std::byte* row, uint32_t piece) {
    return load_piece<Elements>(row, piece);
  }
};

/// Rows whose element type only the running program knows, such as an output or its gradient.
struct AnyMatrix {
  EMBERKV_SHARED uint32_t element_bytes() const { return type == ElementType::kFloat32 ? 4 : 2; }

  EMBERKV_SHARED std::byte* row(size_t i) const {
    return values + (i * stride << (type == ElementType::kFloat32 ? 2 : 1));
  }

  EMBERKV_SHARED AnyMatrix from_column(size_t column) const {
    return {values + column * element_bytes(), stride, type};
  }

  bool suit_width(uint32_t width) const {
    return stride % width == 0 &&
           reinterpret_cast<uintptr_t>(values) % (size_t{width} * element_bytes()) == 0;
  }

  std::byte* values;
  uint32_t stride;  // In elements.
  ElementType type;
};

/// A piece of such a row. Loading leaves its bits as they are, so that the load can be in flight.
template <int kWidth>
struct AnyPiece {
  using Floats = Vector<float, kWidth>;
  using Halves = Vector<std::uint16_t, kWidth>;

  template <Reuse kReuse = Reuse::kLikely>
  EMBERKV_SHARED static AnyPiece load(const std::byte* row, ElementType type, uint32_t piece) {
    AnyPiece loaded{};
    if (type == ElementType::kFloat32) {
      loaded.bits = load_piece<Floats, kReuse>(row, piece);
    } else {
      const auto halves = load_piece<Halves, kReuse>(row, piece);
      memcpy(&loaded.bits, &halves, sizeof(halves));
    }
    return loaded;
  }

  EMBERKV_SHARED Floats widened(ElementType type) const {
    if (type == ElementType::kFloat32) return bits;
    return type == ElementType::kFloat16 ? widened_from<Float16>() : widened_from<BFloat16>();
  }

  template <Reuse kReuse = Reuse::kLikely>
  EMBERKV_SHARED static void store(std::byte* row, ElementType type, uint32_t piece,
                                   const Floats& floats) {
    if (type == ElementType::kFloat32) return store_piece<kReuse>(row, piece, floats);
    Halves halves;
    for (int c = 0; c < kWidth; ++c) {
      halves.lanes[c] = type == ElementType::kFloat16 ? nearest<Float16>(floats.lanes[c]).bits
                                                      : nearest<BFloat16>(floats.lanes[c]).bits;
    }
    store_piece<kReuse>(row, piece, halves);
  }

  template <class Element>
  EMBERKV_SHARED Floats widened_from() const {
    Vector<Element, kWidth> elements;
    memcpy(&elements, &bits, sizeof(elements));
    return Format<Element, kWidth>::widened(elements);
  }

  Floats bits;
};

inline constexpr int kWide = 4;

/// Calls body(std::integral_constant), with the width of a piece.
template <class Body>
void with_width(bool wide, const Body& body) {
  if (wide) return body(std::integral_constant<int, kWide>{});
  body(std::integral_constant<int, 1>{});
}

/// Calls body(Format{}). Pieces are `wide` only if every row of the pass is aligned for that.
template <class Body>
void with_format(ElementType type, bool wide, const Body& body) {
  with_width(wide, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    if (type == ElementType::kFloat16) return body(Format<Float16, kWidth>{});
    if (type == ElementType::kBFloat16) return body(Format<BFloat16, kWidth>{});
    body(Format<float, kWidth>{});
  });
}

}  // namespace emberkv::detail
