// Reads the gradient of each run, for sum_runs (see backend/sums.h), and the simpler things that
// become of the sums.
#pragma once

#include "src/embedding/passes/step.h"

namespace emberkv::detail {

/// The terms of one dim group. A test for null trainers would trip ptxas: see
/// tools/check_stalls.py.
template <int kWidth, bool kAllFloat32, bool kHasTrainers>
struct GradientTerms : Step {
  using Raw = AnyPiece<kWidth>;
  using Sums = Vector<float, kWidth>;
  static constexpr int kMoreRegisters = kAllFloat32 ? 0 : 8;

  struct Section {
    uint32_t end;
    uint32_t slice;
    Range fields;
    AnyMatrix gradient;  // Of its first field.
    const TableTrainer* trainer;
    bool picky;
  };

  struct Fetched {
    uint32_t position;
    uint32_t output_row;
    float factor;
    uint32_t change_of_key;  // To the next entry. It is 0 if there is none.
  };

  EMBERKV_SHARED Range entries() const {
    const Range all{batch_layout.starts[fields.begin], batch_layout.starts[fields.end]};
    return (only_if_live ? live() : record.valid()) ? all : Range{};
  }

  EMBERKV_SHARED Section section_at(uint32_t entry) const {
    const Field& field = batch_layout.fields[batch_layout.field_at(entry, fields)];
    const Range own{batch_layout.slices[field.slice], batch_layout.slices[field.slice + 1]};
    const TableTrainer* trainer = kHasTrainers ? &trainers[field.table] : nullptr;
    return {batch_layout.starts[own.end],   field.slice, own,
            batch_layout.matrix(own.begin), trainer,     kHasTrainers && trainer->is_picky()};
  }

  EMBERKV_SHARED bool continues_run(const Section& section, uint32_t entry, uint32_t n) const {
    return n <= entry - batch_layout.starts[section.fields.begin] &&
           record.runs.keys[entry - n] == record.runs.keys[entry];
  }

  EMBERKV_SHARED Fetched fetch(uint32_t entry, uint32_t end) const {
    const uint32_t position = record.runs.positions[entry];
    return {position, record.output_rows[position],
            record.factors != nullptr ? record.factors[position] : 1,
            record.runs.keys[entry] ^ record.runs.keys[lesser(entry + 1, end - 1)]};
  }

  EMBERKV_SHARED Term term(const Section& section, uint32_t entry, const Fetched& fetched) const {
    const uint32_t position = fetched.position;
    const bool ends = fetched.change_of_key != 0 || entry + 1 == section.end;
    const bool one_field = section.fields.end - section.fields.begin == 1;
    const AnyMatrix gradient =
        one_field ? section.gradient
                  : batch_layout.matrix(batch_layout.field_at(position, section.fields));
    const bool trains = !section.picky || section.trainer->trains(&record.ids[position]);
    return {gradient.row(trains ? fetched.output_row : 0), fetched.factor,
            static_cast<uint32_t>(gradient.type) | (trains ? 0 : Term::kIsDropped) |
                (ends ? Term::kEndsRun : 0)};
  }

  EMBERKV_SHARED Raw load(const Term& term, uint32_t piece) const {
    const std::byte* row = in_global(term.row);
    if (read_once) return Raw::template load<Reuse::kNever>(row, type_of(term), piece);
    return Raw::load(row, type_of(term), piece);
  }

  EMBERKV_SHARED static Sums widen(const Term& term, const Raw& raw) {
    return raw.widened(type_of(term));
  }

  EMBERKV_SHARED static ElementType type_of(const Term& term) {
    return kAllFloat32 ? ElementType::kFloat32
                       : static_cast<ElementType>(term.tag % Term::kIsDropped);
  }

  Range fields;
  bool read_once;  // Whether the ids are no more than the output rows.
  bool only_if_live;
};

/// The temporary of a sum: see RunShape.
struct SumScratch {
  Temporary temporary = {};
  bool summed_before = false;
};

/// Sums the runs of one dim group into the sink.
template <int kWidth, bool kHasTrainers = true, class Queue, class Sink>
void sum_gradients(const Queue& queue, const CallFeatures& call, const Step& step,
                   const DimGroup& dim_group, const Sink& sink, SumScratch scratch) {
  const bool read_once =
      call.likely_ids(dim_group.fields) <= call.likely_output_rows(dim_group.fields);
  const auto sum = [&](auto all_float32) {
    using Terms = GradientTerms<kWidth, decltype(all_float32)::value, kHasTrainers>;
    queue.sum_runs({call.most_ids(dim_group.fields), dim_group.dim / kWidth, scratch.summed_before},
                   Terms{step, dim_group.fields, read_once, Sink::kChangesTables}, sink,
                   scratch.temporary);
  };
  if constexpr (kWidth == kWide) {
    if (call.all_float32(dim_group)) return sum(std::true_type{});
  }
  sum(std::false_type{});
}

/// What sum_gradients() needs for any of the call's dim groups, however wide their pieces.
template <class Queue>
size_t sum_gradients_bytes(const CallFeatures& call) {
  size_t most = 0;
  for (const DimGroup& dim_group : call.batch_layout().dim_groups()) {
    const size_t ids = call.most_ids(dim_group.fields);
    most = std::max(most, Queue::sum_runs_bytes({ids, dim_group.dim}, sizeof(float)));
    if (!dim_group.wide) continue;
    most =
        std::max(most, Queue::sum_runs_bytes({ids, dim_group.dim / kWide}, kWide * sizeof(float)));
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
  static constexpr int kMoreRegisters = 0;
  static constexpr bool kChangesTables = false;

  struct Job {
    std::byte* to;
  };
  struct Held {};
  using Opened = uint32_t;

  template <class Section>
  EMBERKV_SHARED static uint32_t open(const Section& section) {
    return section.slice;
  }

  EMBERKV_SHARED static Held load(const Job& /*job*/, uint32_t /*piece*/) { return {}; }
};

/// Leaves the norm of each run's sum at its last position, which does not depend on its row.
struct StoreNorm : PlainSink {
  EMBERKV_SHARED Job job(uint32_t /*slice*/, uint32_t entry) const {
    return {reinterpret_cast<std::byte*>(norms + positions[entry])};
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
  const uint32_t* positions;  // By entry.
};

/// Leaves each run's sum at place(slice, entry).
template <class Place>
struct StoreSum : PlainSink {
  EMBERKV_SHARED Job job(uint32_t slice, uint32_t entry) const { return {place(slice, entry)}; }

  template <class Sums>
  EMBERKV_SHARED static float measure(const Job& /*job*/, uint32_t /*piece*/, Held /*held*/,
                                      const Sums& /*sums*/) {
    return 0;
  }

  template <int kWidth>
  EMBERKV_SHARED void store(const Job& job, uint32_t piece, Held /*held*/,
                            const Vector<float, kWidth>& sums, float /*total*/) const {
    AnyPiece<kWidth>::store(job.to, type, piece, sums);
  }

  Place place;
  ElementType type = ElementType::kFloat32;
};

}  // namespace emberkv::detail
