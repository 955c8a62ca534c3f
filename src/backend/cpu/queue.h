// The CPU's queue: every pass has finished when its call returns. See backend.h.
#pragma once

#include "emberkv/detail/backend/cpu_passes.h"
#include "src/backend/backend.h"
#include "src/backend/cpu/sums.h"
#include "src/backend/cpu/team.h"

namespace emberkv::detail {

class CpuQueue : public CpuPasses {
 public:
  using CpuPasses::CpuPasses;

  /// Enough for a sort, scan or select of up to n items.
  static size_t temporary_bytes(size_t n);
  static size_t select_bytes(size_t /*n*/) { return 0; }

  template <class K>
  void sort(K* keys, uint32_t* positions, size_t n, Stability stability, Temporary temporary) const;
  void scan(const uint8_t* flags, uint32_t* sums, size_t n, Temporary temporary) const;
  void select(const uint8_t* flags, uint32_t* indices, uint32_t* count, size_t n,
              Temporary temporary) const;

  template <class Pooler>
  void sum_bags(const BagShape& shape, const Pooler& pooler) const {
    cpu::sum_bags(*threads_, shape, pooler);
  }

  static size_t sum_runs_bytes(const RunShape& shape, size_t piece_bytes) {
    return std::min(shape.most_entries, ThreadPool::kMaxParts) *
           cpu::sum_bytes(shape.pieces * piece_bytes);
  }

  template <class Terms, class Sink>
  void sum_runs(const RunShape& shape, const Terms& terms, const Sink& sink,
                Temporary temporary) const {
    cpu::sum_runs(*threads_, shape.pieces, terms, sink, temporary);
  }

  template <class Program>
  void run_teams(size_t jobs, size_t /*work*/, const Program& program) const {
    CpuTeam team(threads_);
    for (size_t job = 0; job < jobs; ++job) program(team, job);
  }

  template <class Slight, class Heavy>
  void side_by_side(const Slight& slight, const Heavy& heavy) const {
    slight(*this);
    heavy(*this);
  }

  static void wait() {}

  static void copy_and_wait(void* to, const void* from, size_t bytes) {
    std::memcpy(to, from, bytes);
  }
};

}  // namespace emberkv::detail
