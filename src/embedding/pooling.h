// The forward pass. It probes for each id, notes it on the tape, and pools its row, all in one go.
#pragma once

#include <algorithm>

#include "src/embedding/call_features.h"
#include "src/embedding/record.h"

namespace emberkv::detail {

/// Where a forward gets its rows, and what it leaves behind. All but `fault` is optional.
struct Forward {
  const Learner* learners = nullptr;
  Fault* fault = nullptr;
  Record record = {};
  bool counts = false;  // Hits and misses.

  // By position. A forward can be cut in two: the first fills these, and the second reads the rows
  // at `addresses`, which may have been changed in between.
  const std::byte** addresses = nullptr;
  uint32_t* tables = nullptr;
  bool is_second = false;
};

/// A pooler: see backend/sums.h.
template <class Format, class Spans>
struct PoolRows : Forward {
  using Raw = typename Format::Elements;
  using Sums = typename Format::Floats;
  enum Count { kHits, kMisses, kHostHits };

  struct List {
    Span span;
    uint32_t bags;
    const Learner* learner;
    Index index;
    Rows rows;
  };

  EMBERKV_SHARED List open(size_t l) const {
    List list{spans(l, record.starts), 0, nullptr, {}, {}};
    Span& span = list.span;
    list.bags = span.lines;
    if (span.broken) report(span);
    if (is_second && !record.sealed()) span.broken = true;
    if (learners == nullptr) return list;
    list.learner = &learners[span.table];
    span.padding = list.learner->padding;
    list.index = list.learner->state->index;
    list.rows = list.learner->state->rows;
    return list;
  }

  EMBERKV_SHARED Bag bag(const List& list, uint32_t b) const {
    constexpr Bag kBroken{1, 0, 0};
    const Span& span = list.span;
    if (span.broken) return kBroken;
    if (!span.pooled()) return {b, b + 1, 1};
    const uint64_t begin = span.bag_start(b);
    const uint64_t end = span.bag_start(b + 1);
    if (begin > end || end > span.size || (b == 0 && begin != 0) ||
        (b + 1 == span.lines && end != span.size)) {
      report(span);
      return kBroken;
    }
    Bag bag{static_cast<uint32_t>(begin), static_cast<uint32_t>(end), 1};
    if (span.pooling != Pooling::kMean) return bag;
    uint32_t members = bag.end - bag.begin;
    for (uint32_t i = bag.begin; span.padding.exists && i < bag.end; ++i) {
      members -= span.padding.is(span.ids[i]) ? 1 : 0;
    }
    if (members > 0) bag.factor /= static_cast<float>(members);
    return bag;
  }

  EMBERKV_SHARED Addend find(const List& list, uint32_t b, uint32_t i, float factor,
                             BagCounts& seen) const {
    const Span& span = list.span;
    const Key id = span.ids[i];
    const bool left_out = span.padding.is(id) && span.pooled();
    if (span.weights != nullptr) factor *= span.weights[i];
    if (left_out) factor = 0;
    const uint32_t position = span.first + i;
    if (is_second) return {left_out ? nullptr : addresses[position], factor};

    const RowNumber row = list.learner != nullptr ? list.index.find(id) : kNoRow;
    const std::byte* address = row != kNoRow ? list.rows.address(row) : nullptr;
    if (counts && !span.padding.is(id)) {
      seen.lanes[kHits] += row != kNoRow ? 1 : 0;
      seen.lanes[kMisses] += row == kNoRow ? 1 : 0;
      seen.lanes[kHostHits] += list.rows.in_host_tier(address) ? 1 : 0;
    }
    if (record.ids != nullptr) {
      record.ids[position] = id;
      record.rows[position] = row;
      record.lines[position] = line_of(span, b);
      if (record.factors != nullptr) record.factors[position] = factor;
      if (record.scores != nullptr) record.scores[position] = span.scores ? span.scores[i] : 0;
      if (addresses != nullptr) addresses[position] = address;
      if (tables != nullptr) tables[position] = span.table;
    }
    return {left_out ? nullptr : address, factor};
  }

  void prefetch(const List& list, uint32_t i) const {
    if (i < list.span.size && list.learner != nullptr) list.index.prefetch(list.span.ids[i]);
  }

  EMBERKV_SHARED static Raw load(const std::byte* row, uint32_t piece) {
    return load_piece<Raw>(row, piece);
  }

  EMBERKV_SHARED static Sums widen(const Raw& raw) { return Format::widened(raw); }

  /// An id without a row reads just what it would have started with.
  EMBERKV_SHARED static Sums absent(const List& list, uint32_t i, uint32_t piece) {
    const Key id = list.span.ids[i];
    if (list.span.padding.is(id) || list.learner == nullptr) return {};
    return list.learner->template initial_piece<Format::kWidth>(id, piece);
  }

  EMBERKV_SHARED static void store(const List& list, uint32_t b, uint32_t piece, const Sums& sums) {
    const Lines& output = list.span.matrix;
    AnyPiece<Format::kWidth>::template store<Reuse::kNever>(output.line(line_of(list.span, b)),
                                                            output.type, piece, sums);
  }

  EMBERKV_SHARED void close(const List& list, const BagCounts& seen) const {
    if (!counts) return;
    Counters& counters = list.learner->state->counters;
    const uint32_t hits = seen.lanes[kHits];
    Tally{&counters.hits, &counters.misses}.add(hits, hits + seen.lanes[kMisses]);
    if (list.rows.sites == nullptr) return;
    Tally{&counters.host_hits, &counters.hbm_hits}.add(seen.lanes[kHostHits], hits);
  }

  EMBERKV_SHARED static uint32_t line_of(const Span& span, uint32_t b) {
    return span.pooled() ? b : span.source + b;
  }

  EMBERKV_SHARED void report(const Span& span) const {
    if (is_second) return;
    poke(fault, 1 + span.number);
    if (record.seal != nullptr) record.spoil();
  }

  Spans spans;
};

/// Seals the record of a flat batch, and gives each field its first position.
struct BeginFlatRecord {
  EMBERKV_SHARED void operator()(size_t k) const {
    if (k == 0) *record.seal = record.fingerprint;
    if (k < fields) record.sources[k] = spans.ids_of(k).begin;
    uint64_t start = 0;
    if (in_order && k > 0) start = spans.ids_of(k - 1).end;
    const size_t to_add = in_order ? 0 : k;
    EMBERKV_UNROLL(8)
    for (size_t earlier = 0; earlier < to_add; ++earlier) {
      const Run ids = spans.ids_of(earlier);
      start += ids.end - ids.begin;
    }
    record.starts[k] = static_cast<uint32_t>(lesser<uint64_t>(start, spans.batch.size));
  }

  FlatSpans spans;
  Record record;
  size_t fields;
  bool in_order;
};

template <class Queue>
void begin_record(const Queue& queue, const CallFeatures& call, const Record& record) {
  if (call.layout() == nullptr) return fill(queue, record.seal, 1, record.fingerprint);
  queue.for_each(call.columns() + 1,
                 BeginFlatRecord{call.flat(), record, call.columns(), call.layout()->in_order});
}

/// With no pieces, it writes no output.
template <class Format, class Queue>
void pool_fields(const Queue& queue, const CallFeatures& call, const Forward& forward, Run fields,
                 uint32_t pieces) {
  const auto shape_of = [&](Run some) {
    return BagShape{some.end - some.begin, call.likely_lines(some), call.likely_ids(some), pieces};
  };
  if (call.layout() != nullptr) {
    PoolRows<Format, FlatSpans> pooler{forward, call.flat()};
    pooler.spans.first_field = fields.begin;
    return queue.sum_bags(shape_of(fields), pooler);
  }
  for (uint32_t first = fields.begin; first < fields.end; first += ListedSpans::kMost) {
    const Run some{first, std::min<uint32_t>(fields.end, first + ListedSpans::kMost)};
    PoolRows<Format, ListedSpans> pooler{forward, {}};
    for (uint32_t k = some.begin; k < some.end; ++k) pooler.spans.spans[k - first] = call.span(k);
    queue.sum_bags(shape_of(some), pooler);
  }
}

/// A forward without outputs.
template <class Queue>
void note_ids(const Queue& queue, const CallFeatures& call, const Forward& forward) {
  const Run all{0, static_cast<uint32_t>(call.lineup().fields().size())};
  pool_fields<Format<float, 1>>(queue, call, forward, all, 0);
}

/// The rows of the stretch have this type, and allow wide pieces if `wide` says so.
template <class Queue>
void pool_stretch(const Queue& queue, const CallFeatures& call, const Forward& forward,
                  const Stretch& stretch, ElementType type, bool wide) {
  with_format(type, wide, [&](auto format) {
    using Format = decltype(format);
    pool_fields<Format>(queue, call, forward, stretch.fields, stretch.dim / Format::kWidth);
  });
}

}  // namespace emberkv::detail
