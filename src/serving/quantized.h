// Rows of 8 or 4 bits an element. A value is code * scale + bias, as in FBGEMM.
//
// A row is its scale and bias in float16, and then its codes, with an even element in a byte's low
// half. Rows are padded only to 4 bytes, so reading one touches no more sectors than it would with
// the scales in an array of their own.
#pragma once

#include <cstring>

#include "emberkv/serving.h"
#include "src/embedding/trainer/elements.h"

namespace emberkv::detail {

struct Scale16 {
  Float16 scale;
  Float16 bias;
};

/// A Format for pooling, whose pieces have 8 elements, 4 or 1.
template <int kBits, int kCount>
struct Quantized {
  static constexpr int kWidth = kCount;
  static constexpr int kWordCodes = 32 / kBits;
  using Floats = Vector<float, kWidth>;

  struct Elements {
    Scale16 row;
    uint32_t codes[divide_up(kWidth, kWordCodes)];
  };

  EMBERKV_SHARED static Elements load(const std::byte* row, uint32_t piece) {
    Elements raw{load_piece<Scale16>(row, 0), {}};
    const std::byte* codes = row + sizeof(Scale16);
    if constexpr (kWidth == 1) {
      raw.codes[0] = load_piece<uint8_t>(codes, piece * kBits / 8) >> (piece * kBits % 8);
    } else if constexpr (kWidth * kBits == 16) {
      raw.codes[0] = load_piece<uint16_t>(codes, piece);
    } else {
      constexpr int kWords = kWidth / kWordCodes;
      for (int w = 0; w < kWords; ++w)
        raw.codes[w] = load_piece<uint32_t>(codes, piece * kWords + w);
    }
    return raw;
  }

  EMBERKV_SHARED static Floats widened(const Elements& raw) {
    const float scale = to_float(raw.row.scale);
    const float bias = to_float(raw.row.bias);
    Floats values;
    for (int c = 0; c < kWidth; ++c) {
      const uint32_t code =
          raw.codes[c / kWordCodes] >> (c % kWordCodes * kBits) & ((1U << kBits) - 1);
      values.lanes[c] = static_cast<float>(static_cast<int>(code)) * scale + bias;
    }
    return values;
  }
};

/// How the rows of one table are kept.
struct RowEncoding {
  RowEncoding(RowType wanted, ElementType saved, size_t dim);

  /// Turns saved rows into kept ones, on the host. Returns false if a value is not finite in the
  /// kept type, and either was before or is to be quantized.
  bool encode(const std::byte* from, size_t rows, std::byte* to) const;

  ElementType saved;
  ElementType kept;  // Unless there are `bits`.
  uint32_t bits = 0;
  uint32_t dim;
  uint32_t bytes;
};

}  // namespace emberkv::detail
