// The two sums of rows that training needs. A backend walks the rows in the way that suits it, and
// the objects that it is given say where they are and what becomes of each sum. Rows are cut into
// `pieces`, and the order of the additions depends on nothing but the arguments.
//
// sum_bags(shape, pooler) sums the *bags* of several *lists*. A bag is some consecutive items of
// its list, and each bag begins where the one before it ends. The pooler has:
//
//   open(l)                        The List, which has a member `bags`.
//   bag(list, b)                   The Bag. If it is broken, it and some neighbours sum to NaN.
//   find(list, b, i, factor, counts)
//                                  The Addend for item i. It may be called more than once, and
//                                  `counts` is kept only the first time.
//   load(row, piece), widen(raw)   Reading a piece is split in two, so that loads can overlap.
//   absent(list, i, piece)         Stands in for a null row.
//   store(list, b, piece, sums)
//   close(list, counts)            Called any number of times, with parts of the counts.
//
// sum_runs(shape, terms, sink, temporary) sums each *run* of consecutive *entries*. `terms` has:
//
//   entries()                      Those to sum, as a Run. Only the device need know them.
//   term(entry)                    Its Term.
//   load(term, piece), widen(term, raw)
//
// and `sink` has:
//
//   job(entry, term)               For a run's last entry. The sum is dropped if its `to` is null.
//   load(job, piece)               What the next two need besides the sum.
//   measure(job, piece, held, sums)
//   store(job, piece, held, sums, total)
//                                  `total` is the sum of all pieces' measures.
#pragma once

#include "src/backend/portable.h"

namespace emberkv::detail {

template <class T, int kCount>
struct Vector {
  T lanes[kCount];
};

/// Adding it changes no bit.
template <class Sum>
EMBERKV_SHARED constexpr Sum nothing() {
  return static_cast<Sum>(-0.0);
}

template <class Sums>
EMBERKV_SHARED Sums filled_with(float value) {
  Sums sums;
  for (float& lane : sums.lanes) lane = value;
  return sums;
}

template <int kWidth>
EMBERKV_SHARED void add_to(Vector<float, kWidth>& sums, const Vector<float, kWidth>& more,
                           float factor = 1) {
  for (int c = 0; c < kWidth; ++c) sums.lanes[c] += factor * more.lanes[c];
}

/// The sorted entries [begin, end).
struct Run {
  uint32_t begin;
  uint32_t end;
};

/// The items [begin, end), and a factor for them all.
struct Bag {
  EMBERKV_SHARED bool broken() const { return begin > end; }

  uint32_t begin;
  uint32_t end;
  float factor;
};

struct Addend {
  const std::byte* row;
  float factor;
};

/// What a pooler counts as it finds items.
using BagCounts = Vector<uint32_t, 3>;

/// The totals of all lists, which size the launch. With no pieces, items are only found.
struct BagShape {
  size_t lists;
  size_t bags;
  size_t items;
  uint32_t pieces;
};

/// An entry of a run. If its row is null, it adds nothing.
struct alignas(16) Term {
  const std::byte* row;
  float factor;
  uint32_t owner : 28;  // These two are for the terms and the sink.
  uint32_t format : 3;
  uint32_t ends_run : 1;
};

struct RunShape {
  size_t most_entries;
  uint32_t pieces;
};

/// Hands a run to its sink. sum_of(piece) is called twice for each piece, and each of the crew's
/// members must come here.
template <class Sink, class Crew, class SumOf>
EMBERKV_SHARED void finish_run(const Sink& sink, const typename Sink::Job& job, uint32_t pieces,
                               const Crew& crew, const SumOf& sum_of) {
  float measure = 0;
  for (uint32_t piece = crew.rank; piece < pieces; piece += crew.size) {
    measure += sink.measure(job, piece, sink.load(job, piece), sum_of(piece));
  }
  const float total = crew.sum(measure);
  for (uint32_t piece = crew.rank; piece < pieces; piece += crew.size) {
    sink.store(job, piece, sink.load(job, piece), sum_of(piece), total);
  }
}

}  // namespace emberkv::detail
