#pragma once

#include "emberkv/detail/embedding_core.h"
#include "emberkv/detail/table/root.h"
#include "src/embedding/trainer/elements.h"
#include "src/embedding/trainer/optimizer.h"
#include "src/embedding/trainer/sketch.h"

namespace emberkv::detail {

struct Padding {
  static Padding of(const std::optional<Key>& id) { return {id.value_or(0), id.has_value()}; }

  EMBERKV_SHARED bool is(Key other) const { return exists && other == id; }

  Key id;
  bool exists;
};

/// The row that one id starts with, before it is rounded to the table's elements.
struct RowStarter {
  template <int kWidth>
  EMBERKV_SHARED Vector<float, kWidth> piece(uint32_t number) const {
    Vector<float, kWidth> values;
    for (int c = 0; c < kWidth; ++c)
      values.lanes[c] = initial(draw_bits(row_seed, number * kWidth + c));
    return values;
  }

  InitialValues initial;
  uint64_t row_seed;
};

/// What training keeps on the device for one table, so that a replayed graph moves it on.
struct TableTrainer {
  /// All that a lookup needs, but for the dim group.
  static TableTrainer for_reading(const EmbeddingTable& table, Root* root, uint64_t seed) {
    TableTrainer trainer{};
    trainer.root = root;
    trainer.dim = static_cast<uint32_t>(table.options.dim);
    trainer.element_type = table.element_type;
    trainer.padding = Padding::of(table.padding_id);
    trainer.seed = seed;
    trainer.initial =
        std::visit([](const auto& chosen) { return InitialValues(chosen); }, table.initializer);
    return trainer;
  }

  /// What an id without a row reads: just what its row would start with.
  template <int kWidth>
  EMBERKV_SHARED Vector<float, kWidth> stand_in_for(Key id, uint32_t piece) const {
    if (padding.is(id)) return {};
    auto values = starter_of(id).piece<kWidth>(piece);
    for (float& value : values.lanes) value = rounded_to(element_type, value);
    return values;
  }

  EMBERKV_SHARED uint64_t row_seed_of(Key id) const {
    return mix_bits(seed ^ mix_bits(static_cast<uint64_t>(id)));
  }

  EMBERKV_SHARED RowStarter starter_of(Key id) const { return {initial, row_seed_of(id)}; }

  /// Whether it trains only some ids, or none.
  EMBERKV_SHARED bool is_picky() const { return role.frozen || padding.exists; }

  /// Whether training acts on this id. It is read only if the table has padding.
  EMBERKV_SHARED bool trains(const Key* id) const {
    return !role.frozen && (!padding.exists || *id != padding.id);
  }

  EMBERKV_SHARED RowNumber padding_row() const {
    return padding.exists ? root->index.find(padding.id) : kNoRow;
  }

  Root* root;
  uint32_t dim;
  ElementType element_type;
  uint32_t dim_group;  // See Field. It is less than the number of tables.
  Role role;
  Padding padding;
  uint64_t seed;
  uint64_t steps;
  InitialValues initial;
  UpdateRule rule;
  Sketch sketch;
};

}  // namespace emberkv::detail
