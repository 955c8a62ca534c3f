// Reads a table that has a store. Its entries come from the store, and have no row numbers.
#pragma once

#include "src/checkpoint/snapshot/reader.h"

namespace emberkv::detail {

/// Its queries must take all hashes, because each costs a scan of the store.
template <class Backend>
class StoreReader final : public Reader<Backend> {
  using Base = Reader<Backend>;
  using Base::session_;
  using typename Base::Scope;

 public:
  using Base::Base;

  size_t count(const Query& query) override {
    if (query.section == Section::kAdmission) return Base::count(query);
    if (query.section == Section::kErased) return baseline().erased.size();
    if (query.since == Since::kEmpty) return this->counters().size;
    start(query);
    size_t changed = 0;
    for (; coming_ != nullptr; coming_ = next_entry()) ++changed;
    return changed;
  }

  void start(const Query& query) override {
    query_ = query;
    given_ = 0;
    if (query.section == Section::kAdmission) return Base::start(query);
    if (query.section != Section::kEntries) return;
    const Scope scope(session_);
    unchanged_through_ = query.since == Since::kBaseline ? baseline().generation : 0;
    entries_ = session_.table.backing()->scan(session_.guard());
    coming_ = next_entry();
  }

  size_t next(const Columns& room) override {
    if (query_.section == Section::kAdmission) return Base::next(room);
    size_t filled = 0;
    if (query_.section == Section::kErased) {
      const std::vector<Key>& erased = baseline().erased;
      while (filled < room.size && given_ < erased.size()) room.keys[filled++] = erased[given_++];
      return filled;
    }
    // It reads one ahead, so that the last entry brings the scan to its end and its check.
    for (; filled < room.size && coming_ != nullptr; coming_ = next_entry()) {
      session_.table.backing()->entries().copy(*coming_, room, filled++);
    }
    return filled;
  }

 private:
  const StoreBaseline& baseline() const {
    const std::shared_ptr<StoreBaseline>& baseline = session_.store_baseline();
    if (baseline != nullptr && baseline->complete) return *baseline;
    throw InvalidArgument(
        "the table needs a full save first, because it has a store, and was cleared or lost more "
        "than 2^24 keys since the last one");
  }

  const StoredEntry* next_entry() const {
    const StoredEntry* entry = entries_();
    while (entry != nullptr && entry->generation <= unchanged_through_) entry = entries_();
    return entry;
  }

  Query query_{};
  StoredEntries::Cursor entries_;
  const StoredEntry* coming_ = nullptr;
  uint32_t unchanged_through_ = 0;
  size_t given_ = 0;
};

}  // namespace emberkv::detail
