// What a requester sends an owner, in 64-bit words:
//
//   a Header
//   for each table, how many ids follow, or kNotAsked
//   the ids, table by table
//   their scores, if any table takes scores
//   how often the batch has each, in 32 bits, if any table counts uses
//
// The rows come back in the same order, each padded to whole *pieces* of four elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "emberkv/detail/backend/portable.h"
#include "emberkv/types.h"

namespace emberkv::detail {

/// How much one rank can ask of another.
struct Room {
  EMBERKV_SHARED bool holds(Room other) const { return other.ids <= ids && other.pieces <= pieces; }

  EMBERKV_SHARED void widen(Room other) {
    if (other.ids > ids) ids = other.ids;
    if (other.pieces > pieces) pieces = other.pieces;
  }

  std::int64_t ids;
  std::int64_t pieces;
};

/// Two numbers that the ranks must agree on.
struct Terms {
  std::int64_t purpose;
  std::int64_t tables;  // A hash of those that the rank will unpack.
};

/// It is the same in all of a requester's messages, so every rank comes to the same decision.
struct Header {
  std::int64_t fault;  // 0, or 1 + the number of a feature with bad offsets.
  Terms terms;
  Room needed;  // By its longest message.
  Room safe;
};

/// What an owner makes of all the headers.
struct Summary {
  std::int64_t proceeds;  // 0 if the batch is abandoned.
  Room needed;
  Room safe;
};

struct MessageFormat {
  static constexpr std::size_t kHeaderWords = sizeof(Header) / sizeof(std::int64_t);
  static constexpr std::int64_t kNotAsked = -1;

  /// One rank's message. `Word` may be const.
  template <class Word>
  struct Message {
    template <class T>
    using Like = std::conditional_t<std::is_const_v<Word>, const T, T>;

    Like<Header>* header;
    Word* counts;
    Word* ids;
    Like<Score>* scores;
    Like<std::uint32_t>* uses;
  };

  EMBERKV_SHARED std::size_t words() const {
    const auto ids = static_cast<std::size_t>(room.ids);
    return kHeaderWords + tables + ids * (has_scores ? 2 : 1) + (has_uses ? divide_up(ids, 2) : 0);
  }

  template <class Word>
  EMBERKV_SHARED Message<Word> message(Word* all, std::size_t rank) const {
    using Own = Message<Word>;
    Word* first = all + rank * words();
    Word* ids = first + kHeaderWords + tables;
    return {reinterpret_cast<decltype(Own::header)>(first), first + kHeaderWords, ids,
            reinterpret_cast<decltype(Own::scores)>(ids + room.ids),
            reinterpret_cast<decltype(Own::uses)>(ids + room.ids * (has_scores ? 2 : 1))};
  }

  std::size_t tables;
  bool has_scores;
  bool has_uses;
  Room room;
};

}  // namespace emberkv::detail
