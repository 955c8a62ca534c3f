// Tells which items of each section differ from an empty table, or from the baseline.
#pragma once

#include "emberkv/detail/table/root.h"
#include "src/batch/share_hash.h"
#include "src/checkpoint/snapshot/snapshot.h"
#include "src/rows/copy.h"
#include "src/table/storage/baseline.h"

namespace emberkv::detail {

inline constexpr uint32_t kBlockWords = kBlockCounters / 2;
inline constexpr size_t kBlockBytes = kBlockWords * sizeof(uint32_t);

/// A fingerprint is the sum of these. As mix_bits is one to one, a change to a single word always
/// shows, and any other is missed once in 2^64 times.
EMBERKV_SHARED inline uint64_t print_of(uint64_t word, uint64_t place) {
  return mix_bits(word + mix_bits(place + 1));
}

/// It is 0 for a block of zeros, so a new baseline is all zeros.
EMBERKV_SHARED inline uint64_t print_of_block(const Training& training, size_t block) {
  uint64_t print = 0;
  for (uint32_t w = 0; w < kBlockWords; ++w) {
    const uint32_t word = training.admission_words[block * kBlockWords + w];
    if (word != 0) print += print_of(word, w);
  }
  return print;
}

/// A table and one of its baselines: its own, or else a RowBaseline.
struct Compared {
  EMBERKV_SHARED bool only_rows() const { return published != nullptr; }

  EMBERKV_SHARED SavedRow& saved_row(RowNumber row) const {
    return (only_rows() ? published : root->baseline.saved_rows)[row];
  }

  Root* root;
  SavedRow* published;
};

struct ExtendBaseline {
  EMBERKV_SHARED void operator()(size_t row) const {
    to[row] = row < old_capacity ? from[row] : SavedRow::unused(static_cast<RowNumber>(row));
  }

  const SavedRow* from;
  size_t old_capacity;
  SavedRow* to;
};

enum class Comparison {
  kFindChanges,  ///< Sets each saved row's `changed`.
  kAcceptFound,  ///< Brings the baseline up to date, trusting `changed`.
  kAcceptAll,
};

/// The plan and the task that go through the rows, a Word at a time.
template <class Word>
struct CompareRows : Compared {
  struct Job {
    std::byte* to;
    RowNumber row;
  };

  EMBERKV_SHARED Job operator()(size_t i) const {
    const auto row = static_cast<RowNumber>(i);
    const Pool& pool = root->pool;
    SavedRow& saved = saved_row(row);
    const bool in_use = pool.in_use(row);
    bool wanted = in_use;
    if (comparison == Comparison::kFindChanges) {
      const Score score = halved(saved.score, pool.halvings - root->baseline.halvings);
      const bool rescored = !only_rows() && score != pool.scores[row];
      saved.changed = in_use && (!saved.in_use || saved.key != pool.keys[row] || rescored);
      wanted = in_use && !saved.changed;
    } else {
      if (comparison == Comparison::kAcceptFound) wanted = saved.changed;
      saved.in_use = in_use;
      saved.key = in_use ? pool.keys[row] : 0;
      saved.score = pool.scores[row];
      saved.free_row = row >= pool.size ? pool.free_rows[row] : kNoRow;
    }
    return {wanted ? root->rows.address(row) : nullptr, row};
  }

  template <class LaneGroup>
  EMBERKV_SHARED void operator()(const Job& job, const LaneGroup& lane_group) const {
    const auto print_part = [&](const std::byte* part, uint32_t size, size_t first_place) {
      uint64_t print = 0;
      for (size_t w = lane_group.rank; w < size / sizeof(Word); w += lane_group.size) {
        print += print_of(load_piece<Word>(part, w), first_place + w);
      }
      return print;
    };
    const Rows& rows = root->rows;
    const uint64_t bytes =
        lane_group.sum(print_part(job.to, rows.row_bytes, 0) +
                       print_part(rows.state_of(job.row, job.to),
                                  only_rows() ? 0 : rows.state_bytes, rows.row_bytes));
    if (lane_group.rank != 0) return;
    const Pool& pool = root->pool;
    const uint64_t epoch = pool.epochs != nullptr ? pool.epochs[job.row] : 0;
    const uint64_t print =
        bytes + print_of(only_rows() ? 0 : epoch << 32 | pool.holds[job.row], kNoRow);
    SavedRow& saved = saved_row(job.row);
    if (comparison == Comparison::kFindChanges) {
      saved.changed = print != saved.fingerprint;
    } else {
      saved.fingerprint = print;
    }
  }

  Comparison comparison;
};

template <class Queue>
void compare_rows(const Queue& queue, Compared compared, size_t capacity, const RowLayout& layout,
                  Comparison comparison) {
  const auto compare_as = [&](auto word) {
    const CompareRows<decltype(word)> pass{compared, comparison};
    queue.work_on_rows(capacity, layout.row_bytes / sizeof(word), pass, pass);
  };
  const uint32_t sizes = layout.row_bytes | layout.state_bytes;
  if (sizes % sizeof(uint64_t) == 0) return compare_as(uint64_t{});
  if (sizes % sizeof(uint32_t) == 0) return compare_as(uint32_t{});
  compare_as(uint8_t{});
}

/// Sets what is left of the baseline once the rows are compared. It runs even if there is no block.
struct AcceptTheRest {
  EMBERKV_SHARED void operator()(size_t block) const {
    if (block == 0) root->baseline.halvings = root->pool.halvings;
    if (training.admission_baseline == nullptr) return;
    training.admission_baseline[block] = print_of_block(training, block);
  }

  Root* root;
  Training training;
};

/// Whether a query takes the item with a given row, block or slot number.
struct IsWanted : Compared {
  EMBERKV_SHARED bool operator()(size_t i) const {
    const bool delta = query.since == Since::kBaseline;
    if (query.section == Section::kAdmission) {
      return print_of_block(training, i) != (delta ? training.admission_baseline[i] : 0);
    }
    const auto row = static_cast<RowNumber>(i);
    const Pool& pool = root->pool;
    if (query.section == Section::kRefusals) return pool.refusals[i] != 0;
    if (query.section == Section::kFreeRows) return row >= pool.size && row < free_end;
    if (query.section == Section::kEntries) {
      return (delta ? saved_row(row).changed : pool.in_use(row)) && in_range(pool.keys[row]);
    }
    if (!delta) return false;
    const SavedRow& saved = saved_row(row);
    if (!saved.in_use || (pool.in_use(row) && pool.keys[row] == saved.key)) return false;
    return query.section == Section::kVacated ||
           (in_range(saved.key) && root->index.find(saved.key) == kNoRow);
  }

  EMBERKV_SHARED bool in_range(Key key) const {
    const uint32_t hash = share_hash(key);
    return hash >= query.first_hash && hash <= query.last_hash;
  }

  Training training;
  Query query;
  uint32_t free_end = 0;
};

/// Finds how far down the free stack has changed.
struct FindFreeEnd {
  EMBERKV_SHARED bool changed(size_t i) const {
    const Pool& pool = root->pool;
    if (i < pool.size || i >= pool.capacity) return false;
    return pool.free_rows[i] !=
           (since == Since::kBaseline ? root->baseline.saved_rows[i].free_row : i);
  }

  EMBERKV_SHARED void operator()(size_t i) const {
    if (changed(i) && !changed(i + 1)) atomic_max(end, static_cast<uint32_t>(i + 1));
  }

  const Root* root;
  Since since;
  uint32_t* end;
};

}  // namespace emberkv::detail
