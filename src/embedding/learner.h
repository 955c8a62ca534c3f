#pragma once

#include "src/embedding/initializer.h"
#include "src/embedding/optimizer.h"
#include "src/embedding/sketch.h"
#include "src/table/state.h"

namespace emberkv::detail {

/// What training keeps on the device for one table, so that a replayed graph moves it on.
struct Learner {
  static uint64_t seed_of(uint64_t seed, size_t table) { return draw_bits(mix_bits(seed), table); }

  EMBERKV_SHARED uint64_t stream_of(Key id) const {
    return mix_bits(seed ^ mix_bits(static_cast<uint64_t>(id)));
  }

  EMBERKV_SHARED EMBERKV_RARE float initial_value(Key id, uint32_t column) const {
    return initial(draw_bits(stream_of(id), column));
  }

  State* state;
  uint32_t dim;
  ElementType element_type;
  uint32_t shape;  // The lowest number of a table with the same dim and element type.
  uint64_t seed;
  uint64_t steps;
  InitialValues initial;
  Rule rule;
  Sketch sketch;
};

}  // namespace emberkv::detail
