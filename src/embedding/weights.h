// The gradient of each id's weight: its row times the gradient of its bag.
#pragma once

#include "src/embedding/step.h"

namespace emberkv::detail {

/// The plan and the task. Rows come from the tables, or without those from `addresses`.
struct WeighRow : Step {
  struct Job {
    std::byte* to;
    const std::byte* row;
    const std::byte* gradient;
    const Learner* learner;
    Key id;
    uint32_t dim;
    ElementType gradient_type;
  };

  EMBERKV_SHARED Job operator()(size_t i) const {
    if (!record.sealed() || i >= lineup.size()) return {};
    const auto position = static_cast<uint32_t>(i);
    const uint32_t k = lineup.field_at(position);
    const Field& field = lineup.fields[k];
    const Lines gradient = lineup.matrix(k);
    const Key id = record.ids[position];
    if (gradient.values == nullptr) return {};

    Job job{reinterpret_cast<std::byte*>(out + lineup.sources[k] + (position - lineup.starts[k])),
            nullptr,
            gradient.line(record.lines[position]),
            nullptr,
            id,
            field.dim,
            gradient.type};
    if (learners == nullptr) {
      job.row = addresses[position];
      return job.row != nullptr ? job : Job{};
    }
    job.learner = &learners[field.table];
    const State& state = *job.learner->state;
    if (const RowNumber row = state.index.find(id); row != kNoRow)
      job.row = state.rows.address(row);
    return job.learner->padding.is(id) ? Job{} : job;
  }

  template <class Crew>
  EMBERKV_SHARED void operator()(const Job& job, const Crew& crew) const {
    const ElementType type =
        job.learner != nullptr ? job.learner->element_type : ElementType::kFloat32;
    const auto element = [](const std::byte* row, ElementType its_type, uint32_t column) {
      return AnyPiece<1>::load(row, its_type, column).widened(its_type).lanes[0];
    };
    float product = 0;
    for (uint32_t column = crew.rank; column < job.dim; column += crew.size) {
      const float value =
          job.row != nullptr
              ? element(job.row, type, column)
              : rounded_to(type,
                           job.learner->starter_of(job.id).template piece<1>(column).lanes[0]);
      product += value * element(job.gradient, job.gradient_type, column);
    }
    product = crew.sum(product);
    if (crew.rank == 0) store_piece(job.to, 0, product);
  }

  const std::byte* const* addresses;  // By position; null for padding.
  float* out;
};

template <class Queue>
void weigh_rows(const Queue& queue, const CallFeatures& call, const WeighRow& pass) {
  uint32_t widest = 1;
  for (const Stretch& stretch : call.lineup().stretches()) widest = std::max(widest, stretch.dim);
  fill(queue, pass.out, call.size(), 0.0F);
  queue.work_on_rows(call.size(), static_cast<uint32_t>(divide_up(widest, kWide)), pass, pass);
}

}  // namespace emberkv::detail
