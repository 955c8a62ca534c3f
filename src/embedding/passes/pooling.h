// The forward pass. It probes for each id, notes it on the tape, and pools its row, all in one go.
#pragma once

#include <algorithm>

#include "src/embedding/input/call_features.h"
#include "src/embedding/input/record.h"

namespace emberkv::detail {

/// Where a forward gets its rows, and what it leaves behind. All but `fault` is optional.
struct Forward {
  const TableTrainer* trainers = nullptr;
  Fault* fault = nullptr;
  Record record = {};
  bool counts = false;  // Hits and misses go to the tables' statistics, and not to the record.

  // By position. A forward can be cut in two: the first fills these, and the second reads the rows
  // at `addresses`, which may have been changed in between.
  const std::byte** addresses = nullptr;
  uint32_t* tables = nullptr;
  bool is_second = false;

  const Padding* paddings = nullptr;  // By table, for a forward without trainers.
};

/// A pooler: see backend/sums.h.
template <class Format, class Views>
struct PoolRows : Forward {
  using Raw = typename Format::Elements;
  using Sums = typename Format::Floats;
  enum Count { kSeen, kHits, kHostHits };

  struct List {
    FeatureView view;
    uint32_t bags;
    uint32_t items;
    uint32_t first_output_row;
    bool plain;
    const TableTrainer* trainer;
    Counters* counters;
    Index index;
    Rows rows;
  };

  EMBERKV_SHARED void open_rows(size_t l, List& list) const {
    list.trainer = trainers != nullptr ? &trainers[views.table_of(l)] : nullptr;
    if (trainers == nullptr) return;
    const uint32_t slice = views.slice_of(l);
    Root& root = *in_global(trainers[views.table_of(l)].root);
    list.counters = &root.counters;
    list.index = root.index;
    list.rows = root.rows;
    if (record.checksum != nullptr && !is_second) record.note_table(slice, root);
  }

  EMBERKV_SHARED void open_bags(size_t l, List& list) const {
    // A GPU's block waits for this, so the loads for the table and for the feature overlap.
    const uint32_t table = views.table_of(l);
    const Padding* source = trainers != nullptr   ? &trainers[table].padding
                            : paddings != nullptr ? &paddings[table]
                                                  : nullptr;
    const Padding padding = source != nullptr ? *source : Padding{};
    FeatureView view = views(l, record.starts);
    view.padding = padding;
    if (view.broken) report(view);
    if (is_second && !record.valid()) view.broken = true;
    list.bags = view.output_rows;
    list.items = view.broken ? 0 : view.size;
    list.first_output_row = view.pooled() ? 0 : view.source;
    list.plain = view.weights == nullptr && !view.padding.exists && record.factors == nullptr &&
                 record.scores == nullptr && addresses == nullptr && tables == nullptr;
    list.view = view;
  }

  EMBERKV_SHARED const void* guess_items(size_t l, uint32_t b) const {
    return views.guess_ids(l, b);
  }

  EMBERKV_SHARED Bag bag(const List& list, uint32_t b) const {
    constexpr Bag kBroken{1, 0, 0};
    const FeatureView& view = list.view;
    if (view.broken) return kBroken;
    if (!view.pooled()) return {b, b + 1, 1};
    const auto [begin, end] = view.bounds_of(b);
    if (begin > end || end > view.size || (b == 0 && begin != 0) ||
        (b + 1 == view.output_rows && end != view.size)) {
      report(view);
      return kBroken;
    }
    Bag bag{static_cast<uint32_t>(begin), static_cast<uint32_t>(end), 1};
    if (view.pooling != Pooling::kMean) return bag;
    uint32_t members = bag.end - bag.begin;
    for (uint32_t i = bag.begin; view.padding.exists && i < bag.end; ++i) {
      members -= view.padding.is(view.ids[i]) ? 1 : 0;
    }
    if (members > 0) bag.factor /= static_cast<float>(members);
    return bag;
  }

  EMBERKV_SHARED bool needs_bags(const List& list) const {
    return record.ids != nullptr || list.view.pooling == Pooling::kMean;
  }

  EMBERKV_SHARED Addend find(const List& list, uint32_t b, uint32_t i, float factor,
                             BagCounts& seen) const {
    const FeatureView& view = list.view;
    const Key id = in_global(view.ids)[i];
    const uint32_t position = view.first + i;
    RowNumber row = kNoRow;
    const std::byte* address = nullptr;
    if (is_second) {
      address = addresses[position];
    } else if (trainers != nullptr) {
      row = list.index.template find<Intent::kReadAgain>(id);
      if (row != kNoRow) address = list.rows.address(row);
    }
    if (record.ids != nullptr && !is_second) {
      store_piece<Reuse::kNever>(reinterpret_cast<std::byte*>(record.ids), position, id);
      record.rows[position] = row;
      record.output_rows[position] = list.first_output_row + b;
    }
    ++seen.lanes[kSeen];
    if (row != kNoRow) ++seen.lanes[kHits];
    return list.plain ? Addend{address, factor} : find_the_rest(list, i, {address, factor}, seen);
  }

  /// For weights, scores, padding and tiers.
  EMBERKV_SHARED Addend find_the_rest(const List& list, uint32_t i, Addend addend,
                                      BagCounts& seen) const {
    const FeatureView& view = list.view;
    const uint32_t position = view.first + i;
    const bool pads = view.padding.is(view.ids[i]);
    const std::byte* address = addend.row;
    if (view.weights != nullptr) addend.factor *= view.weights[i];
    if (pads && view.pooled()) addend = {nullptr, 0};
    if (is_second) return addend;

    if (counts && pads) --seen.lanes[kSeen];
    if (counts && pads && address != nullptr) --seen.lanes[kHits];
    if (counts && !pads && list.rows.in_host_tier(address)) ++seen.lanes[kHostHits];
    if (record.factors != nullptr) record.factors[position] = addend.factor;
    if (record.scores != nullptr)
      record.scores[position] = view.scores != nullptr ? view.scores[i] : 0;
    if (addresses != nullptr) addresses[position] = address;
    if (tables != nullptr) tables[position] = view.table;
    return addend;
  }

  void prefetch(const List& list, uint32_t i) const {
    if (list.trainer != nullptr && !is_second) list.index.prefetch(list.view.ids[i]);
  }

  EMBERKV_SHARED static Raw load(const std::byte* row, uint32_t piece) {
    return Format::load(in_global(row), piece);
  }

  EMBERKV_SHARED static Sums widen(const Raw& raw) { return Format::widened(raw); }

  EMBERKV_SHARED static Sums absent(const List& list, uint32_t i, uint32_t piece) {
    if (list.trainer == nullptr) return {};
    return list.trainer->template stand_in_for<Format::kWidth>(list.view.ids[i], piece);
  }

  EMBERKV_SHARED static AnyMatrix output(const List& list) {
    const AnyMatrix& all = list.view.matrix;
    return {all.row(list.first_output_row), all.stride, all.type};
  }

  EMBERKV_SHARED static void store(const AnyMatrix& output, uint32_t b, uint32_t piece,
                                   const Sums& sums) {
    constexpr int kEach = lesser(Format::kWidth, kWide);
    constexpr int kParts = Format::kWidth / kEach;
    for (int p = 0; p < kParts; ++p) {
      Vector<float, kEach> part;
      for (int c = 0; c < kEach; ++c) part.lanes[c] = sums.lanes[p * kEach + c];
      AnyPiece<kEach>::template store<Reuse::kNever>(output.row(b), output.type, piece * kParts + p,
                                                     part);
    }
  }

  EMBERKV_SHARED void close(const List& list, const BagCounts& seen) const {
    if (is_second || trainers == nullptr) return;
    const uint32_t hits = seen.lanes[kHits];
    if (!counts) return record.note_misses(list.view.slice, seen.lanes[kSeen] - hits);
    Counters& counters = *in_global(list.counters);
    Tally{&counters.hits, &counters.misses}.add(hits, seen.lanes[kSeen]);
    if (list.rows.locations == nullptr) return;
    Tally{&counters.host_hits, &counters.hbm_hits}.add(seen.lanes[kHostHits], hits);
  }

  EMBERKV_SHARED void report(const FeatureView& view) const {
    if (is_second) return;
    poke(fault, 1 + view.number);
    if (record.checksum != nullptr) record.invalidate();
  }

  Views views;
};

struct BeginRecord {
  EMBERKV_SHARED void operator()(size_t slice) const {
    if (slice == 0) *record.checksum = record.fingerprint;
    record.clear_note(slice, 0);
  }

  Record record;
};

/// It also gives each field its first position.
struct BeginFlatRecord {
  EMBERKV_SHARED void operator()(size_t k) const {
    BeginRecord{record}(k);
    if (k < fields) record.sources[k] = views.ids_of(k).begin;
    uint64_t start = 0;
    if (in_order && k > 0) start = views.ids_of(k - 1).end;
    const size_t to_add = in_order ? 0 : k;
    EMBERKV_UNROLL(8)
    for (size_t earlier = 0; earlier < to_add; ++earlier) {
      const Range ids = views.ids_of(earlier);
      start += ids.end - ids.begin;
    }
    record.starts[k] = static_cast<uint32_t>(lesser<uint64_t>(start, views.batch.size));
  }

  Record record;
  FlatViews views;
  size_t fields;
  bool in_order;
};

template <class Queue>
void begin_record(const Queue& queue, const CallFeatures& call, const Record& record) {
  if (call.layout() == nullptr)
    return queue.for_each(call.batch_layout().slices().size(), BeginRecord{record});
  queue.for_each(call.columns() + 1,
                 BeginFlatRecord{record, call.flat(), call.columns(), call.layout()->in_order});
}

/// With no pieces, it writes no output.
template <class Format, class Queue>
void pool_fields(const Queue& queue, const CallFeatures& call, const Forward& forward, Range fields,
                 uint32_t pieces) {
  const auto shape_of = [&](Range some) {
    return BagShape{some.end - some.begin, call.likely_output_rows(some), call.likely_ids(some),
                    pieces};
  };
  if (call.layout() != nullptr) {
    PoolRows<Format, FlatViews> pooler{forward, call.flat()};
    pooler.views.first_field = fields.begin;
    return queue.sum_bags(shape_of(fields), pooler);
  }
  for (uint32_t first = fields.begin; first < fields.end; first += ListedViews::kMost) {
    const Range some{first, std::min<uint32_t>(fields.end, first + ListedViews::kMost)};
    PoolRows<Format, ListedViews> pooler{forward, {}};
    for (uint32_t k = some.begin; k < some.end; ++k) pooler.views.views[k - first] = call.view(k);
    queue.sum_bags(shape_of(some), pooler);
  }
}

/// A forward without outputs.
template <class Queue>
void note_ids(const Queue& queue, const CallFeatures& call, const Forward& forward) {
  const Range all{0, static_cast<uint32_t>(call.batch_layout().fields().size())};
  pool_fields<Format<float, 1>>(queue, call, forward, all, 0);
}

/// The rows of the dim group have this type, and allow wide pieces if `wide` says so.
template <class Queue>
void pool_dim_group(const Queue& queue, const CallFeatures& call, const Forward& forward,
                    const DimGroup& dim_group, ElementType type, bool wide) {
  with_format(type, wide, [&](auto format) {
    using Format = decltype(format);
    pool_fields<Format>(queue, call, forward, dim_group.fields, dim_group.dim / Format::kWidth);
  });
}

}  // namespace emberkv::detail
