// Calls a table through HashTableBase, as TensorFlow Recommenders Addons does, from host vectors.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "merlin_hashtable.cuh"
#include "tests/support/array.h"
#include "tests/support/data.h"

namespace emberkv::testing {
struct CpuTag {};
}  // namespace emberkv::testing

template <>
inline constexpr emberkv::Device emberkv::detail::kMerlinDevice<emberkv::testing::CpuTag> =
    emberkv::Device::kCpu;

namespace emberkv::testing {

using nv::merlin::EvictStrategy;
using nv::merlin::HashTableOptions;
using nv::merlin::MerlinException;

using Row = std::int32_t;
using Rows = std::vector<Row>;
using Flags = std::vector<std::uint8_t>;
using ScoresByKey = std::map<Key, Score>;

inline constexpr std::size_t kDim = 3;

inline HashTableOptions sized(std::size_t init_capacity, std::size_t max_capacity = 0) {
  HashTableOptions options;
  options.init_capacity = init_capacity;
  options.max_capacity = std::max(init_capacity, max_capacity);
  options.max_hbm_for_vectors = nv::merlin::GB(1);
  options.max_bucket_size = 8;
  options.dim = kDim;
  return options;
}

inline bool* bools(const Array<std::uint8_t>& flags) {
  return reinterpret_cast<bool*>(flags.data());
}

template <int kStrategy, class S = Score, class V = Row>
std::unique_ptr<nv::merlin::HashTableBase<Key, V, S>> table_on(Device device) {
  if (device == Device::kGpu)
    return std::make_unique<nv::merlin::HashTable<Key, V, S, kStrategy>>();
  return std::make_unique<nv::merlin::HashTable<Key, V, S, kStrategy, CpuTag>>();
}

/// Each call has finished when it returns. Unless it is told otherwise, a key's row is rows_of it.
template <int kStrategy, class S = Score>
struct Client {
  using Given = std::vector<S>;

  Client(Device device, const HashTableOptions& options,
         nv::merlin::BaseAllocator* allocator = nullptr)
      : device(device), stream(device), table(table_on<kStrategy, S>(device)) {
    table->init(options, allocator);
  }

  /// The arguments of a call, on the device. Outputs start as poison.
  struct Arguments {
    Arguments(const Client& client, const Keys& keys, const Given& scores = {})
        : n(keys.size()),
          keys(client.device, keys),
          rows(client.device, rows_of(keys, kDim)),
          scores(client.device, scores),
          flags(client.device, n),
          addresses(client.device, n),
          locks(client.device, n) {}

    std::size_t n;
    Array<Key> keys;
    Array<Row> rows;
    Array<S> scores;
    Array<std::uint8_t> flags;
    Array<Row*> addresses;
    Array<Key*> locks;
  };

  void insert(const Keys& keys, const Given& scores = {}, bool unique = true,
              bool as_given = false) {
    const Arguments a(*this, keys, scores);
    table->insert_or_assign(a.n, a.keys.data(), a.rows.data(), a.scores.data(), stream.get(),
                            unique, as_given);
    stream.wait();
  }

  /// Returns the keys that left, whose rows it checks.
  ScoresByKey insert_and_evict(const Keys& keys, const Given& scores = {}) {
    const Arguments a(*this, keys, scores);
    const Outputs out(device, a.n);
    return out.read(table->insert_and_evict(a.n, a.keys.data(), a.rows.data(), a.scores.data(),
                                            out.keys.data(), out.rows.data(), out.scores.data(),
                                            stream.get()));
  }

  void accumulate(const Keys& keys, const Rows& deltas, const Flags& flags,
                  const Given& scores = {}) {
    Arguments a(*this, keys, scores);
    a.rows.write(deltas);
    a.flags.write(flags);
    table->accum_or_assign(a.n, a.keys.data(), a.rows.data(), bools(a.flags), a.scores.data(),
                           stream.get());
    stream.wait();
  }

  Rows find(const Keys& keys) {
    const Arguments a(*this, keys);
    const Array<Row> rows(device, a.n * kDim);
    table->find(a.n, a.keys.data(), rows.data(), bools(a.flags), nullptr, stream.get());
    stream.wait();
    return rows.read();
  }

  /// Of absent keys, poison.
  Given scores_of(const Keys& keys) {
    const Arguments a(*this, keys, Given(keys.size(), poison<S>()));
    table->find(a.n, a.keys.data(), a.rows.data(), bools(a.flags), a.scores.data(), stream.get());
    stream.wait();
    return a.scores.read();
  }

  void erase(const Keys& keys) {
    const Arguments a(*this, keys);
    table->erase(a.n, a.keys.data(), stream.get());
    stream.wait();
  }

  /// The keys of a page, whose rows it checks.
  ScoresByKey exported(std::size_t offset, std::size_t n) {
    const Outputs out(device, n);
    return out.read(table->export_batch(n, offset, out.keys.data(), out.rows.data(),
                                        out.scores.data(), stream.get()));
  }
  ScoresByKey contents() { return exported(0, table->capacity()); }

  struct Outputs {
    Outputs(Device device, std::size_t n)
        : keys(device, n), rows(device, n * kDim), scores(device, n) {}

    ScoresByKey read(std::size_t count) const {
      const Keys read_keys = keys.read(count);
      const Given read_scores = scores.read(count);
      EXPECT_EQ(rows.read(count * kDim), rows_of(read_keys, kDim));
      ScoresByKey entries;
      for (std::size_t i = 0; i < count; ++i) entries[read_keys.at(i)] = read_scores.at(i);
      EXPECT_EQ(entries.size(), count);
      return entries;
    }

    Array<Key> keys;
    Array<Row> rows;
    Array<S> scores;
  };

  Device device;
  TestStream stream;
  std::unique_ptr<nv::merlin::HashTableBase<Key, Row, S>> table;
};

using LruClient = Client<EvictStrategy::kLru>;
using CustomClient = Client<EvictStrategy::kCustomized>;

inline Keys keys_in(const ScoresByKey& entries) {
  Keys keys;
  for (const auto& entry : entries) keys.push_back(entry.first);
  return keys;
}

}  // namespace emberkv::testing
