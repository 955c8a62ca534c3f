// The CPU backend on one thread, beside absl::flat_hash_map over a flat array of rows.
#include <absl/container/flat_hash_map.h>

#include <cstring>

#include "benchmark/harness.h"
#include "benchmark/workload.h"
#include "emberkv/hash_table.h"

namespace emberkv::bench {
namespace {

constexpr size_t kDefaultCapacity = size_t{1} << 23;

/// Gives the rival the same huge pages that a table gets.
template <class T>
struct SameMemory {
  using value_type = T;

  SameMemory() = default;
  template <class U>
  SameMemory(const SameMemory<U>& /*other*/) {}

  T* allocate(size_t n) {
    void* memory = default_allocator()->allocate(MemoryKind::kHost, n * sizeof(T), nullptr);
    if (memory == nullptr) throw std::bad_alloc();
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, size_t n) {
    default_allocator()->deallocate(MemoryKind::kHost, memory, n * sizeof(T), nullptr);
  }

  friend bool operator==(SameMemory /*a*/, SameMemory /*b*/) { return true; }
  friend bool operator!=(SameMemory /*a*/, SameMemory /*b*/) { return false; }
};

class MapOfRows {
 public:
  explicit MapOfRows(const Options& options) : dim_(options.dim) {
    numbers_.reserve(options.capacity);
    rows_.reserve(options.capacity * dim_);
  }

  /// The keys are new.
  void insert_or_assign(const Batch& batch, const float* rows) {
    for (size_t i = 0; i < batch.size; ++i) {
      numbers_.emplace(batch.keys[i], static_cast<RowNumber>(numbers_.size()));
    }
    rows_.insert(rows_.end(), rows, rows + batch.size * dim_);
  }

  void find(const Batch& batch, float* rows) const {
    for (size_t i = 0; i < batch.size; ++i) {
      const auto found = numbers_.find(batch.keys[i]);
      if (found == numbers_.end()) continue;
      std::memcpy(rows + i * dim_, &rows_[found->second * dim_], dim_ * sizeof(float));
    }
  }

 private:
  size_t dim_;
  absl::flat_hash_map<Key, RowNumber, absl::Hash<Key>, std::equal_to<>,
                      SameMemory<std::pair<const Key, RowNumber>>>
      numbers_;
  std::vector<float, SameMemory<float>> rows_;
};

template <class Store>
double time_find(benchmark::State& state, const Settings& settings, size_t dim) {
  Options options;
  options.capacity = settings.capacity != 0 ? settings.capacity : kDefaultCapacity;
  options.dim = dim;
  options.device = Device::kCpu;
  options.threads = 1;
  Store store(options);

  const size_t n = std::min(settings.batch, options.capacity);
  std::vector<Key> keys(n);
  std::vector<float> expected(n * dim);
  const auto make_batch = [&](const Draw& draw) {
    for (size_t i = 0; i < n; ++i) {
      keys[i] = draw.key(i);
      for (size_t c = 0; c < dim; ++c) expected[i * dim + c] = element_of(keys[i], c);
    }
  };
  for (size_t inserted = 0; inserted < options.capacity; inserted += n) {
    make_batch({Mix::kNew, inserted, 0, 0});
    store.insert_or_assign({keys.data(), std::min(n, options.capacity - inserted), nullptr, true},
                           expected.data());
  }

  std::vector<float> rows(n * dim);
  uint64_t seed = 0;
  report_rates(state, n, sizeof(Key) + 2 * dim * sizeof(float));
  return median_of(settings.samples, [&] {
    make_batch({Mix::kResident, options.capacity, options.capacity, ++seed});
    const double seconds = seconds_for([&] { store.find({keys.data(), n}, rows.data()); });
    require(rows == expected, "each key's row");
    return seconds;
  });
}

}  // namespace

void add_cpu_cases(const Settings& settings) {
  const size_t dim = settings.main_dim();
  const std::string suffix = "/dim:" + std::to_string(dim);
  add_case("cpu_find" + suffix,
           [=](auto& state) { return time_find<HashTable<float>>(state, settings, dim); });
  add_case("cpu_find_absl" + suffix,
           [=](auto& state) { return time_find<MapOfRows>(state, settings, dim); });
}

}  // namespace emberkv::bench
