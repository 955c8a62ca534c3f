// The calls that take a functor. Those are device functions, so these tests need a GPU.
#include "tests/merlin/client.h"

namespace emberkv::testing {
namespace {

using Narrow = std::uint32_t;

template <class K, class S>
struct OddAndCold {
  __device__ bool operator()(const K& key, S& score, const K& pattern, const S& threshold) {
    return key % 2 == pattern && score < threshold;
  }
};

/// The lanes go through one another's rows together.
struct HasNegativeElement {
  template <int kLanes>
  __device__ bool operator()(const Key& /*key*/, const Row* row, const Narrow& /*score*/,
                             cg::thread_block_tile<kLanes>& lanes) {
    bool matches = false;
    for (int owner = 0; owner < kLanes; ++owner) {
      const Row* theirs = lanes.shfl(row, owner);
      bool negative = false;
      for (std::size_t c = lanes.thread_rank(); c < kDim; c += kLanes) negative |= theirs[c] < 0;
      if (lanes.ballot(negative) != 0 && static_cast<int>(lanes.thread_rank()) == owner) {
        matches = true;
      }
    }
    return matches;
  }
};

struct RaiseScore {
  template <int kLanes>
  __device__ void operator()(const Key& /*key*/, Row* /*row*/, Narrow* score,
                             cg::thread_block_tile<kLanes>& /*lanes*/) {
    *score += 1000;
    atomicAdd(visits, std::uint64_t{1});
  }

  std::uint64_t* visits;
};

/// Keys 0 to 99, scored as themselves, in a table with full, partly filled and empty blocks.
class MerlinFunctor : public OnGpu {
 protected:
  using NarrowClient = Client<EvictStrategy::kCustomized, Narrow>;

  struct Filled : NarrowClient {
    Filled() : NarrowClient(Device::kGpu, sized(256)), count(device, 1), out(device, 100) {
      insert(sequence(0, 100), sequence<Narrow>(0, 100));
    }

    auto& typed() const {
      return static_cast<nv::merlin::HashTable<Key, Row, Narrow, EvictStrategy::kCustomized>&>(
          *table);
    }

    std::size_t counted() const {
      stream.wait();
      return count.value();
    }

    Array<std::size_t> count;
    Outputs out;
  };
};

TEST_F(MerlinFunctor, APredicateWithAPatternCountsExportsAndErases) {
  Filled f;
  f.typed().size_if<OddAndCold>(1, 8, f.count.data(), f.stream.get());
  EXPECT_EQ(f.counted(), 4);
  f.typed().export_batch_if<OddAndCold>(1, 6, 256, 0, f.count.data(), f.out.keys.data(),
                                        f.out.rows.data(), f.out.scores.data(), f.stream.get());
  EXPECT_EQ(f.out.read(f.counted()), (ScoresByKey{{1, 1}, {3, 3}, {5, 5}}));
  EXPECT_EQ(f.typed().erase_if<OddAndCold>(1, 20, f.stream.get()), 10);
  EXPECT_EQ(f.table->size(), 90);
}

TEST_F(MerlinFunctor, LanesMayWorkTogetherOnRows) {
  Keys expected;
  for (const Key key : sequence(0, 100)) {
    const Rows row = rows_of({key}, kDim);
    if (*std::min_element(row.begin(), row.end()) < 0) expected.push_back(key);
  }
  Filled f;
  HasNegativeElement predicate;
  f.typed().export_batch_if_v2(predicate, 256, 0, f.count.data(), f.out.keys.data(),
                               f.out.rows.data(), f.out.scores.data(), f.stream.get());
  EXPECT_EQ(keys_in(f.out.read(f.counted())), expected);
  EXPECT_EQ(f.typed().erase_if_v2(predicate, f.stream.get()), expected.size());
}

TEST_F(MerlinFunctor, ForEachVisitsEachKeyOfItsRangeOnce) {
  Filled f;
  f.count.write({0});
  RaiseScore raise{f.count.data()};
  f.typed().for_each(0, 77, raise, f.stream.get());
  f.typed().for_each(77, 256, raise, f.stream.get());
  EXPECT_EQ(f.counted(), 100);
  EXPECT_EQ(f.scores_of(sequence(0, 100)), sequence<Narrow>(1000, 100));
}

}  // namespace
}  // namespace emberkv::testing
