// Goes through a table's row numbers a page at a time, and copies out the items that a query wants.
#pragma once

#include "src/checkpoint/snapshot/session.h"
#include "src/table/passes/entries.h"

namespace emberkv::detail {

struct FlagWanted {
  EMBERKV_SHARED void operator()(size_t i) const { flags[i] = wanted(first + i) ? 1 : 0; }

  IsWanted wanted;
  size_t first;
  uint8_t* flags;
};

/// Reads an item of any section but kEntries.
struct ReadItem : EntryTransfer {
  EMBERKV_SHARED CopyJob operator()(size_t j) const {
    const RowNumber number = list[j];
    const size_t i = at + j;
    if (section == Section::kErased) {
      columns.keys[i] = compared.saved_row(number).key;
      return {};
    }
    const Pool& pool = root->pool;
    columns.numbers[i] = section == Section::kFreeRows ? pool.free_rows[number] : number;
    if (section == Section::kRefusals) columns.scores[i] = pool.refusals[number];
    if (section != Section::kAdmission) return {};
    return {columns.rows + i * kBlockBytes, admission + number * kBlockBytes};
  }

  Compared compared;
  Section section;
  const std::byte* admission;
};

template <class Backend>
class Reader : public SnapshotReader {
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
      copy_out({session_.root(), {first_, selected_ + given_}, room, filled}, n);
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

 protected:
  using Scope = typename Session<Backend>::Scope;

  Session<Backend> session_;

 private:
  IsWanted test_for(const Query& query) {
    if (query.since == Since::kBaseline && query.section != Section::kAdmission &&
        !changes_found_) {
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

  void copy_out(const EntryTransfer& transfer, size_t n) const {
    const Section section = wanted_.query.section;
    if (section == Section::kEntries)
      return read_entries(session_.queue(), session_.layout(), transfer, n);
    const auto* admission = reinterpret_cast<const std::byte*>(session_.training.admission_words);
    copy_rows<Direction::kOutOfTable>(session_.queue(), n,
                                      RowShape(kBlockBytes, transfer.columns.rows),
                                      ReadItem{transfer, session_.compared(), section, admission});
  }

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
