// One table's side of a load.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "src/checkpoint/job/locked_table.h"
#include "src/checkpoint/load/extract.h"
#include "src/checkpoint/load/key_counter.h"

namespace emberkv::detail::checkpoint {

/// Call the steps in the order in which they stand here.
class Target {
 public:
  Target(const Opened& opened, LockedTable& locked, const Choice& choice,
         const LoadOptions& options);

  /// In order. It reads the small sections that it has no use for too, so that damage shows early.
  const Fetches& fetches() const { return fetches_; }

  // These change no key. Each throws if the load cannot go ahead.

  /// Does what needs no look at the table's own keys.
  void plan(const Staging& staging, ProgressMeter& meter);

  /// Keeps everyone else from the table until this object's end.
  void hold(const Staging& staging, ProgressMeter& meter);
  void reserve();

  // From here on, the table is being changed.

  void begin();
  void apply(const Fetch& fetch, const Columns& columns, const Staging& staging);

  /// `whole` says whether the same kind of tables is loaded as was saved, and as many.
  void finish(bool whole, bool trains);

 private:
  bool is_delta() const { return opened_.manifest().link.is_delta(); }
  bool replaces() const { return !is_delta() && !options_.merge; }
  bool restores_by_row() const;
  bool takes_admission(const Part& part) const;
  void find_room(KeyCounter key_counter, std::uint64_t size, std::uint64_t capacity);
  TableCounters counters_after() const;
  void store(const Layout& layout, Columns columns, const Staging& staging);

  const Opened& opened_;
  LockedTable& locked_;
  const LoadOptions& options_;
  Extract extract_;
  bool by_row_;
  Fetches fetches_;

  std::uint64_t rows_needed_ = 0;
  std::optional<RankCutoff> cutoff_;
  TableCounters before_;
  bool strayed_ = false;
  std::uint64_t free_position_ = 0;
  std::unique_ptr<SnapshotWriter> writer_;
};

}  // namespace emberkv::detail::checkpoint
