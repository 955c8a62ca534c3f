// Reads the gradient of each run, for sum_runs (see backend/sums.h), and the simpler things that
// become of the sums.
#pragma once

#include "src/embedding/step.h"

namespace emberkv::detail {

/// The terms of one stretch. A Term's owner is its field.
template <int kWidth>
struct GradientTerms : Step {
  using Raw = AnyPiece<kWidth>;
  using Sums = Vector<float, kWidth>;

  EMBERKV_SHARED Run entries() const {
    const Run all{lineup.starts[fields.begin], lineup.starts[fields.end]};
    return record.sealed() ? all : Run{};
  }

  EMBERKV_SHARED Run fields_of_slice_at(uint32_t entry) const {
    const uint32_t slice = lineup.fields[lineup.field_at(entry, fields)].slice;
    return {lineup.slices[slice], lineup.slices[slice + 1]};
  }

  EMBERKV_SHARED bool ends_run(uint32_t entry) const {
    return Step::ends_run(entry, lineup.starts[fields_of_slice_at(entry).end]);
  }

  EMBERKV_SHARED Term term(uint32_t entry) const {
    const uint32_t position = record.runs.positions[entry];
    const uint32_t line = record.lines[position];
    const float factor = record.factors != nullptr ? record.factors[position] : 1;
    const Run of_slice = fields_of_slice_at(entry);
    const uint32_t field = lineup.field_at(position, of_slice);
    const Lines gradient = lineup.matrix(field);
    const bool counts =
        learners == nullptr || learners[lineup.fields[field].table].trains(&record.ids[position]);
    return {counts ? gradient.line(line) : nullptr, counts ? factor * scale() : 0, field,
            static_cast<uint32_t>(gradient.type),
            Step::ends_run(entry, lineup.starts[of_slice.end])};
  }

  EMBERKV_SHARED Raw load(const Term& term, uint32_t piece) const {
    const auto type = static_cast<ElementType>(term.format);
    return read_once ? Raw::template load<Reuse::kNever>(term.row, type, piece)
                     : Raw::load(term.row, type, piece);
  }

  EMBERKV_SHARED static Sums widen(const Term& term, const Raw& raw) {
    return raw.widened(static_cast<ElementType>(term.format));
  }

  Run fields;
  bool read_once;  // Whether the ids are no more than the lines.
};

/// Sums the runs of one stretch into the sink.
template <int kWidth, class Queue, class Sink>
void sum_gradients(const Queue& queue, const CallFeatures& call, const Step& step,
                   const Stretch& stretch, const Sink& sink, Temporary temporary) {
  const bool read_once = call.likely_ids(stretch.fields) <= call.likely_lines(stretch.fields);
  queue.sum_runs({call.most_ids(stretch.fields), stretch.dim / kWidth},
                 GradientTerms<kWidth>{step, stretch.fields, read_once}, sink, temporary);
}

/// What sum_gradients() needs for any of the call's stretches, however wide their pieces.
template <class Queue>
size_t sum_gradients_bytes(const CallFeatures& call) {
  size_t most = 0;
  for (const Stretch& stretch : call.lineup().stretches()) {
    const size_t ids = call.most_ids(stretch.fields);
    most = std::max(most, Queue::sum_runs_bytes({ids, stretch.dim}, sizeof(float)));
    if (!stretch.wide) continue;
    most = std::max(most, Queue::sum_runs_bytes({ids, stretch.dim / kWide}, kWide * sizeof(float)));
  }
  return most;
}

template <int kWidth>
EMBERKV_SHARED float sum_of_squares(const Vector<float, kWidth>& values) {
  float total = 0;
  for (const float value : values.lanes) total += value * value;
  return total;
}

/// The base of a sink that needs nothing but the sums.
struct PlainSink {
  static constexpr int kInFlight = 4;
  static constexpr int kBlocks = 8;

  struct Job {
    std::byte* to;
  };
  struct Held {};

  EMBERKV_SHARED static Held load(const Job& /*job*/, uint32_t /*piece*/) { return {}; }
};

/// Leaves the norm of each run's sum at its last entry.
struct StoreNorm : PlainSink {
  EMBERKV_SHARED Job job(uint32_t entry, const Term& term) const {
    return {term.row != nullptr ? reinterpret_cast<std::byte*>(norms + entry) : nullptr};
  }

  template <class Sums>
  EMBERKV_SHARED static float measure(const Job& /*job*/, uint32_t /*piece*/, Held /*held*/,
                                      const Sums& sums) {
    return sum_of_squares(sums);
  }

  template <class Sums>
  EMBERKV_SHARED static void store(const Job& job, uint32_t piece, Held /*held*/,
                                   const Sums& /*sums*/, float squares) {
    if (piece == 0) store_piece(job.to, 0, sqrtf(squares));
  }

  float* norms;
};

/// Leaves each run's sum at place(entry, term).
template <class Place>
struct StoreSum : PlainSink {
  EMBERKV_SHARED Job job(uint32_t entry, const Term& term) const {
    return {term.row != nullptr ? place(entry, term) : nullptr};
  }

  template <class Sums>
  EMBERKV_SHARED static float measure(const Job& /*job*/, uint32_t /*piece*/, Held /*held*/,
                                      const Sums& /*sums*/) {
    return 0;
  }

  template <class Sums>
  EMBERKV_SHARED static void store(const Job& job, uint32_t piece, Held /*held*/, const Sums& sums,
                                   float /*total*/) {
    store_piece(job.to, piece, sums);
  }

  Place place;
};

}  // namespace emberkv::detail
