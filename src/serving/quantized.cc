#include "src/serving/quantized.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace emberkv::detail {
namespace {

bool is_finite(float x) { return std::isfinite(x); }

bool quantize(const std::vector<float>& values, uint32_t bits, std::byte* row, size_t bytes) {
  const auto [least, greatest] = std::minmax_element(values.begin(), values.end());
  const auto top = static_cast<float>((1U << bits) - 1);
  Scale16 header{{}, nearest<Float16>(*least)};
  const float bias = to_float(header.bias);
  header.scale = nearest<Float16>((*greatest - bias) / top);
  if (to_float(header.scale) == 0) header.scale = nearest<Float16>(1);
  const float scale = to_float(header.scale);
  if (!std::all_of(values.begin(), values.end(), is_finite) || !is_finite(scale + bias)) {
    return false;
  }

  std::fill_n(row, bytes, std::byte{0});
  std::memcpy(row, &header, sizeof(header));
  const float inverse = 1 / scale;
  for (size_t i = 0; i < values.size(); ++i) {
    // Adding 2^23 rounds to the nearest even integer, and is far quicker than a call.
    const float code = std::clamp((values[i] - bias) * inverse, 0.0F, top) + 0x1p23F - 0x1p23F;
    row[sizeof(header) + i * bits / 8] |= static_cast<std::byte>(static_cast<int>(code))
                                          << (i * bits % 8);
  }
  return true;
}

bool convert(const std::vector<float>& values, ElementType type, std::byte* row) {
  for (uint32_t i = 0; i < values.size(); ++i) {
    if (is_finite(values[i]) && !is_finite(rounded_to(type, values[i]))) return false;
    AnyPiece<1>::store(row, type, i, {{values[i]}});
  }
  return true;
}

ElementType kept_type(RowType wanted, ElementType saved) {
  if (wanted == RowType::kFloat32) return ElementType::kFloat32;
  if (wanted == RowType::kFloat16) return ElementType::kFloat16;
  return wanted == RowType::kBFloat16 ? ElementType::kBFloat16 : saved;
}

uint32_t element_bytes(ElementType type) { return AnyMatrix{nullptr, 0, type}.element_bytes(); }

}  // namespace

RowEncoding::RowEncoding(RowType wanted, ElementType saved, size_t dim)
    : saved(saved),
      kept(kept_type(wanted, saved)),
      dim(static_cast<uint32_t>(dim)),
      bytes(this->dim * element_bytes(kept)) {
  if (wanted != RowType::kInt8 && wanted != RowType::kInt4) return;
  bits = wanted == RowType::kInt8 ? 8 : 4;
  bytes = static_cast<uint32_t>(sizeof(Scale16) + divide_up(dim * bits, 32) * sizeof(uint32_t));
}

bool RowEncoding::encode(const std::byte* from, size_t rows, std::byte* to) const {
  if (bits == 0 && kept == saved) {
    std::copy_n(from, rows * bytes, to);
    return true;
  }
  std::vector<float> values(dim);
  for (size_t r = 0; r < rows; ++r, from += size_t{dim} * element_bytes(saved), to += bytes) {
    for (uint32_t i = 0; i < dim; ++i) {
      values[i] = AnyPiece<1>::load(from, saved, i).widened(saved).lanes[0];
    }
    if (!(bits > 0 ? quantize(values, bits, to, bytes) : convert(values, kept, to))) return false;
  }
  return true;
}

}  // namespace emberkv::detail
