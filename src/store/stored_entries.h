// A table's entries as the values of its store. Each is a Header, the row, and the row's state.
//
// What would change every entry changes none in the store. The entry says when it was written, and
// catches up when it is read: with the halvings of LFU's counts, with a reset of the optimizer's
// state, and with a clear(). For that, time is cut into *generations*.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "emberkv/detail/table/dates.h"
#include "src/store/client.h"
#include "src/store/columns.h"

namespace emberkv::detail {

/// What a delta needs to know of the time since a save.
struct StoreBaseline {
  static constexpr std::size_t kMostErased = std::size_t{1} << 24;

  std::uint32_t generation;
  std::vector<Key> erased = {};
  bool complete = true;  // Not after a clear(), or more than kMostErased erasures.
};

class StoredEntries;

/// Where a table's store comes from. A loaded table has only the `owner` of the one that was saved.
struct StoreOrigin {
  std::uint64_t owner = 0;

  // A table that takes another's place also takes its store, with all the keys in it.
  std::shared_ptr<StoredEntries> entries = nullptr;
  std::uint64_t size = 0;
  std::uint64_t halvings = 0;  // The Pool's.
};

/// One entry, as it is now. The bytes are those of the value that it was read from.
struct StoredEntry {
  Key key;
  Score score;
  std::uint32_t pins;
  std::uint32_t epoch;
  std::uint32_t generation;  // Of its last change.
  const char* row;
  const char* state;  // Null if it is all zeros.
};

/// The table's lock guards it, except that scans may overlap one another.
class StoredEntries : public std::enable_shared_from_this<StoredEntries> {
 public:
  /// Gives the next entry, which lasts until the next call, or null at the end.
  using Cursor = std::function<const StoredEntry*()>;

  /// Leaves the store empty, or throws StoreError. An `owner` of 0 draws a new one.
  StoredEntries(std::shared_ptr<Store> store, std::uint64_t owner, std::size_t row_bytes,
                std::size_t state_bytes);

  std::uint64_t owner() const { return owner_; }
  StoreClient& client() const { return *client_; }

  // `halvings` is always the pool's.

  /// False if the value is empty, or from before a clear().
  bool is_entry(Key key, const std::string& value) const;
  StoredEntry decode(Key key, const std::string& value, std::uint64_t halvings) const;
  void copy(const StoredEntry& entry, const Columns& to, std::size_t i) const;

  /// Differs, nearly always, for entries that differ. It is never 0.
  std::uint64_t fingerprint(const Columns& entries, std::size_t i) const;

  // Call client().wait_for_room() before these two. They then throw only std::bad_alloc.
  void write(const Columns& entries, std::vector<std::size_t> positions, std::uint64_t halvings);
  void erase(std::vector<Key> keys);

  /// Throws StoreError unless it finds `size` entries.
  Cursor scan(std::uint64_t size, std::uint64_t halvings);

  /// The entries are gone even if it throws.
  void clear();

  /// All entries now have this much state, all zeros.
  void renew_state(std::size_t state_bytes);

  /// Does for the entries what DateRow does for the table's keys.
  void date(const Dating& dating);

  /// It follows the erasures for as long as it lives.
  std::shared_ptr<StoreBaseline> begin_baseline();
  bool was_written_since(const StoreBaseline& baseline) const {
    return last_written_ > baseline.generation;
  }

 private:
  struct Header;

  Header header_of(Key key, const std::string& value) const;
  Header dated(Header header) const;
  std::vector<std::shared_ptr<StoreBaseline>> complete_baselines() const;

  const std::uint64_t owner_;
  const std::shared_ptr<StoreClient> client_;
  const std::size_t row_bytes_;
  std::size_t state_bytes_;

  // Generations.
  std::uint32_t now_ = 1;
  std::uint32_t last_written_ = 0;
  std::uint32_t cleared_before_ = 0;
  std::uint32_t state_since_ = 0;

  /// Each is for the entries that were written before its generation.
  std::list<std::pair<std::uint32_t, Dating>> datings_;
  std::vector<std::weak_ptr<StoreBaseline>> baselines_;
};

}  // namespace emberkv::detail
