// Runs the passes of restore.h, each over at most a page of items.
#pragma once

#include <random>

#include "src/checkpoint/snapshot/restore.h"
#include "src/checkpoint/snapshot/session.h"
#include "src/table/passes/entries.h"

namespace emberkv::detail {

template <class Backend>
class Writer final : public SnapshotWriter {
  using Scope = typename Session<Backend>::Scope;

 public:
  Writer(InternalTable<Backend>& table, const Training& training, const char* call, Stream stream)
      : session_(table, training, call, stream, Access::kWrite),
        page_(std::min(kMaxItems, std::max<size_t>(table.options().max_capacity, 1024))),
        scratch_(session_.take_scratch([&](Arena& arena) { lay_out(arena, page_); })) {
    fill(queue(), rejected_, 1, 0U);
  }

  ~Writer() override {
    session_.begin_closing();
    try {
      audit();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the table's next call fails likewise.
    }
  }

  TableCounters counters() override { return session_.counters(); }

  void contains(const Columns& keys, bool* found) override {
    for_each_page(keys, [&](const Restoring& page) {
      bring_in(page, false);
      queue().for_each(page.items.size, IsPresent{page, found + (page.items.keys - keys.keys)});
    });
  }

  void reserve(size_t capacity) override {
    const Scope scope(session_);
    session_.table.grow_to(session_.guard(),
                           std::min(capacity, session_.table.options().max_capacity));
  }

  bool was_written() override {
    const Scope scope(session_);
    const auto any_in = [&](Section section) {
      const IsWanted changed{session_.compared(), session_.training, {section, Since::kBaseline}};
      return session_.count(changed, total_) > 0;
    };
    if (auto* backing = session_.table.backing()) {
      backing->flush(session_.guard());
      return backing->entries().was_written_since(*backing->baseline) ||
             any_in(Section::kAdmission);
    }
    session_.compare(Comparison::kFindChanges);
    return any_in(Section::kEntries) || any_in(Section::kAdmission);
  }

  void clear() override {
    const Scope scope(session_);
    session_.table.empty(session_.guard());
    cleared_ = true;
    fill(queue(), session_.training.admission_words, session_.blocks() * kBlockWords, 0U);
  }

  void halve_scores(uint64_t times) override {
    if (times > 0) run(session_.capacity(), HalveScores{session_.root(), times});
  }

  void set_counters(const TableCounters& counters) override {
    const Scope scope(session_);
    session_.table.storage(session_.guard()).forget_refusals(queue());
    session_.table.load_time(session_.guard(), std::max<uint64_t>(counters.clock, 1),
                             counters.dates, !cleared_);
    run(1, SetCounters{session_.root(), session_.training, counters});
  }

  void vacate(const Columns& rows) override {
    unaudited_ = by_row_ = true;
    run(rows.size, VacateRow{restoring(rows)});
  }

  void place(const Columns& entries) override {
    unaudited_ = by_row_ = true;
    for_each_page(entries, [&](const Restoring& page) {
      queue().for_each(page.items.size, ClaimRow{page});
      write(page, false);
    });
  }

  void set_free_rows(size_t position, const Columns& rows) override {
    unaudited_ = by_row_ = true;
    run(rows.size, SetFreeRow{restoring(rows), position});
  }

  void set_refusals(const Columns& slots) override {
    run(slots.size, SetRefusal{restoring(slots)});
  }

  void erase(const Columns& keys) override {
    for_each_page_by_key(keys, [&](const Restoring& page) {
      bring_in(page, false);
      session_.table.remove(session_.guard(), [&] {
        queue().for_each(page.items.size, ReleaseKey{page});
        run_team(queue(), page.items.size, FreeNamed{write_of(page, {})});
      });
    });
  }

  void store(const Columns& entries, bool merges) override {
    for_each_page_by_key(entries, [&](const Restoring& page) {
      const size_t n = page.items.size;
      bring_in(page, true);
      Grouping grouping = grouping_;
      grouping.size = static_cast<uint32_t>(n);
      group_keys(queue(), page.items.keys, nullptr, Stability::kAnyOrder, grouping, temporary_);
      queue().for_each(n, LookUpKey{write_of(page, grouping.groups)});
      run_team(queue(), n, GiveRowsToNewKeys{page});
      write(page, merges);
    });
  }

  void set_admission(const Columns& blocks, bool merges) override {
    run(blocks.size * kBlockWords,
        SetAdmissionWord{restoring(blocks), session_.training.admission_words, session_.blocks(),
                         merges});
  }

  bool finish() override {
    const Scope scope(session_);
    audit();
    session_.set_baseline(Comparison::kAcceptAll);
    return fetch(queue(), rejected_) == 0;
  }

 private:
  const typename Backend::Queue& queue() const { return session_.queue(); }

  void lay_out(Arena& arena, size_t n) {
    total_ = arena.take<uint64_t>(1);
    rejected_ = arena.take<uint32_t>(1);
    rows_ = arena.take<RowNumber>(n);
    outcomes_ = arena.take<Outcome>(n);
    grouping_ = Grouping(arena, n);
    temporary_ = Temporary::take(arena, Backend::Queue::temporary_bytes(n));
  }

  Restoring restoring(const Columns& items) const {
    return {session_.root(), items, rejected_, rows_, outcomes_};
  }

  static Write write_of(const Restoring& page, const Groups& groups) {
    const auto n = static_cast<uint32_t>(page.items.size);
    return {page.root, ProbedBatch{n, page.items.keys, {}, page.rows, page.outcomes}, groups};
  }

  template <class Body>
  void run(size_t n, const Body& body) const {
    const Scope scope(session_);
    queue().for_each(n, body);
    queue().wait();
  }

  template <class Body>
  void for_each_page(const Columns& all, const Body& body) const {
    const Scope scope(session_);
    const RowLayout& layout = session_.layout();
    for (size_t first = 0; first < all.size; first += page_) {
      const auto from = [&](auto* column, size_t width = 1) {
        return column != nullptr ? column + first * width : nullptr;
      };
      body(restoring({std::min(page_, all.size - first), from(all.keys), from(all.scores),
                      from(all.pins), from(all.numbers), from(all.rows, layout.row_bytes),
                      from(all.state, layout.state_bytes), from(all.epochs)}));
    }
    queue().wait();
  }

  /// These passes rely on the size and the free stack.
  template <class Body>
  void for_each_page_by_key(const Columns& all, const Body& body) {
    const Scope scope(session_);
    if (by_row_) audit();
    unaudited_ = true;
    for_each_page(all, body);
  }

  void bring_in(const Restoring& page, bool adds) const {
    if (auto* backing = session_.table.backing()) {
      backing->bring_in(session_.guard(), {page.items.keys, page.items.size}, adds);
    }
  }

  void write(const Restoring& page, bool merges) const {
    queue().for_each(page.items.size, SetBookkeeping{page, merges});
    write_entries(queue(), session_.layout(), {page.root, page.items, page.rows, page.outcomes});
  }

  void audit() {
    if (!unaudited_) return;
    run_team(queue(), session_.capacity(), Audit{restoring({}), salt_});
    session_.table.set_size_bound(session_.guard(), fetch(queue(), &session_.root()->pool.size));
    unaudited_ = by_row_ = false;
  }

  Session<Backend> session_;
  const size_t page_;
  const uint64_t salt_ = mix_bits(std::random_device()());
  uint64_t* total_ = nullptr;
  uint32_t* rejected_ = nullptr;
  RowNumber* rows_ = nullptr;
  Outcome* outcomes_ = nullptr;
  Grouping grouping_;
  Temporary temporary_;
  Buffer scratch_;

  bool cleared_ = false;
  bool unaudited_ = false;
  bool by_row_ = false;
};

}  // namespace emberkv::detail
