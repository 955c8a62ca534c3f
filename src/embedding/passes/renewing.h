// Keeps ids from expiring that are in use, whether or not a step goes on to count their uses.
#pragma once

#include "src/embedding/passes/step.h"

namespace emberkv::detail {

/// A team's program for one slice. It gives the ids' rows the current epoch.
struct RenewAges : Step {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    if (!record.valid()) return;
    const Slice slice = batch_layout.slice(job);
    const TableTrainer& trainer = trainers[slice.table];
    Pool& pool = trainer.root->pool;
    const bool in_scores = scores_have_epochs(pool.policy);
    if ((only_frozen && !trainer.role.frozen) || (pool.epochs == nullptr && !in_scores)) return;

    // A score from before a load has the current epoch too, but is not among the late uses.
    const bool is_late = pool.calendar.awaits_epoch();
    const uint32_t fresh = record.fresh_capacity(job, *trainer.root);
    team.for_each(slice.size, [&](size_t i) {
      RowNumber row = record.rows[slice.first + i];
      if (row >= fresh) row = trainer.root->index.find(record.ids[slice.first + i]);
      if (row == kNoRow) return;
      const uint32_t no_uses = 0;
      if (in_scores && (is_late || epoch_of(peek(&pool.scores[row])) != pool.calendar.epoch)) {
        pool.record_use(row, {nullptr, &no_uses}, 0);
      } else if (pool.epochs != nullptr && peek(&pool.epochs[row]) != pool.calendar.use_epoch) {
        pool.record_epoch(row);  // Only once for a hot id, whose writes would queue up.
      }
    });
    team.finish([&] {
      if (in_scores && pool.undercuts_shortlist()) pool.shortlist.forget();
      pool.calendar.note_use(pool.policy);
    });
  }

  bool only_frozen;
};

}  // namespace emberkv::detail
