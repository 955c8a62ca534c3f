// The contract, written again on std::map. It shares no code with the table.
//
// The model is told which keys the table evicted, since the contract leaves that open. It checks
// that they were allowed and how cold they were. It is also told how many of a key's refused uses
// the table has remembered. It predicts everything else.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "tests/support/driver.h"

namespace emberkv::testing {

class Model {
 public:
  using Value = std::int32_t;
  using Row = std::vector<Value>;

  struct Entry {
    Row row;
    Score score = 0;
    std::size_t pins = 0;
    std::uint64_t epoch = 0;
    RowNumber row_number = kNoRow;  // Learnt from the table, and then held to.
  };

  explicit Model(const Options& options);

  /// Follows a call on a batch. `after` is what the table then held.
  void follow(Call call, const Input<Value>& input, const Reply<Value>& reply,
              const Listing<Value>& after);

  void follow_evict(std::size_t n, const Listing<Value>& evicted);
  std::size_t erase_where(const std::function<bool(Key, const Entry&)>& test);
  std::size_t expire(std::uint64_t age);
  std::vector<std::uint8_t> contains(const Keys& keys);
  void clear();
  void reserve(std::size_t capacity);
  void set_epoch(std::uint32_t epoch) { epoch_ = epoch; }

  static bool matches(const Filter& filter, Key key, const Entry& entry);
  void expect_listing(const Listing<Value>& listing, const Filter& filter = {}) const;
  void expect_statistics(const Statistics& statistics) const;

  const std::map<Key, Entry>& entries() const { return entries_; }

  /// Over all sampled victims, the mean share of evictable keys that were colder: 0 is exact.
  double victim_warmth() const;

 private:
  /// The positions of each key in a batch.
  using Occurrences = std::map<Key, std::vector<std::size_t>>;

  Row row_at(const std::vector<Value>& rows, std::size_t position) const;
  Score score_after(Score old, const Input<Value>& input, std::size_t position,
                    std::size_t uses) const;
  Outcome follow_resident(Call call, const Input<Value>& input, Key key,
                          const std::vector<std::size_t>& positions);
  std::map<Key, Entry> newcomers(Call call, const Input<Value>& input,
                                 const Occurrences& batch) const;
  void learn_refused_uses(std::map<Key, Entry>& newcomers, const Listing<Value>& listing,
                          bool halved) const;
  std::map<Key, Entry> admit(const std::map<Key, Entry>& newcomers, const Occurrences& batch,
                             const Listing<Value>& after);
  void expect_fair(const std::vector<Score>& spared, const std::vector<Score>& victims,
                   const std::vector<Score>& admitted, const std::vector<Score>& refused);
  void expect_same(const Listing<Value>& listing, const std::map<Key, Entry>& expected) const;
  void expect_reply(Call call, const Input<Value>& input, const Reply<Value>& reply,
                    const std::map<Key, Outcome>& outcomes);
  bool halves_after(std::size_t uses) const;
  void tick(std::size_t uses);

  Options options_;
  std::map<Key, Entry> entries_;
  std::map<Key, Score> refused_uses_;  // The most that the table may remember.
  Statistics statistics_;
  std::uint64_t clock_ = 1;
  std::uint64_t epoch_ = 0;
  std::size_t uses_since_decay_ = 0;
  double warmth_sum_ = 0;
  std::size_t victims_seen_ = 0;
};

}  // namespace emberkv::testing
