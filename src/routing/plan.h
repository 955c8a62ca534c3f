// The requester's passes.
//
// Each slice's distinct ids are *numbered* by owner, and then by their last position. Those of one
// slice and owner are a *segment*. Numbers count from the slice's first position.
#pragma once

#include "src/batch/leader_slots.h"
#include "src/batch/share_hash.h"
#include "src/embedding/passes/step.h"
#include "src/routing/router.h"

namespace emberkv::detail {

EMBERKV_SHARED constexpr uint32_t pieces_in_row(uint32_t dim) {
  return static_cast<uint32_t>(divide_up(dim, kWide));
}

struct Plan : Step {
  Plan(Arena& arena, const CallFeatures& call, uint32_t ranks)
      : ranks(ranks),
        slot_places(arena.take<uint32_t>(call.size())),
        leaders(arena.take<uint32_t>(call.size())),
        sort_keys(arena.take<uint32_t>(call.size())),
        numbers(arena.take<uint32_t>(call.size())),
        owners{arena.take<uint32_t>(call.size()), arena.take<uint32_t>(call.size())},
        run_ends(arena.take<uint32_t>(call.size())),
        row_places(arena.take<uint32_t>(call.size())),
        bounds(arena.take<uint32_t>(call.batch_layout().slice_count() * (ranks + 1))),
        segment_starts(arena.take<Room>(call.batch_layout().slice_count() * ranks)) {
    record = Record(arena, call.size(), call.columns(), call.contents());
    record.fingerprint = 1;
    record.runs = {arena.take<uint32_t>(call.size()), arena.take<uint32_t>(call.size())};
    spare = arena.take<uint32_t>(2 * call.size());
    fault = arena.take<Fault>(1);
  }

  /// Where each owner's numbers begin within the slice, and where they all end.
  EMBERKV_SHARED uint32_t* bounds_of(size_t slice) const { return bounds + slice * (ranks + 1); }

  EMBERKV_SHARED uint32_t pieces_of(size_t slice) const {
    return pieces_in_row(batch_layout.fields[batch_layout.slices[slice]].dim);
  }

  uint32_t ranks;

  // By position.
  uint32_t* slot_places;
  uint32_t* leaders;
  uint32_t* sort_keys;
  uint32_t* numbers;

  // By number.
  Pairs<uint32_t> owners;  // Each with the id's last position in its slice.
  uint32_t* run_ends;      // Within the slice.
  uint32_t* row_places;    // The first piece of its row, among those from all ranks.

  uint32_t* bounds;
  Room* segment_starts;            // In their messages, by slice and then by owner.
  uint32_t* needed_ids = nullptr;  // These two start at 0, and become the longest message's.
  uint32_t* needed_pieces = nullptr;
};

namespace routing {

/// A team's program for one slice. For gradients it also fills in the record's runs.
struct NumberIds : Plan {
  template <class Team>
  EMBERKV_SHARED void operator()(Team& team, size_t job) const {
    const Slice slice = record.valid() ? batch_layout.slice(job) : Slice{};
    if (slice.size == 0) return team.for_each(ranks + 1, [&](size_t r) { bounds_of(job)[r] = 0; });
    const uint32_t first = slice.first;
    const uint32_t n = slice.size;
    const Pairs<uint32_t> to_sort_in{spare_of(slice), spare_of(slice) + n};

    const uint32_t distinct = find_owners(team, slice);
    team.sort(sort_keys + first, 0, n, bit_width(ranks), owners.from(first), to_sort_in,
              MeetNothing{});
    team.for_each(size_t{distinct} + ranks + 1, [&](size_t i) {
      if (i <= ranks) return find_bound(job, first, distinct, static_cast<uint32_t>(i));
      const auto number = static_cast<uint32_t>(first + i - ranks - 1);
      numbers[first + owners.positions[number]] = number;
    });
    team.for_each(n, [&](size_t i) {
      const uint32_t leader = leaders[first + i];
      const uint32_t number = numbers[first + leader];
      if (leader != i) numbers[first + i] = number;
      sort_keys[first + i] = number - first;
    });
    if (purpose == RouteFor::kRows) return;

    team.sort(sort_keys + first, first, n, bit_width(distinct - 1), record.runs.from(first),
              to_sort_in, MeetNothing{});
    if (purpose != RouteFor::kUses) return;
    team.for_each(n, [&](size_t i) {
      const auto entry = static_cast<uint32_t>(first + i);
      if (ends_run(entry, slice.end())) run_ends[first + record.runs.keys[entry]] = i + 1;
    });
  }

  /// Gives each leader its owner as a key, and the other positions `ranks`. Counts the leaders.
  template <class Team>
  EMBERKV_SHARED uint32_t find_owners(Team& team, Slice slice) const {
    const SaltedKeys ids{record.ids + slice.first, salt};
    const LeaderSlots slots{spare_of(slice), slot_places + slice.first, slice.size};
    team.for_each(slice.size, [&](size_t i) { slots.clear(i); });
    team.for_each(slice.size, [&](size_t i) { slots.claim(slice.size - 1 - i, ids); });
    return static_cast<uint32_t>(team.sum(slice.size, [&](size_t i) -> uint64_t {
      const bool leads = (leaders[slice.first + i] = slots.leader(i)) == i;
      sort_keys[slice.first + i] = leads ? owner_of_hash(share_hash(ids.keys[i]), ranks) : ranks;
      return leads ? 1 : 0;
    }));
  }

  EMBERKV_SHARED void find_bound(size_t job, uint32_t first, uint32_t distinct,
                                 uint32_t owner) const {
    const auto owners_within = [&](uint32_t count) { return owners.keys[first + count - 1] + 1; };
    bounds_of(job)[owner] = last_not_above(distinct + 1, owner, owners_within);
  }

  RouteFor purpose;
  uint64_t salt;
};

struct StartSegments : Plan {
  EMBERKV_SHARED void operator()(size_t owner) const {
    Room total{};
    for (uint32_t s = 0; s < batch_layout.slice_count; ++s) {
      const int64_t ids = bounds_of(s)[owner + 1] - bounds_of(s)[owner];
      segment_starts[size_t{s} * ranks + owner] = total;
      total = {total.ids + ids, total.pieces + ids * pieces_of(s)};
    }
    atomic_max(needed_ids, static_cast<uint32_t>(total.ids));
    atomic_max(needed_pieces, static_cast<uint32_t>(lesser<int64_t>(total.pieces, UINT32_MAX)));
  }
};

/// Item i writes the header for owner i, and the id with number i.
struct WriteMessages : Plan {
  EMBERKV_SHARED void operator()(size_t i) const {
    const Room needed{*needed_ids, *needed_pieces};
    if (i < ranks) write_header(i, needed);
    if (record.valid() && format.room.holds(needed) && i < batch_layout.size()) {
      write_id(static_cast<uint32_t>(i));
    }
  }

  EMBERKV_SHARED void write_header(size_t owner, Room needed) const {
    const auto message = format.message(messages, owner);
    *message.header = {record.valid() ? kNoFault : *fault, terms, needed, safe};
    for (size_t t = 0; t < format.tables; ++t) message.counts[t] = MessageFormat::kNotAsked;
    for (uint32_t s = 0; s < batch_layout.slice_count; ++s) {
      message.counts[batch_layout.fields[batch_layout.slices[s]].table] =
          bounds_of(s)[owner + 1] - bounds_of(s)[owner];
    }
  }

  EMBERKV_SHARED void write_id(uint32_t number) const {
    const uint32_t owner = owners.keys[number];
    if (owner == ranks) return;
    const uint32_t s = batch_layout.fields[batch_layout.field_at(number)].slice;
    const uint32_t first = batch_layout.slice(s).first;
    const uint32_t position = first + owners.positions[number];
    const int64_t in_segment = number - first - bounds_of(s)[owner];
    const Room start = segment_starts[size_t{s} * ranks + owner];
    row_places[number] = static_cast<uint32_t>(owner * format.room.pieces + start.pieces +
                                               in_segment * pieces_of(s));

    const auto message = format.message(messages, owner);
    const int64_t slot = start.ids + in_segment;
    message.ids[slot] = record.ids[position];
    if (format.has_scores) {
      message.scores[slot] = record.scores != nullptr ? record.scores[position] : 0;
    }
    if (purpose == RouteFor::kUses) {
      message.uses[slot] = run_ends[number] - (number > first ? run_ends[number - 1] : 0);
    }
  }

  MessageFormat format;
  int64_t* messages;
  Terms terms;
  Room safe;
  RouteFor purpose;
};

/// Padding has no part in a bag, whatever row it has.
struct FindSentRow : Plan {
  EMBERKV_SHARED void operator()(size_t i) const {
    if (!record.valid() || i >= batch_layout.size()) return;
    addresses[i] = rows.row(row_places[numbers[i]]);
    if (paddings == nullptr) return;
    const Field& field = batch_layout.fields[batch_layout.field_at(static_cast<uint32_t>(i))];
    const bool pools = field.pooling != Pooling::kNone;
    if (pools && paddings[field.table].is(record.ids[i])) addresses[i] = nullptr;
  }

  AnyMatrix rows;
  const Padding* paddings;
  const std::byte** addresses;
};

/// A place for StoreSum: an id's gradient goes back the way that its row came.
struct PlaceOfSum {
  EMBERKV_SHARED std::byte* operator()(uint32_t /*slice*/, uint32_t entry) const {
    return sums.row(row_places[numbers[positions[entry]]]);
  }

  AnyMatrix sums;
  const uint32_t* row_places;
  const uint32_t* numbers;
  const uint32_t* positions;
};

}  // namespace routing
}  // namespace emberkv::detail
