// The owner's pass, which makes one flat batch of all ranks' messages. The batch has a feature for
// each table, and in that the requesters' ids in the order of their ranks. One more feature, which
// no table reads, takes the rest of the room.
#pragma once

#include "src/routing/plan.h"

namespace emberkv::detail {

struct Requests {
  Requests(Arena& arena, const MessageFormat& format, uint32_t ranks, const FlatLayout& layout)
      : format(format),
        ranks(ranks),
        size(static_cast<uint32_t>(format.room.ids * ranks)),
        field_count(static_cast<uint32_t>(layout.columns.size())),
        fields(layout.fields),
        summary(arena.take<Summary>(1)),
        offsets(arena.take<int64_t>(field_count + 2)),
        firsts(arena.take<uint32_t>(size_t{field_count} * ranks)),
        sources(arena.take<Room>(size_t{field_count} * ranks)),
        ids(arena.take<Key>(size)),
        row_places(arena.take<uint32_t>(size)),
        scores(format.has_scores ? arena.take<Score>(size) : nullptr),
        uses(format.has_uses ? arena.take<uint32_t>(size) : nullptr) {}

  /// A team's program.
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team) const {
    const bool fits = team.sum(ranks, [&](size_t r) -> uint64_t {
      find_sources(r);
      return objects(r) ? 1 : 0;
    }) == 0;
    // A scan skips items whose value is 0, so each counts itself in the high half.
    const auto total = static_cast<uint32_t>(team.scan(
        size_t{field_count} * ranks,
        [&](size_t s) { return uint64_t{1} << 32 | (fits ? count_of(s / ranks, s % ranks) : 0); },
        [&](size_t s, uint64_t, uint64_t before) {
          firsts[s] = static_cast<uint32_t>(before);
          if (s % ranks == 0) offsets[s / ranks] = firsts[s];
        }));
    team.for_each(size_t{total} + 1, [&](size_t i) {
      if (i > 0) return copy_id(static_cast<uint32_t>(i - 1));
      offsets[field_count] = total;
      offsets[field_count + 1] = size;
      summarize(fits);
    });
  }

  EMBERKV_SHARED const Header& header_of(size_t rank) const {
    return *format.message(messages, rank).header;
  }

  EMBERKV_SHARED bool objects(size_t rank) const {
    const Header& header = header_of(rank);
    const Terms& agreed = header_of(0).terms;
    return header.fault != kNoFault || !format.room.holds(header.needed) ||
           header.terms.purpose != agreed.purpose || header.terms.tables != agreed.tables;
  }

  EMBERKV_SHARED uint32_t count_of(size_t field, size_t rank) const {
    const int64_t count = format.message(messages, rank).counts[fields[field].table];
    return count == MessageFormat::kNotAsked ? 0 : static_cast<uint32_t>(count);
  }

  EMBERKV_SHARED void find_sources(size_t rank) const {
    Room total{};
    for (uint32_t k = 0; k < field_count; ++k) {
      const int64_t count = count_of(k, rank);
      sources[size_t{k} * ranks + rank] = total;
      total = {total.ids + count, total.pieces + count * pieces_in_row(fields[k].dim)};
    }
  }

  EMBERKV_SHARED void copy_id(uint32_t position) const {
    const uint32_t s =
        last_not_above(field_count * ranks, position, [&](uint32_t i) { return firsts[i]; });
    const uint32_t rank = s % ranks;
    const int64_t in_segment = position - firsts[s];
    const int64_t slot = sources[s].ids + in_segment;
    const auto message = format.message(messages, rank);
    ids[position] = message.ids[slot];
    row_places[position] = static_cast<uint32_t>(rank * format.room.pieces + sources[s].pieces +
                                                 in_segment * pieces_in_row(fields[s / ranks].dim));
    if (scores != nullptr) scores[position] = message.scores[slot];
    if (uses != nullptr) uses[position] = message.uses[slot];
  }

  EMBERKV_SHARED void summarize(bool fits) const {
    Summary own{fits ? 1 : 0, {}, {}};
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      own.needed.widen(header_of(rank).needed);
      own.safe.widen(header_of(rank).safe);
    }
    *summary = own;
    *proceeds = fits ? 1 : 0;
  }

  MessageFormat format;
  uint32_t ranks;
  uint32_t size;
  uint32_t field_count;
  const Field* fields;
  const int64_t* messages = nullptr;
  uint32_t* proceeds = nullptr;

  Summary* summary;
  int64_t* offsets;

  // By segment: by field, and then by rank.
  uint32_t* firsts;  // Position.
  Room* sources;     // Where it begins in its message.

  // By position.
  Key* ids;
  uint32_t* row_places;
  Score* scores;
  uint32_t* uses;
};

}  // namespace emberkv::detail
