// Several ranks in one process, on the CPU, for the sanitizers. The Python tests run real ranks.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <optional>
#include <random>
#include <utility>

#include "emberkv/embeddings.h"
#include "src/batch/share_hash.h"
#include "src/routing/router.h"

namespace emberkv::detail {
namespace {

constexpr Key kPadding = 3;
constexpr std::size_t kPiece = 4;
const std::vector<std::size_t> kDims = {5, 8, 5};
const std::vector<std::size_t> kTableOfFeature = {2, 0, 1, 0};

/// Rows start at 1 and SGD takes whole steps, so all sums are exact in any order.
std::unique_ptr<EmbeddingCore> make_tables() {
  std::vector<EmbeddingTable> tables(kDims.size());
  for (std::size_t t = 0; t < tables.size(); ++t) {
    tables[t].options.device = Device::kCpu;
    tables[t].options.capacity = 64;
    tables[t].options.dim = kDims[t];
    tables[t].initializer = Constant{1};
    tables[t].optimizer = Sgd{1};
  }
  tables[1].options.policy = Policy::kLfu;
  tables[1].options.lfu_half_life = 0;
  tables[2].padding_id = kPadding;
  return EmbeddingCore::make(tables, {});
}

/// Random bags of one feature, and a gradient for them.
struct Bags {
  Bags(std::size_t table, std::mt19937& random) : table(table) {
    for (std::size_t bag = random() % 30; bag > 0; --bag) {
      offsets.push_back(static_cast<std::int64_t>(ids.size()));
      for (std::size_t size = random() % 5; size > 0; --size) {
        ids.push_back(static_cast<Key>(random() % 40));
      }
    }
    gradient.resize(offsets.size() * kDims[table]);
    std::generate(gradient.begin(), gradient.end(), [&] { return random() % 7; });
    output.resize(gradient.size());
  }

  std::size_t table;
  std::vector<Key> ids;
  std::vector<std::int64_t> offsets;
  std::vector<float> gradient;
  std::vector<float> output;
};

struct Samples {
  explicit Samples(std::mt19937& random) {
    all.reserve(kTableOfFeature.size());
    for (const std::size_t table : kTableOfFeature) {
      Bags& bags = all.emplace_back(table, random);
      features.push_back({table, bags.ids.data(), bags.ids.size(), Pooling::kSum,
                          bags.offsets.data(), bags.offsets.size()});
      outputs.push_back({bags.output.data()});
      gradients.push_back({bags.gradient.data()});
    }
  }

  std::vector<std::vector<float>> copy_outputs() const {
    std::vector<std::vector<float>> copies;
    copies.reserve(all.size());
    for (const Bags& bags : all) copies.push_back(bags.output);
    return copies;
  }

  std::vector<Bags> all;
  std::vector<Feature> features;
  Outputs outputs;
  Gradients gradients;
};

struct OwnedTape {
  Tape take(std::size_t ids) {
    memory.resize(EmbeddingCore::tape_bytes(ids, kDims.size(), {true, true, true, true}));
    return {memory.data(), memory.size()};
  }

  std::vector<std::byte> memory;
};

struct Rank {
  explicit Rank(std::uint32_t count) : core(make_tables()), router(*core, count) {
    std::vector<Column> columns;
    for (const std::size_t table : router.order()) {
      columns.push_back({columns.size(), table, Pooling::kNone});
    }
    layout = core->layout(columns, true);
  }

  std::unique_ptr<EmbeddingCore> core;
  Router router;
  Layout layout;
  std::unique_ptr<Route> route;
  std::optional<Input> requests;
  std::vector<std::byte> plan;
  std::vector<std::byte> asked;
  std::vector<std::int64_t> messages;
  std::vector<float> rows;
  OwnedTape owned;
  Tape tape;
};

template <class T>
void all_to_all(std::deque<Rank>& ranks, std::vector<T> Rank::* buffer) {
  const std::size_t each = (ranks[0].*buffer).size() / ranks.size();
  for (std::size_t a = 0; a < ranks.size(); ++a) {
    for (std::size_t b = 0; b < a; ++b) {
      T* first = (ranks[a].*buffer).data() + b * each;
      std::swap_ranges(first, first + each, (ranks[b].*buffer).data() + a * each);
    }
  }
}

Summary forward_in(Room room, std::deque<Rank>& ranks, std::deque<Samples>& samples) {
  for (Rank& rank : ranks) {
    rank.messages.resize(ranks.size() * rank.router.format(room).words());
    rank.route->pack(room, {}, rank.messages.data(), nullptr);
  }
  all_to_all(ranks, &Rank::messages);
  for (Rank& rank : ranks) {
    rank.asked.resize(rank.route->unpack_bytes(rank.layout));
    rank.requests =
        rank.route->unpack(rank.messages.data(), rank.layout, rank.asked.data(), nullptr);
    rank.rows.resize(ranks.size() * room.pieces * kPiece);
    rank.tape = rank.owned.take(rank.requests->batch.size);
    rank.core->read(*rank.requests, Matrix<float>{rank.rows.data()}, rank.tape, nullptr);
  }
  all_to_all(ranks, &Rank::rows);
  for (std::size_t r = 0; r < ranks.size(); ++r) {
    ranks[r].route->spread(Matrix<float>{ranks[r].rows.data()}, samples[r].outputs, nullptr);
  }
  return *reinterpret_cast<const Summary*>(ranks[0].asked.data());
}

void backward_and_step(std::deque<Rank>& ranks, const std::deque<Samples>& samples) {
  for (std::size_t r = 0; r < ranks.size(); ++r) {
    ranks[r].route->collect(samples[r].gradients, 1, Matrix<float>{ranks[r].rows.data()}, nullptr);
  }
  all_to_all(ranks, &Rank::rows);
  for (Rank& rank : ranks) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the forward has set it.
    rank.core->keep(*rank.requests, Matrix<float>{rank.rows.data()}, rank.tape, true,
                    detail::kNoReceipt, nullptr);
    rank.core->apply({}, {}, nullptr);
  }
}

std::size_t keys_in(const EmbeddingCore& core) {
  std::size_t keys = 0;
  for (std::size_t t = 0; t < kDims.size(); ++t) {
    keys += core.table(t, ElementType::kFloat32)->statistics(nullptr).size;
  }
  return keys;
}

std::size_t keys_in(const std::deque<Rank>& ranks) {
  std::size_t keys = 0;
  for (const Rank& rank : ranks) keys += keys_in(*rank.core);
  return keys;
}

void expect_one_step_alike(std::deque<Rank>& ranks, EmbeddingCore& local, std::mt19937& random) {
  std::deque<Samples> samples;
  for (Rank& rank : ranks) {
    rank.route = rank.router.route(samples.emplace_back(random).features);
    rank.plan.resize(rank.route->plan_bytes());
    rank.route->plan(rank.plan.data(), RouteFor::kUses, nullptr);
  }

  const Summary cramped = forward_in({1, 2}, ranks, samples);
  ASSERT_EQ(cramped.proceeds, 0);
  for (const Bags& bags : samples[0].all) {
    EXPECT_TRUE(
        std::all_of(bags.output.begin(), bags.output.end(), [](float x) { return std::isnan(x); }));
  }
  backward_and_step(ranks, samples);
  EXPECT_EQ(keys_in(ranks), keys_in(local));
  EXPECT_TRUE(cramped.safe.holds(cramped.needed));

  ASSERT_EQ(forward_in(cramped.needed, ranks, samples).proceeds, 1);
  backward_and_step(ranks, samples);
  std::deque<OwnedTape> tapes;
  for (Samples& own : samples) {
    const auto routed = own.copy_outputs();
    const Tape tape = tapes.emplace_back().take(1000);
    local.read(own.features, own.outputs, tape, nullptr);
    local.keep(own.features, own.gradients, tape, true, detail::kNoReceipt, nullptr);
    EXPECT_EQ(routed, own.copy_outputs());
  }
  local.apply({}, {}, nullptr);
  EXPECT_EQ(keys_in(ranks), keys_in(local));
}

TEST(Routing, TrainsAsOneTableAndChangesNothingForABatchThatDoesNotFit) {
  for (std::uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::uint32_t count = 1 + seed % 5;
    std::deque<Rank> ranks;
    for (std::uint32_t r = 0; r < count; ++r) ranks.emplace_back(count);
    const auto local = make_tables();
    for (int step = 0; step < 3; ++step) expect_one_step_alike(ranks, *local, random);
  }
}

TEST(Routing, SharesWithTheirMarginsHoldTheWholeCapacity) {
  std::mt19937_64 random(1);
  for (const std::uint32_t shares : {2, 3, 8, 512}) {
    for (const std::size_t capacity : {1, 10, 1000, 100'000}) {
      for (const bool consecutive : {false, true}) {
        std::vector<std::size_t> keys(shares);
        for (std::size_t i = 0; i < capacity; ++i) {
          ++keys[owner_of_hash(share_hash(static_cast<Key>(consecutive ? i : random())), shares)];
        }
        EXPECT_LE(*std::max_element(keys.begin(), keys.end()), capacity_of_share(capacity, shares));
      }
    }
  }
  EXPECT_LT(capacity_of_share(80'000'000, 8), 10'020'000);
}

}  // namespace
}  // namespace emberkv::detail
