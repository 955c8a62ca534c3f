// Tells the host which tables of a call lack some of its ids, and so may need their stores.
#pragma once

#include "src/embedding/passes/step.h"

namespace emberkv::detail {

struct SlicePresence {
  Slice slice;
  bool lacks_ids;  // Other than the padding.
};

/// A team's program for one slice. What the forward found spares it most probes.
struct CheckPresence : Step {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    if (!record.valid()) return team.finish([&] { presence[job] = {}; });
    const Slice slice = batch_layout.slice(job);
    const TableTrainer& trainer = trainers[slice.table];
    const bool fresh = record.fresh_capacity(job, *trainer.root) > 0;
    const bool has_all = fresh && record.noted_misses(job) == 0;
    const uint64_t absent = has_all ? 0 : team.sum(slice.size, [&](size_t i) -> uint64_t {
      if (fresh && record.rows[slice.first + i] != kNoRow) return 0;
      const Key id = record.ids[slice.first + i];
      return trainer.padding.is(id) || trainer.root->index.find(id) != kNoRow ? 0 : 1;
    });
    team.finish([&] { presence[job] = {slice, absent > 0}; });
  }

  SlicePresence* presence;  // By slice.
};

}  // namespace emberkv::detail
