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

inline void prefetch_row(const std::byte* row, size_t bytes) {
  if (row == nullptr) return;
  for (size_t at = 0; at < std::min<size_t>(bytes, 512); at += 64) prefetch_line(row + at);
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
      add_window();
      if (first_piece_ == 0) pooler_.close(list_, counts);
      first_piece_ += kStrip;
    } while (first_piece_ < pieces);
  }

 private:
  struct Item {
    Addend addend;
    uint32_t number;
    uint32_t bag;
    bool ends_bag;
  };

  void take_bag(uint32_t b, BagCounts& counts) {
    const Bag bag = pooler_.bag(list_, b);
    if (bag.broken() || bag.begin == bag.end) {
      const auto fill = filled_with<Sums>(bag.broken() ? NAN : 0);
      for (uint32_t p = 0; p < strip_; ++p)
        pooler_.store(pooler_.output(list_), b, first_piece_ + p, fill);
    }
    for (uint32_t i = bag.begin; i < bag.end; ++i) {
      if (i + kWindow < list_.items) pooler_.prefetch(list_, i + kWindow);
      const Addend addend = pooler_.find(list_, b, i, bag.factor, counts);
      prefetch_row(addend.row, strip_ * sizeof(typename Pooler::Raw));
      window_[waiting_++] = {addend, i, b, i + 1 == bag.end};
      if (waiting_ == kWindow) add_window();
    }
  }

  void add_window() {
    for (uint32_t w = 0; w < waiting_; ++w) {
      const Item item = window_[w];
      const auto [row, factor] = item.addend;
      if (row != nullptr) {
        add(item, factor,
            [&, row = row](uint32_t p) { return pooler_.widen(pooler_.load(row, p)); });
      } else {
        add(item, factor, [&](uint32_t p) { return pooler_.absent(list_, item.number, p); });
      }
    }
    waiting_ = 0;
  }

  template <class ValueOf>
  void add(const Item& item, float factor, const ValueOf& value_of) {
    const uint32_t first = first_piece_;
    const uint32_t strip = strip_;
    if (!in_bag_) std::fill_n(sums_.begin(), strip, filled_with<Sums>(nothing<float>()));
    for (uint32_t p = 0; p < strip; ++p) add_to(sums_[p], value_of(first + p), factor);
    in_bag_ = !item.ends_bag;
    if (in_bag_) return;
    for (uint32_t p = 0; p < strip; ++p)
      pooler_.store(pooler_.output(list_), item.bag, first + p, sums_[p]);
  }

  const Pooler& pooler_;
  typename Pooler::List list_;
  uint32_t first_piece_ = 0;
  uint32_t strip_ = 0;
  uint32_t waiting_ = 0;
  bool in_bag_ = false;
  std::array<Item, kWindow> window_;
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
    while (entry < all.end && !terms.begins_run(terms.section_at(entry), entry)) ++entry;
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
