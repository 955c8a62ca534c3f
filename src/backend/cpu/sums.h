// The CPU's sums of rows: see backend/sums.h. One thread adds up a whole bag or run, in order.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "emberkv/detail/backend/cpu_passes.h"
#include "src/backend/backend.h"
#include "src/backend/sums.h"

namespace emberkv::detail::cpu {

/// This many rows are found, and their loads begun, before the first is added.
inline constexpr uint32_t kWindow = 32;

/// The sums of this many pieces fit on the stack. Wider rows take several rounds.
inline constexpr uint32_t kStrip = 128;

/// The processor finds the rest of a longer row by itself.
inline constexpr size_t kPrefetchedBytes = 512;

inline void prefetch_row(const std::byte* row, size_t bytes) {
  if (row == nullptr) return;
  for (size_t at = 0; at < std::min(bytes, kPrefetchedBytes); at += 64) prefetch_line(row + at);
}

template <class Pooler>
class BagSummer {
  using Sums = typename Pooler::Sums;

 public:
  BagSummer(const Pooler& pooler, size_t list) : pooler_(pooler) {
    pooler.open_bags(list, list_);
    pooler.open_rows(list, list_);
  }

  /// Sums one of `parts` equal shares of the list's bags.
  void sum_share(size_t part, size_t parts, uint32_t pieces) {
    const auto begin = static_cast<uint32_t>(list_.bags * part / parts);
    const auto end = static_cast<uint32_t>(list_.bags * (part + 1) / parts);
    first_piece_ = 0;
    do {
      strip_ = std::min(kStrip, pieces - first_piece_);
      BagCounts counts{};
      for (uint32_t b = begin; b < end; ++b) take_bag(b, counts);
      while (added_ != found_) add_run();
      if (first_piece_ == 0) pooler_.close(list_, counts);
      first_piece_ += kStrip;
    } while (first_piece_ < pieces);
  }

 private:
  static constexpr uint32_t kRing = 2 * kWindow;
  static constexpr uint32_t kTile = 128 / sizeof(Sums);  // So many pieces fit in registers.

  struct Item {
    Addend addend;
    uint32_t number;
    uint32_t bag;
    bool ends_bag;
  };

  [[gnu::flatten]] void take_bag(uint32_t b, BagCounts& counts) {
    const Bag bag = pooler_.bag(list_, b);
    if (bag.broken() || bag.begin == bag.end) {
      const auto fill = filled_with<Sums>(bag.broken() ? NAN : 0);
      for (uint32_t p = 0; p < strip_; ++p)
        pooler_.store(pooler_.output(list_), b, first_piece_ + p, fill);
    }
    for (uint32_t i = bag.begin; i < bag.end; ++i) {
      const Addend addend = pooler_.find(list_, b, i, bag.factor, counts);
      ring_[found_++ % kRing] = {addend, i, b, i + 1 == bag.end};
      if (found_ % kWindow == 0) end_window(i + 1);
    }
  }

  /// A prefetch that misses the TLB stalls what follows it. So each kind has a short loop of its
  /// own, in which many of those misses overlap.
  [[gnu::noinline, gnu::flatten]] void end_window(uint32_t next_item) {
    const uint32_t end = lesser(list_.items, next_item + 2 * kWindow);
    for (uint32_t i = next_item + kWindow; i < end; ++i) pooler_.prefetch(list_, i);
    const size_t bytes = std::min(strip_ * sizeof(typename Pooler::Raw), kPrefetchedBytes);
    for (size_t at = 0; at < bytes; at += 64) {
      for (uint32_t i = found_ - kWindow; i != found_; ++i) {
        if (const std::byte* row = ring_[i % kRing].addend.row) prefetch_line(row + at);
      }
    }
    while (found_ - added_ > kWindow) add_run();
  }

  /// Adds the oldest items, as far as they are of one bag.
  [[gnu::noinline]] void add_run() {
    Range run{added_, added_};
    bool lacks_rows = false;
    const Item* last = nullptr;
    do {
      last = &ring_[run.end++ % kRing];
      lacks_rows |= last->addend.row == nullptr;
    } while (!last->ends_bag && run.end - run.begin < kWindow);

    uint32_t p = 0;
    for (; !lacks_rows && p + kTile <= strip_; p += kTile) add_pieces<kTile>(run, *last, p);
    for (; p < strip_; ++p) add_pieces<1>(run, *last, p);
    in_bag_ = !last->ends_bag;
    added_ = run.end;
  }

  template <uint32_t kCount>
  void add_pieces(Range run, const Item& last, uint32_t in_strip) {
    const uint32_t first = first_piece_ + in_strip;
    Sums sums[kCount];
    for (uint32_t p = 0; p < kCount; ++p) {
      sums[p] = in_bag_ ? sums_[in_strip + p] : filled_with<Sums>(nothing<float>());
    }
    for (uint32_t i = run.begin; i != run.end; ++i) {
      const Item& item = ring_[i % kRing];
      const auto [row, factor] = item.addend;
      if (kCount == 1 && row == nullptr) {
        add_to(sums[0], pooler_.absent(list_, item.number, first), factor);
        continue;
      }
      for (uint32_t p = 0; p < kCount; ++p) {
        add_to(sums[p], pooler_.widen(pooler_.load(row, first + p)), factor);
      }
    }
    if (!last.ends_bag) {
      std::copy_n(sums, kCount, &sums_[in_strip]);
      return;
    }
    const auto output = pooler_.output(list_);
    const uint32_t bag = last.bag;
    for (uint32_t p = 0; p < kCount; ++p) pooler_.store(output, bag, first + p, sums[p]);
  }

  const Pooler& pooler_;
  typename Pooler::List list_;
  uint32_t first_piece_ = 0;
  uint32_t strip_ = 0;
  uint32_t found_ = 0;
  uint32_t added_ = 0;
  bool in_bag_ = false;
  std::array<Item, kRing> ring_;
  std::array<Sums, kStrip> sums_;
};

template <class Pooler>
void sum_bags(ThreadPool& threads, const BagShape& shape, const Pooler& pooler) {
  const size_t parts = threads.parts(shape.items, shape.pieces * sizeof(typename Pooler::Raw));
  threads.split(parts, parts, [&](size_t part, size_t /*begin*/, size_t /*end*/) {
    for (size_t list = 0; list < shape.lists; ++list) {
      BagSummer(pooler, list).sum_share(part, parts, shape.pieces);
    }
  });
}

/// Sums whole runs, among the entries before `end`. `sums` has room for one.
template <class Terms, class Sink>
void sum_share(Range share, uint32_t end, uint32_t pieces, const Terms& terms, const Sink& sink,
               typename Terms::Sums* sums) {
  using Sums = typename Terms::Sums;
  std::array<Term, kWindow> window;
  std::array<typename Sink::Job, kWindow> jobs;
  EntryPlanner planner(terms, sink);
  const float scale = terms.scale();
  bool in_run = false;
  for (uint32_t first = share.begin; first < share.end; first += kWindow) {
    const uint32_t count = std::min(kWindow, share.end - first);
    for (uint32_t w = 0; w < count; ++w) {
      planner.plan(first + w, terms.fetch(first + w, end), window[w], jobs[w]);
      prefetch_row(window[w].row, pieces * sizeof(Sums));
      prefetch_row(jobs[w].to, pieces * sizeof(Sums));
    }
    for (uint32_t w = 0; w < count; ++w) {
      const Term term = window[w];
      if (!in_run) std::fill_n(sums, pieces, filled_with<Sums>(nothing<float>()));
      for (uint32_t p = 0; p < pieces; ++p) {
        add_to(sums[p], terms.widen(term, terms.load(term, p)), term.factor);
      }
      in_run = !term.ends_run();
      if (in_run || jobs[w].to == nullptr) continue;
      finish_run(sink, jobs[w], pieces, CpuLaneGroup{},
                 [&](uint32_t p) { return scaled(sums[p], scale); });
    }
  }
}

/// Whole cache lines, so that threads share none.
inline size_t sum_bytes(size_t row_bytes) { return divide_up(row_bytes, 64) * 64; }

template <class Terms, class Sink>
void sum_runs(ThreadPool& threads, uint32_t pieces, const Terms& terms, const Sink& sink,
              Temporary temporary) {
  using Sums = typename Terms::Sums;
  const Range all = terms.entries();
  const auto next_start = [&](size_t offset) {
    auto entry = static_cast<uint32_t>(all.begin + offset);
    while (entry < all.end && terms.continues_run(terms.section_at(entry), entry, 1)) ++entry;
    return entry;
  };
  const size_t n = all.end - all.begin;
  const size_t bytes = sum_bytes(pieces * sizeof(Sums));
  const size_t parts = std::min(threads.parts(n, bytes), temporary.bytes / bytes);
  if (n == 0) return;
  threads.split(n, parts, [&](size_t part, size_t begin, size_t end) {
    sum_share({next_start(begin), next_start(end)}, all.end, pieces, terms, sink,
              reinterpret_cast<Sums*>(temporary.memory + part * bytes));
  });
}

}  // namespace emberkv::detail::cpu
