#pragma once

#include <algorithm>
#include <vector>

#include "src/embedding/input/feature_view.h"

namespace emberkv::detail {

/// What the host knows of a call's features, once they are checked and laid out. It is reused from
/// call to call, so that a steady loop allocates nothing.
class CallFeatures {
 public:
  void begin_list() {
    layout_ = nullptr;
    given_.clear();
    batch_layout_.clear();
    size_ = 0;
    contents_ = {};
  }

  void add(const FeatureView& view, uint32_t dim_group, uint32_t dim) {
    batch_layout_.add(
        {static_cast<uint32_t>(given_.size()), view.table, dim_group, dim, view.pooling});
    given_.push_back(view);
    size_ += view.size;
    contents_.factors |= view.weights != nullptr || view.pooling == Pooling::kMean;
    contents_.scores |= view.scores != nullptr;
  }

  void end_list() {
    batch_layout_.close();
    uint32_t position = 0;
    for (const Field& field : batch_layout_.fields()) {
      given_[field.number].slice = field.slice;
      given_[field.number].first = position;
      position += given_[field.number].size;
    }
  }

  /// For a list whose sizes are only bounds, when a better one is known for their total.
  void bound_size(size_t size) { size_ = size; }

  void set_flat(const FlatLayout& layout, const FlatBatch& batch, const AnyMatrix& joined,
                bool has_uses = false) {
    layout_ = &layout;
    given_.clear();
    flat_ = {layout.fields, batch, joined};
    size_ = batch.size;
    contents_ = {batch.weights != nullptr || layout.takes_mean, batch.scores != nullptr, has_uses};
  }

  const BatchLayout& batch_layout() const {
    return layout_ != nullptr ? layout_->batch_layout : batch_layout_;
  }
  bool lacks_features() const { return batch_layout().fields().empty(); }

  /// Null for a list.
  const FlatLayout* layout() const { return layout_; }
  FlatViews& flat() { return flat_; }
  const FlatViews& flat() const { return flat_; }
  size_t columns() const { return layout_ != nullptr ? layout_->columns.size() : 0; }

  /// A list's features, in the caller's order.
  std::vector<FeatureView>& listed() { return given_; }
  const std::vector<FeatureView>& listed() const { return given_; }
  const FeatureView& view(size_t field) const {
    return given_[batch_layout_.fields()[field].number];
  }

  /// How many ids there are, at most.
  size_t size() const { return size_; }
  TapeContents contents() const { return contents_; }

  size_t most_ids(Range fields) const {
    const bool ragged = layout_ != nullptr && flat_.batch.offsets != nullptr;
    return ragged ? size_ : std::min(size_, likely_ids(fields));
  }

  size_t likely_ids(Range fields) const {
    if (layout_ == nullptr) return total(fields, &FeatureView::size);
    return divide_up(size_, flat_.batch.features) * (fields.end - fields.begin);
  }

  size_t likely_output_rows(Range fields) const {
    if (layout_ == nullptr) return total(fields, &FeatureView::output_rows);
    return layout_->pooled ? flat_.batch.bags * (fields.end - fields.begin) : likely_ids(fields);
  }

  bool is_wide(const DimGroup& dim_group) const {
    if (layout_ != nullptr) return dim_group.wide && flat_.joined.suit_width(kWide);
    for (uint32_t k = dim_group.fields.begin; k < dim_group.fields.end; ++k) {
      if (!view(k).matrix.suit_width(kWide)) return false;
    }
    return dim_group.wide;
  }

  bool all_float32(const DimGroup& dim_group) const {
    if (layout_ != nullptr) return flat_.joined.type == ElementType::kFloat32;
    for (uint32_t k = dim_group.fields.begin; k < dim_group.fields.end; ++k) {
      if (view(k).matrix.type != ElementType::kFloat32) return false;
    }
    return true;
  }

  /// Differs, nearly always, between calls that could not share a tape. It is odd.
  uint32_t fingerprint(const void* owner) const {
    auto hash = static_cast<uint64_t>(reinterpret_cast<uintptr_t>(owner));
    const auto take = [&](std::initializer_list<uint64_t> numbers) {
      for (const uint64_t number : numbers) hash = draw_bits(hash, number);
    };
    if (layout_ != nullptr) {
      take({reinterpret_cast<uintptr_t>(layout_), size_, flat_.batch.features, flat_.batch.bags});
    }
    for (const FeatureView& view : given_) take({view.table, view.size, view.output_rows});
    return static_cast<uint32_t>(hash) | 1;
  }

 private:
  size_t total(Range fields, uint32_t FeatureView::* member) const {
    size_t sum = 0;
    for (uint32_t k = fields.begin; k < fields.end; ++k) sum += view(k).*member;
    return sum;
  }

  const FlatLayout* layout_ = nullptr;
  FlatViews flat_{};
  std::vector<FeatureView> given_;
  BatchLayout batch_layout_;
  size_t size_ = 0;
  TapeContents contents_;
};

/// The table and the sizes of a feature, and where its input lies.
inline FeatureView view_of(const Feature& feature) {
  FeatureView view{};
  view.ids = feature.ids;
  view.offsets = feature.offsets;
  view.weights = feature.weights;
  view.scores = feature.scores;
  view.table = static_cast<uint32_t>(feature.table);
  view.size = static_cast<uint32_t>(feature.size);
  view.output_rows = static_cast<uint32_t>(feature.output_rows());
  view.bag_size = view.output_rows > 0 ? view.size / view.output_rows : 0;
  view.pooling = feature.pooling;
  view.offsets_include_end = feature.offsets_include_end;
  return view;
}

/// Gradients are only read.
inline AnyMatrix matrix_of(const Matrices& matrices, size_t i, size_t width) {
  const auto [values, stride] = matrices[i];
  return {static_cast<std::byte*>(const_cast<void*>(values)),
          static_cast<uint32_t>(stride != 0 ? stride : width), matrices.type()};
}

}  // namespace emberkv::detail
