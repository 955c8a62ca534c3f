// Lays a call's features out as one batch: by dim and element type, then by table.
//
// In this order the features are *fields*, and their ids get consecutive *positions*. The fields of
// one table are a *slice*, and those of one dim and element type a *dim group*, which can share a
// launch.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "emberkv/embedding_arguments.h"
#include "emberkv/embedding_options.h"
#include "src/embedding/trainer/elements.h"

namespace emberkv::detail {

struct Field {
  uint32_t number;  // Among the call's features.
  uint32_t table;
  uint32_t dim_group;  // A number that tables with the same dim and element type share.
  uint32_t dim;
  Pooling pooling;
  uint32_t column = 0;  // Where it begins in a joined output.
  uint32_t slice = 0;
};

/// Field::dim_group for one of these tables: the number of the first that is like it.
inline uint32_t dim_group_of(const std::vector<EmbeddingTable>& tables, size_t table) {
  const auto first = std::find_if(tables.begin(), tables.end(), [&](const EmbeddingTable& other) {
    return other.options.dim == tables[table].options.dim &&
           other.element_type == tables[table].element_type;
  });
  return static_cast<uint32_t>(first - tables.begin());
}

struct DimGroup {
  size_t size() const { return fields.end - fields.begin; }

  Range fields;
  uint32_t number;
  uint32_t first_table;
  uint32_t dim;
  bool wide;  // Whether its dim and its columns allow wide pieces.
};

/// It is reused from call to call, so that a steady loop allocates nothing.
class BatchLayout {
 public:
  void clear() { fields_.clear(); }
  void add(const Field& field) { fields_.push_back(field); }

  void close() {
    std::sort(fields_.begin(), fields_.end(), [](const Field& a, const Field& b) {
      return std::tie(a.dim_group, a.table, a.number) < std::tie(b.dim_group, b.table, b.number);
    });
    slices_.clear();
    dim_groups_.clear();
    for (uint32_t k = 0; k < fields_.size(); ++k) place(k);
    slices_.push_back(static_cast<uint32_t>(fields_.size()));
  }

  const std::vector<Field>& fields() const { return fields_; }
  const std::vector<DimGroup>& dim_groups() const { return dim_groups_; }

  /// The first field of each, and one more for the end.
  const std::vector<uint32_t>& slices() const { return slices_; }
  size_t slice_count() const { return slices_.size() - 1; }
  Range fields_of(size_t slice) const { return {slices_[slice], slices_[slice + 1]}; }
  uint32_t table_of(size_t slice) const { return fields_[slices_[slice]].table; }

 private:
  void place(uint32_t k) {
    Field& field = fields_[k];
    if (k == 0 || fields_[k - 1].table != field.table) slices_.push_back(k);
    field.slice = static_cast<uint32_t>(slices_.size() - 1);
    if (k == 0 || fields_[k - 1].dim_group != field.dim_group) {
      dim_groups_.push_back(
          {{k, k}, field.dim_group, field.table, field.dim, field.dim % kWide == 0});
    }
    DimGroup& dim_group = dim_groups_.back();
    ++dim_group.fields.end;
    dim_group.wide = dim_group.wide && field.column % kWide == 0;
  }

  std::vector<Field> fields_;
  std::vector<uint32_t> slices_;
  std::vector<DimGroup> dim_groups_;
};

/// The batch layout of some Columns. It has a copy on the device, so no call on it has anything to
/// send.
struct FlatLayout {
  static const FlatLayout& of(const Layout& handle) {
    return *static_cast<const FlatLayout*>(handle.stored);
  }

  std::vector<Column> columns;
  BatchLayout batch_layout;
  const Field* fields = nullptr;  // These two are on the device.
  const uint32_t* slices = nullptr;

  size_t width = 0;
  size_t features = 0;   // The fewest that a batch can have.
  bool in_order = true;  // Whether field k is feature k, so that positions are the batch's own.
  bool pooled = true;
  bool takes_mean = false;
  bool takes_scores = false;
};

}  // namespace emberkv::detail
