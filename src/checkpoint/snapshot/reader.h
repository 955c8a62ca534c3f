// Goes through a table's row numbers a page at a time, and copies out the items that a query wants.
#pragma once

#include "src/checkpoint/snapshot/session.h"

namespace emberkv::detail {

struct FlagWanted {
  EMBERKV_SHARED void operator()(size_t i) const { flags[i] = wanted(first + i) ? 1 : 0; }

  IsWanted wanted;
  size_t first;
  uint8_t* flags;
};

/// Some of the items that a page selected, and where they go.
struct Portion : Compared {
  EMBERKV_SHARED RowNumber number(size_t j) const {
    return static_cast<RowNumber>(first + selected[j]);
  }

  size_t first;
  const uint32_t* selected;
  Columns room;
  size_t at;  // In the room.
};

/// Writes an item's small columns, and plans the copy of its row.
struct ReadItem : Portion {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    const RowNumber row = number(j);
    const size_t i = at + j;
    if (section == Section::kErased) {
      room.keys[i] = saved_row(row).key;
      return {};
    }
    const Pool& pool = root->pool;
    room.numbers[i] = section == Section::kFreeRows ? pool.free_rows[row] : row;
    if (section == Section::kAdmission) {
      return {room.rows + i * kBlockBytes, admission + row * kBlockBytes};
    }
    if (section == Section::kRefusals) room.scores[i] = pool.refusals[row];
    if (section != Section::kEntries) return {};
    room.keys[i] = pool.keys[row];
    room.scores[i] = pool.scores[row];
    room.pins[i] = pool.holds[row];
    if (room.epochs != nullptr) room.epochs[i] = pool.epochs[row];
    return {room.rows + i * root->rows.row_bytes, root->rows.address(row)};
  }

  Section section;
  const std::byte* admission;
};

struct ReadState : Portion {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    const Rows& rows = root->rows;
    return {room.state + (at + j) * rows.state_bytes, rows.state_of(number(j))};
  }
};

template <class Backend>
class Reader final : public SnapshotReader {
  using Scope = typename Session<Backend>::Scope;

 public:
  Reader(InternalTable<Backend>& table, const Training& training, const char* call, Stream stream,
         RowBaseline* rows)
      : session_(table, training, call, stream, Access::kSave),
        page_(std::min(kMaxItems, std::max({session_.capacity(), session_.blocks(),
                                            session_.numbers_of(Section::kRefusals)}))),
        scratch_(session_.take_scratch([&](Arena& arena) {
          total_ = arena.take<uint64_t>(1);
          count_ = arena.take<uint32_t>(1);
          flags_ = arena.take<uint8_t>(page_);
          selected_ = arena.take<uint32_t>(page_);
          temporary_ = Temporary::take(arena, Backend::Queue::select_bytes(page_));
        })) {
    if (rows != nullptr) session_.compare_with(*rows);
  }

  ~Reader() override { session_.begin_closing(); }

  TableCounters counters() override { return session_.counters(); }

  size_t count(const Query& query) override {
    const Scope scope(session_);
    return session_.count(test_for(query), total_);
  }

  void start(const Query& query) override {
    const Scope scope(session_);
    wanted_ = test_for(query);
    first_ = end_ = given_ = found_ = 0;
  }

  size_t next(const Columns& room) override {
    const Scope scope(session_);
    size_t filled = 0;
    while (filled < room.size && (given_ < found_ || next_page())) {
      const size_t n = std::min(room.size - filled, found_ - given_);
      copy_out({session_.compared(), first_, selected_ + given_, room, filled}, n);
      given_ += n;
      filled += n;
    }
    session_.queue().wait();
    return filled;
  }

  void set_baseline() override {
    session_.set_baseline(changes_found_ ? Comparison::kAcceptFound : Comparison::kAcceptAll);
    changes_found_ = false;
  }

 private:
  IsWanted test_for(const Query& query) {
    if (query.since == Since::kBaseline && !changes_found_) {
      if (!session_.has_baseline()) {
        throw InvalidArgument("a table has no baseline without options.track_changes");
      }
      session_.compare(Comparison::kFindChanges);
      changes_found_ = true;
    }
    IsWanted wanted{session_.compared(), session_.training, query};
    if (query.section != Section::kFreeRows) return wanted;
    const auto& queue = session_.queue();
    fill(queue, count_, 1, 0U);
    queue.for_each(session_.capacity(), FindFreeEnd{session_.root(), query.since, count_});
    wanted.free_end = fetch(queue, count_);
    return wanted;
  }

  /// Returns false at the end of the table.
  bool next_page() {
    const size_t numbers = session_.numbers_of(wanted_.query.section);
    if (end_ == numbers) return false;
    first_ = end_;
    end_ = std::min(numbers, first_ + page_);
    const auto& queue = session_.queue();
    queue.for_each(end_ - first_, FlagWanted{wanted_, first_, flags_});
    queue.select(flags_, selected_, count_, end_ - first_, temporary_);
    found_ = fetch(queue, count_);
    given_ = 0;
    return true;
  }

  void copy_out(const Portion& portion, size_t n) const {
    const Section section = wanted_.query.section;
    const RowLayout& layout = session_.layout();
    const auto* admission = reinterpret_cast<const std::byte*>(session_.training.admission_words);
    const size_t bytes = section == Section::kEntries ? layout.row_bytes : kBlockBytes;
    copy_rows<Direction::kOutOfTable>(session_.queue(), n, RowShape(bytes, portion.room.rows),
                                      ReadItem{portion, section, admission});
    if (section != Section::kEntries || layout.state_bytes == 0 || portion.room.state == nullptr) {
      return;
    }
    copy_rows<Direction::kOutOfTable>(
        session_.queue(), n, RowShape(layout.state_bytes, portion.room.state), ReadState{portion});
  }

  Session<Backend> session_;
  const size_t page_;
  uint64_t* total_ = nullptr;
  uint32_t* count_ = nullptr;
  uint8_t* flags_ = nullptr;
  uint32_t* selected_ = nullptr;
  Temporary temporary_;
  Buffer scratch_;

  bool changes_found_ = false;
  IsWanted wanted_{};
  size_t first_ = 0;  // The page is [first_, end_). Of its `found_` items, `given_` are out.
  size_t end_ = 0;
  size_t found_ = 0;
  size_t given_ = 0;
};

}  // namespace emberkv::detail
