// The two sums of rows that training needs. A backend walks the rows in the way that suits it, and
// the objects that it is given say where they are and what becomes of each sum. Rows are cut into
// `pieces`, and the order of the additions depends on nothing but the arguments. For a run it does
// not depend on where the run lies, so training gives the same bits whichever rows the ids have.
//
// sum_bags(shape, pooler) sums the *bags* of several *lists*. A bag is some consecutive items of
// its list, and each bag begins where the one before it ends. The pooler has:
//
//   open_bags(l, list), open_rows(l, list)
//                                  Each fills in a part of the List, and they may do so at once.
//                                  The first counts its `bags` and `items`.
//   guess_items(l, b)              An address worth fetching for a bag, which need not exist.
//   bag(list, b)                   The Bag. If it is broken, it and some neighbours sum to NaN.
//   find(list, b, i, factor, counts)
//                                  The Addend for item i. It may be called more than once, and
//                                  `counts` is kept only the first time.
//   needs_bags(list)               If not, find() may be given any bag of the list.
//   prefetch(list, i)              Of an item that exists, a little before it is found.
//   load(row, piece), widen(raw)   Reading a piece is split in two, so that loads can overlap.
//   absent(list, i, piece)         Stands in for a null row, widened.
//   store(output(list), b, piece, sums)
//   close(list, counts)            Called any number of times, with parts of the counts.
//
// sum_runs(shape, terms, sink, temporary) sums each *run* of consecutive *entries*. `terms` has:
//
//   entries()                      Those to sum, as a Range. Only the device need know them.
//   scale()                        A factor for every sum.
//   section_at(entry)              What some consecutive entries share, up to its member `end`.
//   fetch(entry, end of entries)   The loads that need no section, so that many can be in flight.
//   term(section, entry, fetched)  Its Term.
//   continues_run(section, entry, n)
//                                  Whether the n entries before this one are of its run.
//   load(term, piece), widen(term, raw)
//
// and `sink` has:
//
//   open(section)                  What the jobs of a section share.
//   job(opened, entry)             For a run's last entry. The sum is dropped if its `to` is null.
//   load(job, piece)               What the next two need besides the sum.
//   measure(job, piece, held, sums)
//   store(job, piece, held, sums, total)
//                                  `total` is the sum of all pieces' measures.
//
// For a GPU, the sink says how many entries to have kInFlight, and both say how many kMoreRegisters
// they need than the simplest. A sink that kChangesTables gets fetch_ahead(job) well before its
// loads, if it `fetches_ahead`.
#pragma once

#include "emberkv/detail/backend/passes.h"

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

template <int kWidth>
EMBERKV_SHARED Vector<float, kWidth> scaled(Vector<float, kWidth> sums, float factor) {
  for (float& lane : sums.lanes) lane *= factor;
  return sums;
}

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

/// An entry of a run. Its row can be read even if the run's sum is dropped.
struct alignas(16) Term {
  static constexpr uint32_t kEndsRun = 1U << 31;
  static constexpr uint32_t kIsDropped = 1U << 30;  // With the whole of its run.

  EMBERKV_SHARED bool ends_run() const { return (tag & kEndsRun) != 0; }

  const std::byte* row;
  float factor;
  uint32_t tag;  // Its other bits are for the terms.
};

struct RunShape {
  size_t most_entries;
  uint32_t pieces;

  /// The temporary is as a call on the same terms left it, whose sink and scale may have differed.
  bool summed_before = false;
};

/// Gives entries, in rising order, their Terms and Jobs.
template <class Terms, class Sink>
class EntryPlanner {
 public:
  EMBERKV_SHARED EntryPlanner(const Terms& terms, const Sink& sink) : terms_(terms), sink_(sink) {}

  EMBERKV_SHARED void seek(uint32_t entry) {
    if (entry < section_.end) return;
    section_ = terms_.section_at(entry);
    opened_ = sink_.open(section_);
  }

  EMBERKV_SHARED void plan(uint32_t entry, const typename Terms::Fetched& fetched, Term& term,
                           typename Sink::Job& job) {
    seek(entry);
    const Term own = terms_.term(section_, entry, fetched);
    const bool has_job = (own.tag & (Term::kEndsRun | Term::kIsDropped)) == Term::kEndsRun;
    job = has_job ? sink_.job(opened_, entry) : typename Sink::Job{};
    term = own;
  }

  /// For an entry of the latest section.
  EMBERKV_SHARED bool continues_run(uint32_t entry, uint32_t n) const {
    return terms_.continues_run(section_, entry, n);
  }

 private:
  const Terms& terms_;
  const Sink& sink_;
  typename Terms::Section section_{};
  typename Sink::Opened opened_{};
};

/// Hands a run to its sink. sum_of(piece) is called twice for each piece, and each of the lane
/// group's members must come here.
template <class Sink, class LaneGroup, class SumOf>
EMBERKV_SHARED void finish_run(const Sink& sink, const typename Sink::Job& job, uint32_t pieces,
                               const LaneGroup& lane_group, const SumOf& sum_of) {
  float measure = 0;
  for (uint32_t piece = lane_group.rank; piece < pieces; piece += lane_group.size) {
    measure += sink.measure(job, piece, sink.load(job, piece), sum_of(piece));
  }
  const float total = lane_group.sum(measure);
  for (uint32_t piece = lane_group.rank; piece < pieces; piece += lane_group.size) {
    sink.store(job, piece, sink.load(job, piece), sum_of(piece), total);
  }
}

}  // namespace emberkv::detail
