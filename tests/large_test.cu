// Tables whose offsets pass 32 bits. Each test is skipped on a card that is too small for it.
#include "emberkv/custom.h"
#include "tests/support/driver.h"

namespace emberkv::testing {
namespace {

constexpr std::size_t kStep = 1 << 20;

template <class Value>
__device__ Value element_of(Key key, std::size_t column) {
  return static_cast<Value>(detail::mix_bits(key * 64 + column + 1));
}

template <class Value>
struct MakeBatch {
  __device__ void operator()(std::size_t i) const {
    keys[i / dim] = first + static_cast<Key>(i / dim);
    rows[i] = element_of<Value>(first + static_cast<Key>(i / dim), i % dim);
  }

  Key first;
  Key* keys;
  Value* rows;
  std::size_t dim;
};

template <class Value>
struct IsRight {
  __device__ bool operator()(std::size_t i) const {
    return rows[i] == element_of<Value>(keys[i / dim], i % dim);
  }

  const Key* keys;
  const Value* rows;
  std::size_t dim;
};

class Large : public OnGpu {
 protected:
  template <class Value>
  static void fill_and_read_back(std::size_t capacity, std::size_t dim) {
    if (free_gpu_bytes() < capacity * (48 + dim * sizeof(Value)) + (std::size_t{1} << 30)) {
      GTEST_SKIP() << "the GPU has too little free memory";
    }
    HashTable<Value> table(options(capacity, dim));
    const detail::CudaPasses passes(nullptr);
    const Array<Key> keys(Device::kGpu, kStep);
    const Array<Value> rows(Device::kGpu, kStep * dim);
    const Array<Value> found(Device::kGpu, kStep * dim);
    const Array<std::size_t> count(Device::kGpu, 1);
    const Array<std::uint64_t> right(Device::kGpu, std::vector<std::uint64_t>{0});
    const Batch batch{keys.data(), kStep, nullptr, true};
    const auto make_batch = [&](std::size_t first) {
      passes.for_each(rows.size(),
                      MakeBatch<Value>{static_cast<Key>(first), keys.data(), rows.data(), dim});
    };
    const auto count_right = [&] {
      passes.count(found.size(), IsRight<Value>{keys.data(), found.data(), dim}, {right.data()});
    };

    for (std::size_t first = 0; first < capacity; first += kStep) {
      make_batch(first);
      table.insert_or_assign(batch, rows.data());
    }
    std::size_t exported = 0;
    for (std::size_t first = 0; first < capacity; first += kStep) {
      make_batch(first);
      table.find(batch, found.data());
      count_right();
      table.export_batch({first, kStep}, {count.data(), keys.data(), found.data()});
      count_right();
      ASSERT_EQ(table.size(), capacity);
      exported += count.value();
    }
    EXPECT_EQ(exported, capacity);
    EXPECT_EQ(right.value(), 2 * capacity * dim);

    // Eviction, by sample and exactly, at the far end of the row numbers too.
    make_batch(capacity);
    table.insert_or_assign(batch, rows.data());
    table.evict(kStep, {count.data(), keys.data(), found.data()});
    count_right();
    EXPECT_EQ(table.size(), capacity - kStep);
    EXPECT_EQ(table.statistics().evictions, 2 * kStep);
    EXPECT_EQ(right.value(), (2 * capacity + kStep) * dim);
  }
};

TEST_F(Large, MoreThanFourBillionElements) {
  fill_and_read_back<std::uint32_t>((std::size_t{1} << 26) + kStep, 64);
}

TEST_F(Large, MoreThanTwoBillionKeys) {
  fill_and_read_back<std::uint8_t>((std::size_t{1} << 31) + kStep, 1);
}

}  // namespace
}  // namespace emberkv::testing
