#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "src/embedding/passes/merging.h"

namespace emberkv::detail {

/// The backwards that wait for a step. It refers to their tapes and gradients, and owns neither.
class Backlog {
 public:
  struct Kept : KeptRecord {
    CallFeatures call;
  };

  bool empty() const { return count_ == 0; }
  size_t count() const { return count_; }
  size_t ids() const { return ids_; }
  const Kept& operator[](size_t i) const { return kept_[i]; }

  bool uses_ids() const {
    return std::any_of(kept_.begin(), end(), [](const Kept& kept) { return kept.uses_ids; });
  }

  /// That of the oldest forward.
  Receipt receipt() const { return receipt_; }

  /// A backward in which no feature has a gradient is left out.
  void add(const CallFeatures& call, const Record& record, bool uses_ids, Receipt receipt) {
    const std::vector<FeatureView>& listed = call.listed();
    if (call.layout() == nullptr && std::all_of(listed.begin(), listed.end(), lacks_gradient))
      return;
    if (count_ == kept_.size()) kept_.emplace_back();
    Kept& kept = kept_[count_];
    kept.call = call;
    kept.record = record;
    kept.uses_ids = uses_ids;
    receipt_ = empty() ? receipt : std::min(receipt_, receipt);
    ids_ += call.size();
    ++count_;
  }

  void clear() { count_ = ids_ = 0; }

  static bool lacks_gradients(const CallFeatures& call) {
    return std::any_of(call.listed().begin(), call.listed().end(), lacks_gradient);
  }

  /// Otherwise the step can work straight from the only record.
  bool needs_merging() const { return count_ > 1 || lacks_gradients(kept_[0].call); }

  /// Joins the features that have gradients. Those that do not use their ids come first, so the
  /// last position of an id that is used brings its score.
  const CallFeatures& merge() {
    merged_.begin_list();
    sources_.clear();
    for (const bool uses_ids : {false, true}) {
      for (uint32_t i = 0; i < count_; ++i) {
        if (kept_[i].uses_ids == uses_ids) add_to_merged(i);
      }
    }
    merged_.end_list();
    merged_.bound_size(ids_);
    return merged_;
  }

  /// What a record needs to hold for all of them.
  TapeContents contents() const {
    TapeContents contents;
    std::for_each(kept_.begin(), end(), [&](const Kept& kept) {
      contents.factors |= kept.record.factors != nullptr;
      contents.scores |= kept.record.scores != nullptr;
      contents.uses |= kept.record.uses != nullptr || kept.uses_ids != kept_[0].uses_ids;
    });
    return contents;
  }

  // These two describe the latest merge().

  size_t merge_bytes() const {
    return count_ * sizeof(KeptRecord) + sources_.size() * sizeof(Source);
  }

  Merge put(Upload& upload, const Step& step) const {
    const std::vector<Field>& fields = merged_.batch_layout().fields();
    return {step, upload.put(count_, [&](size_t i) -> KeptRecord { return kept_[i]; }),
            static_cast<uint32_t>(count_),
            upload.put(fields.size(), [&](size_t k) { return sources_[fields[k].number]; })};
  }

 private:
  static bool lacks_gradient(const FeatureView& view) {
    return view.matrix.values == nullptr && view.output_rows > 0;
  }

  std::deque<Kept>::const_iterator end() const {
    return kept_.begin() + static_cast<std::ptrdiff_t>(count_);
  }

  void add_to_merged(uint32_t i) {
    const CallFeatures& call = kept_[i].call;
    const std::vector<Field>& fields = call.batch_layout().fields();
    for (uint32_t k = 0; k < fields.size(); ++k) {
      FeatureView view{};
      if (call.layout() == nullptr) {
        view = call.view(k);
      } else {
        view.table = fields[k].table;
        view.size = static_cast<uint32_t>(call.most_ids({k, k + 1}));
        view.output_rows = static_cast<uint32_t>(call.likely_output_rows({k, k + 1}));
        view.matrix = call.flat().joined.from_column(fields[k].column);
      }
      if (lacks_gradient(view)) continue;
      sources_.push_back({i, k, {view.first, view.first + view.size}});
      merged_.add(view, fields[k].dim_group, fields[k].dim);
    }
  }

  std::deque<Kept> kept_;  // The first `count_`. The others keep their memory for later steps.
  size_t count_ = 0;
  size_t ids_ = 0;
  Receipt receipt_ = kNoReceipt;
  CallFeatures merged_;
  std::vector<Source> sources_;  // In the order of merged_'s features.
};

}  // namespace emberkv::detail
