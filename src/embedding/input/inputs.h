// Checks the input of a call on some tables, and lays it out. It keeps their flat layouts.
#pragma once

#include <algorithm>
#include <array>
#include <cstdio>
#include <deque>
#include <string>
#include <vector>

#include "src/embedding/input/checks.h"
#include "src/memory/buffer.h"

namespace emberkv::detail {

template <class Backend>
class Inputs {
 public:
  /// All three must outlive it. Of the tables, it reads only what never changes.
  Inputs(const Backend& backend, const std::vector<EmbeddingTable>& tables,
         const std::vector<TableTrainer>& trainers)
      : backend_(backend), tables_(tables), trainers_(trainers) {}

  /// The guard must keep out other calls of this.
  template <class Guard>
  Layout layout(const Checks& checks, const Guard& guard, const MemorySource& memory,
                const std::vector<Column>& columns, bool scatters) {
    const auto same = [](const Column& a, const Column& b) {
      return a.feature == b.feature && a.table == b.table && a.pooling == b.pooling;
    };
    const auto known = std::find_if(layouts_.begin(), layouts_.end(), [&](const FlatLayout& each) {
      return std::equal(columns.begin(), columns.end(), each.columns.begin(), each.columns.end(),
                        same);
    });
    const FlatLayout& stored =
        known != layouts_.end()
            ? *known
            : store(guard, memory, checked_layout(checks, columns, tables_, trainers_, scatters));
    return {this, &stored, stored.width};
  }

  /// Fills in `call`. Of a list, it leaves out the features of a table for which skips(table).
  template <class Skips>
  void read(Checks& checks, Purpose purpose, const Input& input, const Matrices& matrices,
            CallFeatures& call, const Skips& skips) const {
    const size_t count = input.features != nullptr ? input.features->size() : 1;
    if (purpose != Purpose::kPrefetch && matrices.size() != count) {
      checks.fail("there are " + std::to_string(count) + " features, but " +
                  std::to_string(matrices.size()) + " matrices");
    }
    if (input.features != nullptr) {
      return list(checks, purpose, *input.features, matrices, call, skips);
    }
    if (input.layout.owner != this) checks.fail("the layout was not made by these Embeddings");
    const FlatLayout& layout = FlatLayout::of(input.layout);
    if (input.scatters()) {
      const AnyMatrix rows = matrices.size() > 0 ? matrix_of(matrices, 0, kWide) : AnyMatrix{};
      return call.set_flat(layout, input.batch, rows, input.scatter.uses != nullptr);
    }
    call.set_flat(layout, input.batch,
                  check_flat_batch(checks, purpose, layout, input.batch, matrices));
    checks.buffers(backend_);
  }

  void release(Stream stream) noexcept {
    for (StoredLayout& stored : layouts_) stored.memory.release(stream);
  }

 private:
  struct StoredLayout : FlatLayout {
    Buffer memory;
  };

  template <class Guard>
  const FlatLayout& store(const Guard& guard, const MemorySource& source, FlatLayout layout) {
    const std::vector<Field>& own_fields = layout.batch_layout.fields();
    const std::vector<uint32_t>& own_slices = layout.batch_layout.slices();
    Field* fields = nullptr;
    uint32_t* slices = nullptr;
    const auto lay_out = [&](Arena& arena) {
      layout.fields = fields = arena.take<Field>(own_fields.size());
      layout.slices = slices = arena.take<uint32_t>(own_slices.size());
    };
    Buffer memory = allocate_laid_out(source, lay_out, guard.stream(), "a layout");
    guard.queue().copy_and_wait(fields, own_fields.data(), own_fields.size() * sizeof(Field));
    guard.queue().copy_and_wait(slices, own_slices.data(), own_slices.size() * sizeof(uint32_t));
    layouts_.push_back({std::move(layout), std::move(memory)});
    return layouts_.back();
  }

  template <class Skips>
  void list(const Checks& of_call, Purpose purpose, const std::vector<Feature>& features,
            const Matrices& matrices, CallFeatures& call, const Skips& skips) const {
    size_t ids = 0;
    size_t output_rows = 0;
    call.begin_list();
    for (size_t f = 0; f < features.size(); ++f) {
      std::array<char, 64> name{};
      std::snprintf(name.data(), name.size(), "%s, features[%zu]", of_call.call(), f);
      Checks checks = of_call.renamed(name.data());
      const size_t table = features[f].table;
      checks.at_most("table", table, "the last table's number", tables_.size() - 1);
      const FeatureView view = checked_view(checks, purpose, features[f], matrices, f,
                                            trainers_[table], tables_[table].options.policy);
      checks.buffers(backend_);
      check_totals(of_call, ids += view.size, output_rows += view.output_rows);
      if (!skips(table)) call.add(view, trainers_[table].dim_group, trainers_[table].dim);
    }
    call.end_list();
  }

  const Backend& backend_;
  const std::vector<EmbeddingTable>& tables_;
  const std::vector<TableTrainer>& trainers_;
  std::deque<StoredLayout> layouts_;
};

}  // namespace emberkv::detail
