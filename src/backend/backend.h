// What a backend supplies. The table's logic is written once, as templates over these.
//
// A *queue* runs passes one after another: on a stream, or at once on a pool of threads.
//
//   for_each(extent, body)             body(i) for every i, in any order.
//   count(extent, test, tally)         The same, counting how often test(i) holds.
//   move_rows(extent, pieces, plan, update, tally)
//                                      The row mover. plan(i) gives an Update::Job, which is
//                                      skipped if its `to` is null. For each of a job's pieces it
//                                      runs update.store(job, piece, update.load(job, piece)).
//   work_on_rows(extent, pieces, plan, task)
//                                      The same for work that sees a row whole: task(job,
//                                      lane_group). Each of lane_group.size members runs it, with
//                                      its own lane_group.rank; lane_group.sum(x) gives each of
//                                      them the total of their numbers.
//   sort(keys, positions, n, stability, temporary)
//                                      The keys have 32 or 64 bits.
//   scan(flags, sums, n, temporary)    Inclusive sums.
//   select(flags, indices, count, n, temporary)
//                                      The indices of the flags that are set, in order.
//   sum_bags, sum_runs                 See sums.h.
//   run_teams(jobs, work, program)     program(team, job) for each job, side by side if it can.
//                                      `work` is about how many threads they all can use. Each gets
//                                      its share by program.work_before(job), which rises from 0.
//   side_by_side(slight, heavy)        Calls each with a queue, and may overlap their passes.
//                                      `slight` leaves most of a GPU idle, and runs no team.
//   wait()                             Blocks the host until the passes so far have run.
//   copy_and_wait(to, from, bytes)     Between the host and the device, after the passes so far.
//
// A body, test or plan may have a member prefetch(i), which the CPU calls a little ahead of item i.
//
// A *team* runs passes whose sizes and order depend on data that only the device has seen, such as
// how many keys are new. On a GPU every thread runs the whole program, so what lies between passes
// must only compute; it may read from memory only what no pass of the program has written.
//
//   kRowThreads                        How many neighbouring items should share the work on a row.
//   for_each(n, body)
//   sum(n, value)                      Calls value(i) once for every i, and returns the total.
//   scan(n, value, visit)              visit(i, value(i), sum of the values before i) wherever
//                                      value(i) is not 0; returns the total. It may call value(i)
//                                      several times.
//   histogram(n, bin)                  Returns kBins counts; a bin of kNoBin counts nowhere.
//   table(n, value)                    Returns value(0) to value(n - 1), for n up to kBins, so that
//                                      not every thread computes them. It is no pass.
//   sort(keys, first, n, bits, to, spare, meet)
//                                      A stable sort of 32-bit keys that have this many bits. It
//                                      pairs them with positions that count up from `first`, and
//                                      calls meet(key) at least once for each distinct key.
//   sort_pairs(pairs, spare, n, bits)  The same for keys that have their positions already. It
//                                      returns whichever of the two arrays has the result.
//   finish(body)                       Runs body() once, as the program's last step. Unless a pass
//                                      came first, others may not have begun the program by then.
#pragma once

#include "emberkv/detail/backend/passes.h"
#include "src/backend/arena.h"
#include "src/backend/sums.h"

namespace emberkv::detail {

/// Scratch for a sort, scan or select. The queue says how much each needs.
struct Temporary {
  static Temporary take(Arena& arena, size_t bytes) {
    return {arena.take<std::byte>(bytes), bytes};
  }

  std::byte* memory = nullptr;
  size_t bytes = 0;
};

template <class K>
struct Pairs {
  EMBERKV_SHARED Pairs from(size_t first) const { return {keys + first, positions + first}; }

  K* keys;
  uint32_t* positions;
};

/// For a team's sort.
struct MeetNothing {
  EMBERKV_SHARED void operator()(uint32_t /*key*/) const {}
};

enum class Stability { kAnyOrder, kStable };

/// What a call may overlap. A backend sees only kRead and kWrite.
enum class Access {
  kRead,       // Other reads, and saves.
  kReadAlone,  // Only saves: it changes nothing that they see, but borrows the table's scratch.
  kSave,       // All but writes. It is a read that may last long, and has its own scratch.
  kWrite,      // Nothing.
  kFetch,      // Nothing. It is a read that may move keys between the table and its store.
};

constexpr bool overlaps_nothing(Access access) {
  return access == Access::kFetch || access == Access::kWrite;
}

inline constexpr uint32_t kBins = 256;
inline constexpr uint32_t kNoBin = kBins;

/// A body for for_each that sets every element of an array to one value.
template <class T>
struct Fill {
  EMBERKV_SHARED void operator()(size_t i) const { array[i] = value; }

  T* array;
  T value;
};

template <class Queue, class T>
void fill(const Queue& queue, T* array, size_t n, T value) {
  queue.for_each(n, Fill<T>{array, value});
}

/// Waits for the passes so far, and copies a value to the host.
template <class Queue, class T>
T fetch(const Queue& queue, const T* value) {
  T copy;
  queue.copy_and_wait(&copy, value, sizeof(T));
  return copy;
}

template <class Program>
struct OnlyJob {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t /*job*/) const {
    program(team);
  }
  EMBERKV_SHARED static uint64_t work_before(size_t job) { return job; }

  Program program;
};

template <class Queue, class Program>
void run_team(const Queue& queue, size_t work, const Program& program) {
  queue.run_teams(1, work, OnlyJob<Program>{program});
}

}  // namespace emberkv::detail
