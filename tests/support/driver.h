// Drives a table with host vectors. It poisons every output, and checks on each call that the
// table's several reports agree with one another.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "emberkv/hash_table.h"
#include "tests/support/array.h"
#include "tests/support/data.h"

namespace emberkv::testing {

/// Entries on the host.
template <class Value>
struct Listing {
  Keys keys;
  std::vector<Value> rows;
  Scores scores;

  std::map<Key, Score> score_by_key() const {
    std::map<Key, Score> map;
    for (std::size_t i = 0; i < keys.size(); ++i) map[keys[i]] = scores[i];
    return map;
  }

  friend bool operator==(const Listing& a, const Listing& b) {
    return a.keys == b.keys && a.scores == b.scores && bits_of(a.rows) == bits_of(b.rows);
  }
};

template <class Value>
struct Input {
  Keys keys;
  std::vector<Value> rows = {};  // If empty, rows_of(keys).
  Scores scores = {};
  bool distinct = false;
  std::vector<std::uint8_t> accumulate = {};
};

template <class Value>
struct Reply {
  Outcomes outcomes;
  Scores scores;
  std::vector<RowNumber> row_numbers;
  std::vector<Value*> addresses;
  std::vector<Value> rows;  // The row buffer after the call.
  Listing<Value> evicted;
};

template <class Value = std::int32_t>
class Driver {
 public:
  using Call = detail::Call;

  explicit Driver(const Options& options) : table(options), stream(options.device) {}
  explicit Driver(HashTable<Value> handle) : table(std::move(handle)), stream(table.device()) {}

  Reply<Value> call(Call call, const Input<Value>& input) {
    const std::size_t n = input.keys.size();
    const bool only_reads_rows = call == Call::kFind || call == Call::kFindAndUpdate;
    const Array<Key> keys(device(), input.keys);
    const Array<Score> scores(device(), input.scores);
    const Array<std::uint8_t> flags(device(), input.accumulate);
    Array<Value> rows(device(), n * table.dim(), offset);
    if (!only_reads_rows) {
      rows.write(input.rows.empty() ? rows_of<Value>(input.keys, table.dim()) : input.rows);
    }
    const Reports reports(device(), n);
    const Room evicted(*this, call == Call::kInsertAndEvict ? n : 0);
    const Array<char> workspace(device(), lend_workspace ? table.workspace_bytes(n) : 0, 1);

    run([&](Stream on) {
      dispatch(call, {keys.data(), n, scores.data(), input.distinct}, rows.data(),
               reinterpret_cast<const bool*>(flags.data()), evicted.entries(), reports.results(),
               {on, {workspace.data(), workspace.size()}});
    });

    workspace.read();
    Reply<Value> reply = reports.read(input.keys, call != Call::kErase);
    reply.rows = rows.read();
    if (call == Call::kInsertAndEvict) reply.evicted = evicted.read();
    return reply;
  }

  Reply<Value> insert(const Keys& keys, const Scores& scores = {}) {
    return call(Call::kInsertAndEvict, {keys, {}, scores});
  }
  Reply<Value> find(const Keys& keys) { return call(Call::kFind, {keys}); }
  Outcomes erase(const Keys& keys) { return call(Call::kErase, {keys}).outcomes; }

  std::vector<std::uint8_t> contains(const Keys& host_keys) {
    const Array<Key> keys(device(), host_keys);
    const Array<std::uint8_t> found(device(), keys.size());
    run([&](Stream on) {
      table.contains({keys.data(), keys.size()}, reinterpret_cast<bool*>(found.data()), on);
    });
    return found.read();
  }

  /// It stays under way until the next: no call shares its stream or the address of its keys.
  void prefetch(const Keys& keys) {
    prefetched_ = std::make_unique<Array<Key>>(device(), keys);
    table.prefetch({prefetched_->data(), keys.size()}, side.get());
    side.wait();
  }

  /// For calls that hand out up to n entries.
  Listing<Value> list(std::size_t n, const std::function<void(const Entries<Value>&, Stream)>& f) {
    const Room room(*this, n);
    run([&](Stream on) { f(room.entries(), on); });
    return room.read();
  }

  /// For calls that give a count.
  std::size_t count(const std::function<void(std::size_t*, Stream)>& f) {
    const Array<std::size_t> counter(device(), 1);
    run([&](Stream on) { f(counter.data(), on); });
    return counter.value();
  }

  Listing<Value> page(Page page, const Filter& filter = {}) {
    return list(page.size,
                [&](const auto& out, Stream on) { table.export_batch(page, out, filter, on); });
  }
  Listing<Value> contents() { return page({0, table.capacity()}); }

  Listing<Value> evict(std::size_t n) {
    return list(n, [&](const auto& out, Stream on) { table.evict(n, out, on); });
  }

  Keys sorted_keys() {
    Keys keys = contents().keys;
    std::sort(keys.begin(), keys.end());
    return keys;
  }

  /// Runs calls and waits for them.
  void run(const std::function<void(Stream)>& calls) {
    if (through_graphs) return Graph(stream, [&] { calls(stream.get()); }).replay();
    calls(stream.get());
    stream.wait();
  }

  Device device() const { return table.device(); }

  HashTable<Value> table;
  TestStream stream;
  TestStream side{device()};
  std::size_t offset = 0;  // Of row buffers, in elements.
  bool lend_workspace = false;
  bool through_graphs = false;

 private:
  struct Room {
    Room(const Driver& driver, std::size_t n)
        : dim(driver.table.dim()),
          count(driver.device(), 1),
          keys(driver.device(), n),
          rows(driver.device(), n * dim, driver.offset),
          scores(driver.device(), n) {}

    Entries<Value> entries() const {
      return {count.data(), keys.data(), rows.data(), scores.data()};
    }

    Listing<Value> read() const {
      const std::size_t n = count.value();
      EXPECT_LE(n, keys.size());
      return {keys.read(n), rows.read(n * dim), scores.read(n)};
    }

    std::size_t dim;
    Array<std::size_t> count;
    Array<Key> keys;
    Array<Value> rows;
    Array<Score> scores;
  };

  struct Reports {
    Reports(Device device, std::size_t n)
        : outcomes(device, n),
          scores(device, n),
          row_numbers(device, n),
          addresses(device, n),
          missed_count(device, 1),
          missed_keys(device, n),
          missed_positions(device, n) {}

    Results<Value> results() const {
      return {outcomes.data(), scores.data(), row_numbers.data(), addresses.data(),
              Missed{missed_count.data(), missed_keys.data(), missed_positions.data()}};
    }

    Reply<Value> read(const Keys& keys, bool in_full) const {
      Reply<Value> reply;
      reply.outcomes = outcomes.read();
      if (!in_full) return reply;
      reply.scores = scores.read();
      reply.row_numbers = row_numbers.read();
      reply.addresses = addresses.read();

      Keys keys_outside;
      std::vector<std::uint32_t> positions_outside;
      std::size_t contradictions = 0;
      for (std::uint32_t i = 0; i < keys.size(); ++i) {
        const bool outside = reply.outcomes[i] == kAbsent || reply.outcomes[i] == kRefused;
        if (outside != (reply.row_numbers[i] == kNoRow) ||
            outside != (reply.addresses[i] == nullptr) || (outside && reply.scores[i] != 0)) {
          ++contradictions;
        }
        if (!outside) continue;
        keys_outside.push_back(keys[i]);
        positions_outside.push_back(i);
      }
      EXPECT_EQ(contradictions, 0U);
      EXPECT_EQ(missed_keys.read(missed_count.value()), keys_outside);
      EXPECT_EQ(missed_positions.read(missed_count.value()), positions_outside);
      return reply;
    }

    Array<Outcome> outcomes;
    Array<Score> scores;
    Array<RowNumber> row_numbers;
    Array<Value*> addresses;
    Array<std::size_t> missed_count;
    Array<Key> missed_keys;
    Array<std::uint32_t> missed_positions;
  };

  void dispatch(Call call, const Batch& batch, Value* rows, const bool* accumulate,
                const Entries<Value>& evicted, const Results<Value>& results, const Context& on) {
    switch (call) {
        // clang-format off
      case Call::kFind:           return table.find(batch, rows, results, on);
      case Call::kLocate:         return table.find(batch, results, on);
      case Call::kFindAndUpdate:  return table.find_and_update(batch, rows, results, on);
      case Call::kFindOrInsert:   return table.find_or_insert(batch, rows, results, on);
      case Call::kLocateOrInsert: return table.find_or_insert(batch, results, on);
      case Call::kInsertOrAssign: return table.insert_or_assign(batch, rows, results, on);
      case Call::kInsertAndEvict: return table.insert_and_evict(batch, rows, evicted, results, on);
      case Call::kAssign:         return table.assign(batch, rows, results, on);
      case Call::kAssignScores:   return table.assign_scores(batch, results, on);
      case Call::kScatterAdd:     return table.scatter_add(batch, rows, results, on);
      case Call::kAccumOrAssign:  return table.accum_or_assign(batch, rows, accumulate, results, on);
      case Call::kErase:          return table.erase(batch, results.outcomes, on);
      case Call::kPin:            return table.pin(batch, results, on);
      case Call::kUnpin:          return table.unpin(batch, results, on);
      default:                    FAIL() << "the driver does not make this call";
        // clang-format on
    }
  }

  std::unique_ptr<Array<Key>> prefetched_;
};

using Call = detail::Call;

inline const std::vector<Call> kInsertingCalls = {Call::kInsertOrAssign, Call::kInsertAndEvict,
                                                  Call::kFindOrInsert, Call::kLocateOrInsert,
                                                  Call::kAccumOrAssign};
inline const std::vector<Call> kBatchCalls =
    joined(kInsertingCalls,
           {Call::kFind, Call::kLocate, Call::kFindAndUpdate, Call::kAssign, Call::kAssignScores,
            Call::kScatterAdd, Call::kPin, Call::kUnpin, Call::kErase});

/// An input that any call accepts. accum_or_assign inserts all of it.
inline Input<std::int32_t> plain_input(const Keys& keys) {
  return {keys, {}, {}, false, std::vector<std::uint8_t>(keys.size(), 0)};
}

extern template class Driver<std::int32_t>;

}  // namespace emberkv::testing
