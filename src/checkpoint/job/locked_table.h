// The tables of a Subject, alike whether they belong to an Embeddings or not.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "src/checkpoint/job/lineage.h"
#include "src/sync/table_lock.h"

namespace emberkv::detail::checkpoint {

/// While it lives, no other save or load of the table runs, nor of another of its Embeddings. It
/// must stay on one thread.
struct LockedTable {
  bool has_store() const { return core.options().store != nullptr; }

  TableCore& core;
  std::unique_ptr<Snapshots> snapshots;
  TableSpec spec;  // Without a name. A table of an Embeddings, taken alone, has no state.
  std::uint64_t admission_counters;
  Lineage& lineage;
  std::shared_ptr<TableLock::Guard> guard;
  bool is_published = false;  // Then its lineage is the publication's, and it shows only rows.
};

/// Waits for the tables' checkpoint lock, and for their background saves. Throws Error inside
/// another save or load of them.
std::vector<LockedTable> lock_tables(const Subject& subject);

}  // namespace emberkv::detail::checkpoint
