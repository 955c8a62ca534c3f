// What can stand behind a table, to hold the keys that it has no room for.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "emberkv/errors.h"
#include "emberkv/types.h"

namespace emberkv {

namespace detail {
class StoreClient;
}

/// A store has failed, is in use, or holds something other than the table's own keys.
class StoreError : public Error {
 public:
  using Error::Error;
};

/// Maps keys to strings of bytes, a batch at a time. Use DiskStore, or implement this for a store
/// of your own, and set Options::store. docs/store.md describes what the table then does.
///
/// A store serves one table, which calls it from several threads at once. A call must see what the
/// calls that have returned did. Nothing need be durable, because checkpoints hold the keys.
///
/// A call that fails must throw. The table passes the exception on, and repeats the call later.
class Store {
 public:
  using Keys = std::vector<Key>;  ///< Distinct, and in rising order when the table gives them.
  using Values = std::vector<std::string>;  ///< One for each key. No stored value is empty.

  struct Page {
    Keys keys;
    Values values;
  };

  /// Each call gives more of the store's keys, and an empty page at the end.
  using Cursor = std::function<Page()>;

  virtual ~Store() = default;

  /// Returns each key's value, in their order, or an empty string if the key is absent.
  virtual Values get(const Keys& keys) = 0;

  /// Stores the values, in place of any that the keys had.
  virtual void put(const Keys& keys, const Values& values) = 0;

  /// Removes those of the keys that are present.
  virtual void erase(const Keys& keys) = 0;

  /// Goes through all keys, once each, in any order. Meanwhile the table may erase keys that the
  /// cursor has given.
  virtual Cursor scan() = 0;

  /// Removes all keys. By default it scans and erases them.
  virtual void clear();

  /// Comes before all other calls. `owner` identifies the table, and the tables that are loaded
  /// from its checkpoints. The table then clears the store if it has keys of that owner, and
  /// refuses it if it has any others.
  virtual void open(std::uint64_t /*owner*/) {}

  /// Comes after all other calls, if open() has succeeded.
  virtual void close() noexcept {}

 private:
  friend detail::StoreClient;
  std::atomic<bool> in_use_ = false;
};

}  // namespace emberkv
