// The second half of a forward whose rows go to places that the caller has chosen: see Scatter.
#pragma once

#include "src/embedding/passes/pooling.h"

namespace emberkv::detail {

/// The row mover's plan and update, for one dim group. It also completes the record.
template <int kWidth>
struct ScatterRow : Forward {
  struct Job {
    std::byte* to;
    const std::byte* from;
    uint32_t position;
  };
  using Piece = AnyPiece<kWidth>;
  static constexpr int kInFlight = 4;

  EMBERKV_SHARED Job operator()(size_t i) const {
    if (i == 0 && *scatter.proceeds == 0) {
      record.invalidate();
      if (captured) poke(fault, kAbandoned);
    }
    const auto position = static_cast<uint32_t>(record.starts[fields.begin] + i);
    if (position >= record.starts[fields.end]) return {};
    const uint32_t place = record.output_rows[position] = scatter.output_rows[position];
    if (record.uses != nullptr) record.uses[position] = scatter.uses[position];
    return {output.row(place), addresses[position], position};
  }

  EMBERKV_SHARED Piece load(const Job& job, uint32_t piece) const {
    return job.from != nullptr ? Piece::load(in_global(job.from), row_type, piece) : Piece{};
  }

  EMBERKV_SHARED void store(const Job& job, uint32_t piece, const Piece& raw) const {
    if (job.from != nullptr) {
      return Piece::store(in_global(job.to), output.type, piece, raw.widened(row_type));
    }
    store_first_values(trainers[tables[job.position]], record.ids[job.position], job.to,
                       output.type, piece);
  }

  /// It is static, because `this` would make every GPU thread copy the pass to its stack.
  EMBERKV_SHARED EMBERKV_RARE static void store_first_values(const TableTrainer& trainer, Key id,
                                                             std::byte* to, ElementType type,
                                                             uint32_t piece) {
    Piece::store(to, type, piece, trainer.stand_in_for<kWidth>(id, piece));
  }

  Scatter scatter;
  Range fields;
  ElementType row_type;
  AnyMatrix output;
  bool captured;  // Nobody reads a replay's Summary, so it reports an abandoned batch itself.
};

template <class Queue>
void scatter_dim_group(const Queue& queue, const CallFeatures& call, const Forward& forward,
                       const Scatter& scatter, const DimGroup& dim_group, ElementType type,
                       bool captured) {
  with_width(call.is_wide(dim_group), [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    const ScatterRow<kWidth> pass{forward, scatter, dim_group.fields, type, call.flat().joined,
                                  captured};
    queue.move_rows(call.size(), dim_group.dim / kWidth, pass, pass);
  });
}

}  // namespace emberkv::detail
