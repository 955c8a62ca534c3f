// The passes that set up, enlarge and empty a table's arrays. storage.h owns the memory.
#pragma once

#include "emberkv/detail/table/root.h"
#include "emberkv/options.h"
#include "src/rows/copy.h"
#include "src/table/storage/baseline.h"
#include "src/tiers/tiers.h"

namespace emberkv::detail::storage {

struct Begin {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    memset(static_cast<void*>(root), 0, sizeof(RootWithTiers));
    static_cast<RowLayout&>(root->rows) = layout;
    root->pool.policy = policy;
    root->pool.half_life = half_life;
    root->pool.clock = root->pool.calendar.noted_clock = 1;
    tiers_of(root).tick = 1;  // So that a mark of 0 holds nothing.
  }

  Root* root;
  RowLayout layout;
  Policy policy;
  uint64_t half_life;
};

struct EmptyBucket {
  EMBERKV_SHARED void operator()(size_t i) const { root->index.buckets[i] = {}; }

  Root* root;
};

struct ForgetRefusal {
  EMBERKV_SHARED void operator()(size_t slot) const { root->pool.refusals[slot] = 0; }

  Root* root;
};

struct ResetRow {
  EMBERKV_SHARED void operator()(size_t row) const {
    Pool& pool = root->pool;
    pool.reset(static_cast<RowNumber>(row));
    if (row < tiers_of(root).hbm_slot_count) tiers_of(root).hbm_slots[row].mark = 0;
    if (row != 0) return;
    pool.size = 0;
    pool.shortlist.forget();
    pool.ever_pinned = false;
  }

  Root* root;
};

/// Moves the list of slabs to where there is room for two more, and adds those that have places.
struct NewSlabs {
  EMBERKV_SHARED void install(Rows& rows) const {
    for (uint32_t c = 0; c < rows.slab_count; ++c) list[c] = rows.slabs[c];
    rows.slabs = list;
    if (in_hbm.places > 0) list[rows.slab_count++] = rows.direct = in_hbm;
    if (in_hbm.places > 0) ++rows.hbm_slabs;
    if (in_host.places > 0) list[rows.slab_count++] = in_host;
    if (in_host.places > 0) rows.direct.first_place = kNoRow;
  }

  Slab* list;
  Slab in_hbm;
  Slab in_host;
};

/// The arrays of a larger table. The old ones stay whole until Install has run.
struct Growth {
  Root* root;
  Index index;
  Pool pool;  // Only its arrays and their sizes.
  SavedRow* saved_rows;
  float* states_apart;
  NewSlabs slabs;
  RowLocation* locations;
  HbmSlot* hbm_slots;
  uint32_t hbm_slot_count;
  uint32_t first_new_row;  // The first of those that the new slabs hold.
};

struct CarryOver : Growth {
  EMBERKV_SHARED void operator()(size_t i) const {
    const auto row = static_cast<RowNumber>(i);
    const Pool& old = root->pool;
    if (locations != nullptr) carry_placement(row);
    if (saved_rows != nullptr) {
      saved_rows[row] = row < old.capacity ? root->baseline.saved_rows[row] : SavedRow::unused(row);
    }
    if (states_apart != nullptr) {
      const float* before = root->rows.states_apart;
      states_apart[row] = before != nullptr && row < old.capacity ? before[row] : 0;
    }
    if (row >= old.capacity) return pool.reset(row);
    pool.scores[row] = old.scores[row];
    pool.holds[row] = old.holds[row];
    pool.free_rows[row] = old.free_rows[row];
    if (pool.epochs != nullptr) pool.epochs[row] = old.epochs[row];
    if (!old.in_use(row)) return;
    pool.keys[row] = old.keys[row];
    link_row(index, old, old.keys[row], row);
  }

  EMBERKV_SHARED void carry_placement(RowNumber row) const {
    const bool had_tiers = root->rows.locations != nullptr;
    if (row < hbm_slot_count)
      hbm_slots[row] = had_tiers ? tiers_of(root).hbm_slots[row] : HbmSlot{row, 0};
    if (row >= first_new_row) {
      locations[row] = {slabs.in_hbm.first_place + (row - first_new_row), 0};
    } else {
      locations[row] = had_tiers ? root->rows.locations[row] : RowLocation{row, 0};
    }
  }
};

struct Install : Growth {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    slabs.install(root->rows);
    root->rows.locations = locations;
    root->rows.states_apart = states_apart;
    tiers_of(root).hbm_slots = hbm_slots;
    tiers_of(root).hbm_slot_count = hbm_slot_count;
    root->baseline.saved_rows = saved_rows;
    root->index = index;

    Pool& installed = root->pool;
    installed.keys = pool.keys;
    installed.scores = pool.scores;
    installed.holds = pool.holds;
    installed.free_rows = pool.free_rows;
    installed.epochs = pool.epochs;
    installed.capacity = pool.capacity;
    installed.refusals = pool.refusals;
    installed.refusal_slots = pool.refusal_slots;
  }
};

/// Plans the copy of each row into new memory, where its place is its number.
struct Relocate {
  EMBERKV_SHARED CopyJob operator()(size_t i) const {
    const auto row = static_cast<RowNumber>(i);
    if (!root->pool.in_use(row)) return {};
    std::byte* to =
        row < hbm_slots ? in_hbm + i * layout.stride : in_host + (i - hbm_slots) * layout.stride;
    return {to, root->rows.address(row)};
  }

  Root* root;
  RowLayout layout;
  std::byte* in_hbm;
  std::byte* in_host;
  uint32_t hbm_slots;
};

struct ZeroState {
  EMBERKV_SHARED CopyJob operator()(size_t row) const {
    std::byte* to = relocate(row).to;
    return {to != nullptr ? to + relocate.layout.state_offset : nullptr, nullptr};
  }

  Relocate relocate;
};

/// Leaves the table without slabs, until Install gives it new ones.
struct ForgetPlaces {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    root->rows = {layout, {}, nullptr, 0, 0, nullptr, nullptr};
    for (Spares& spares : tiers_of(root).spares) spares = {};
  }

  Root* root;
  RowLayout layout;
};

/// A longer list of spare places: the old ones, then those of a new slab.
struct MoreSpares {
  Root* root;
  PrefetchOwner owner;
  Spares spares;
  NewSlabs slabs;
};

struct ListSpare : MoreSpares {
  EMBERKV_SHARED void operator()(size_t i) const {
    const Spares& old = tiers_of(root).spares[owner];
    spares.places[i] = i < old.count
                           ? old.places[i]
                           : slabs.in_host.first_place + static_cast<uint32_t>(i - old.count);
  }
};

struct InstallSpares : MoreSpares {
  EMBERKV_SHARED void operator()(size_t /*once*/) const {
    slabs.install(root->rows);
    tiers_of(root).spares[owner] = spares;
  }
};

}  // namespace emberkv::detail::storage
