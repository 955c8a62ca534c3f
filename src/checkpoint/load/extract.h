// The chunks and numbers that one Choice takes from a checkpoint.
#pragma once

#include <cstdint>
#include <vector>

#include "src/checkpoint/format/folder.h"
#include "src/checkpoint/job/lineage.h"
#include "src/checkpoint/load/chunk_reader.h"

namespace emberkv::detail::checkpoint {

class Extract {
 public:
  /// The manifest must outlive it.
  Extract(const Manifest& manifest, const Choice& choice);

  const Choice& choice() const { return choice_; }
  const SavedTable& table() const { return *table_; }

  /// Those that may have keys of the share. There is at least one.
  const std::vector<const Part*>& parts() const { return parts_; }

  /// The part that is the share, no more and no less, if there is one.
  const Part* whole_part() const;

  /// The first part's, but the clock and all else that only grows is the greatest of any.
  TableCounters counters() const;

  Fetches fetches(Section section) const;

 private:
  Choice choice_;
  const SavedTable* table_;
  std::vector<const Part*> parts_;
};

/// Reads and verifies the chunks without a table, and calls visit(fetch, columns) for each.
template <class Visit>
void for_each_chunk(const Opened& opened, const Fetches& fetches, ProgressMeter& meter,
                    const Visit& visit) {
  check_sizes(opened.data(), fetches);
  const Staging staging = staging_for(fetches);
  ChunkReader reader(opened.data(), fetches, staging);
  for (const Fetch& fetch : fetches) {
    const Columns columns = reader.next();
    visit(fetch, columns);
    meter.add(fetch.bytes());
  }
}

/// For a single table. Throws InvalidArgument if the share is none.
Choice choice_of(const Opened& opened, const LoadOptions& options);
void check_share(const Share& share);

}  // namespace emberkv::detail::checkpoint
