// The gradient of each id's weight: its row times the gradient of its bag.
#pragma once

#include "src/embedding/passes/step.h"

namespace emberkv::detail {

/// The plan and the task. Rows come from the tables, or without those from `addresses`.
struct WeighRow : Step {
  struct Job {
    std::byte* to;
    const std::byte* row;
    const std::byte* gradient;
    const TableTrainer* trainer;
    Key id;
    uint32_t dim;
    ElementType gradient_type;
  };

  EMBERKV_SHARED Job operator()(size_t i) const {
    if (!record.valid() || i >= batch_layout.size()) return {};
    const auto position = static_cast<uint32_t>(i);
    const uint32_t k = batch_layout.field_at(position);
    const Field& field = batch_layout.fields[k];
    const AnyMatrix gradient = batch_layout.matrix(k);
    const Key id = record.ids[position];
    if (gradient.values == nullptr) return {};

    Job job{reinterpret_cast<std::byte*>(out + batch_layout.sources[k] +
                                         (position - batch_layout.starts[k])),
            nullptr,
            gradient.row(record.output_rows[position]),
            nullptr,
            id,
            field.dim,
            gradient.type};
    if (trainers == nullptr) {
      job.row = addresses[position];
      return job.row != nullptr ? job : Job{};
    }
    job.trainer = &trainers[field.table];
    const Root& root = *job.trainer->root;
    if (const RowNumber row = root.index.find(id); row != kNoRow) job.row = root.rows.address(row);
    return job.trainer->padding.is(id) ? Job{} : job;
  }

  template <class LaneGroup>
  EMBERKV_SHARED void operator()(const Job& job, const LaneGroup& lane_group) const {
    const ElementType type = job.trainer != nullptr ? job.trainer->element_type : addressed_type;
    const auto element = [](const std::byte* row, ElementType its_type, uint32_t column) {
      return AnyPiece<1>::load(row, its_type, column).widened(its_type).lanes[0];
    };
    float product = 0;
    for (uint32_t column = lane_group.rank; column < job.dim; column += lane_group.size) {
      const float value = job.row != nullptr
                              ? element(job.row, type, column)
                              : job.trainer->template stand_in_for<1>(job.id, column).lanes[0];
      product += value * element(job.gradient, job.gradient_type, column);
    }
    product = lane_group.sum(product);
    if (lane_group.rank == 0) store_piece(job.to, 0, product);
  }

  const std::byte* const* addresses;  // By position; null for padding.
  float* out;
  ElementType addressed_type = ElementType::kFloat32;
};

template <class Queue>
void weigh_rows(const Queue& queue, const CallFeatures& call, const WeighRow& pass) {
  uint32_t widest = 1;
  for (const DimGroup& dim_group : call.batch_layout().dim_groups())
    widest = std::max(widest, dim_group.dim);
  fill(queue, pass.out, call.size(), 0.0F);
  queue.work_on_rows(call.size(), static_cast<uint32_t>(divide_up(widest, kWide)), pass, pass);
}

}  // namespace emberkv::detail
