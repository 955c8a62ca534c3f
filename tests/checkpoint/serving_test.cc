// Replicas, their publishers, and the feeds between them.
#include "emberkv/serving.h"

#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/checkpoint/support.h"
#include "tests/embedding/trainer.h"
#include "tests/support/counting_allocator.h"

namespace emberkv::testing {
namespace {

EMBERKV_SUITE(Serving);

/// They evict, and have wide and narrow pieces of each element type.
std::vector<EmbeddingTable> tables_to_serve(Device device) {
  std::vector<EmbeddingTable> tables = {
      {options_for(device, 90, 16, Policy::kLru), ElementType::kFloat32, Uniform{-1, 2},
       Adam{0.1F}},
      {options_for(device, 70, 5, Policy::kLfu), ElementType::kFloat16, Normal{1, 0.3F}, Sgd{0.1F}},
      {options_for(device, 500, 136, Policy::kLru), ElementType::kBFloat16, Uniform{}, Sgd{0.1F}},
      {options_for(device, 60, 12, Policy::kLru), ElementType::kFloat32, Constant{1}, Sgd{0.1F}}};
  tables[0].padding_id = 1;
  return tables;
}

ServingOptions replica_on(Device device, RowType row_type = RowType::kSaved) {
  ServingOptions options;
  options.device = device;
  options.row_type = row_type;
  options.threads = 3;
  return options;
}

Features features_to_serve(const Trainer& trainer, std::mt19937& random) {
  Features features;
  for (std::size_t t = 0; t < trainer.tables.size(); ++t) {
    for (const Pooling pooling : {Pooling::kNone, Pooling::kSum, Pooling::kMean}) {
      features.push_back(random_ids(random, t, 40, 300, pooling));
    }
  }
  return features;
}

/// A trainer, and the feed that it publishes to.
struct Origin : Trainer {
  explicit Origin(const std::vector<EmbeddingTable>& tables, unsigned seed = 1)
      : Trainer(tables, {seed}), random(seed) {}

  void step() {
    const Features features = features_to_serve(*this, random);
    train(features, random_gradients(random, tables, features));
  }

  std::string step_and_publish() {
    step();
    return publisher.publish(small_chunks());
  }

  void assign(const Keys& keys, float value) {
    const Array<Key> on_device(tables[0].options.device, keys);
    const Array<float> rows(tables[0].options.device,
                            Floats(keys.size() * tables[0].options.dim, value));
    embeddings.table<float>(0).insert_or_assign({on_device.data(), keys.size()}, rows.data(), {},
                                                stream.get());
    stream.wait();
  }

  Matrices served(const ServingTables& replica, const Features& features) const {
    const TestStream own(tables[0].options.device);
    const Buffers buffers(tables, features, padding);
    replica.lookup(buffers.features, buffers.outputs, own.get());
    own.wait();
    return buffers.read_outputs();
  }

  void expect_served_by(const ServingTables& replica) {
    Features features = features_to_serve(*this, random);
    for (std::size_t t = 0; t < tables.size(); ++t) {
      features.push_back({t, joined(sequence(-300, 600), {INT64_MIN, INT64_MAX})});
    }
    EXPECT_EQ(served(replica, features), lookup(features));
  }

  std::mt19937 random;
  const ScratchFolder folder;
  const std::string feed = folder / "feed";
  Publisher publisher{embeddings, feed};
};

TEST_P(Serving, ACheckpointReadsAsItsTrainerDoes) {
  Origin origin(tables_to_serve(device()));
  origin.step();
  save(origin.embeddings, origin.folder / "c", small_chunks());
  for (const RowType type : {RowType::kSaved, RowType::kFloat32}) {
    const ServingTables replica(origin.folder / "c", replica_on(device(), type));
    for (origin.padding = 0; origin.padding < 2; ++origin.padding) origin.expect_served_by(replica);
    EXPECT_EQ(replica.size(0), origin.statistics().size);
    EXPECT_THAT([&] { replica.size(4); }, throws("table"));
  }
}

TEST_P(Serving, SmallerRowsAreWithinHalfAStep) {
  Origin origin(tables_to_serve(device()));
  origin.step_and_publish();
  const std::pair<RowType, float> steps[] = {{RowType::kFloat16, 0x1p-10F},
                                             {RowType::kBFloat16, 0x1p-7F},
                                             {RowType::kInt8, 2.0F / 255},
                                             {RowType::kInt4, 2.0F / 15}};
  for (const auto& [type, step] : steps) {
    const ServingTables replica(origin.feed, replica_on(device(), type));
    for (std::size_t t = 0; t < origin.tables.size(); ++t) {
      const std::size_t dim = origin.tables[t].options.dim;
      const Keys ids = sequence(-20, 40);
      const Floats exact = origin.rows(ids, t);
      const Matrices near = origin.served(replica, {{t, ids}, {t, ids, Pooling::kSum, {0}}});
      Floats sum(dim);
      for (std::size_t i = 0; i < exact.size(); ++i) {
        const auto [least, most] =
            std::minmax_element(&exact[i / dim * dim], &exact[i / dim * dim] + dim);
        ASSERT_NEAR(near[0][i], exact[i], 0.51F * step * std::max(-*least, *most) + 1e-7F);
        sum[i % dim] += near[0][i];
      }
      expect_near({near[1]}, {sum}, 1e-5F);
    }
  }
}

TEST_P(Serving, UnseenIdsCanReadZeros) {
  Origin origin(tables_to_serve(device()));
  origin.step_and_publish();
  ServingOptions zeros = replica_on(device());
  zeros.zeros_for_unseen = true;
  const Matrices rows = origin.served(ServingTables(origin.feed, zeros), {{0, {9999}}, {0, {0}}});
  EXPECT_EQ(rows, (Matrices{Floats(16, 0), origin.rows({0})}));
}

TEST_P(Serving, AReplicaFollowsEvictionsAndErasuresPastOtherSaves) {
  Origin origin(tables_to_serve(device()));
  origin.publisher.publish();
  ServingTables eager(origin.feed, replica_on(device()));
  ServingTables late(origin.feed, replica_on(device()));
  for (int round = 0; round < 12; ++round) {
    origin.step();
    if (round % 3 == 0) save(origin.embeddings, origin.folder / "best");
    if (round % 4 == 1) Driver<float>(origin.embeddings.table<float>(0)).erase(sequence(0, 50));
    if (round == 7) origin.embeddings.table<float>(3).clear();
    if (round == 9) origin.embeddings.set_seed(5);
    origin.publisher.publish(small_chunks());
    EXPECT_EQ(eager.update(origin.feed), 1U);
    origin.expect_served_by(eager);
    EXPECT_EQ(eager.size(0), origin.statistics().size);
  }
  EXPECT_EQ(eager.update(origin.feed), 0U);
  EXPECT_EQ(late.update(origin.feed), 12U);
  origin.expect_served_by(late);
}

TEST_P(Serving, ADeltaHasOnlyTheRowsThatChanged) {
  Origin origin({table_with(options(1000), Adam{0.1F})});
  origin.assign(sequence(0, 500), 1);
  EXPECT_EQ(inspect(origin.publisher.publish()).tables[0].state_dim, 0U);
  origin.forward({{0, sequence(0, 500)}});  // It changes all scores.
  origin.assign({3, 4, 700}, 2);
  EXPECT_EQ(inspect(origin.publisher.publish()).tables[0].entries, 3U);
  EXPECT_EQ(inspect(origin.publisher.publish()).tables[0].entries, 0U);
}

TEST_P(Serving, AReplicaFollowsANewPublisherAndACompactedFeed) {
  Origin origin(tables_to_serve(device()));
  std::vector<std::string> chain = {origin.step_and_publish()};
  ServingTables behind(origin.feed, replica_on(device()));
  for (int i = 0; i < 3; ++i) chain.push_back(origin.step_and_publish());
  ServingTables current(origin.feed, replica_on(device()));
  compact(chain, origin.feed + "/000003-full");
  for (const std::string& link : chain) std::filesystem::remove_all(link);
  origin.step_and_publish();
  EXPECT_EQ(current.update(origin.feed), 1U);
  EXPECT_EQ(behind.update(origin.feed), 2U);
  origin.expect_served_by(current);
  origin.expect_served_by(behind);

  origin.publisher = Publisher(origin.embeddings, origin.feed);
  origin.step_and_publish();
  origin.step_and_publish();
  EXPECT_EQ(current.update(origin.feed), 2U);
  origin.expect_served_by(current);
}

TEST_P(Serving, APublisherMendsItsFeedButNotAnothers) {
  Origin origin(tables_to_serve(device()));
  EXPECT_THAT([&] { ServingTables(origin.feed, replica_on(device())); }, refuses("published"));
  for (std::size_t lost = 0; lost < 4; ++lost) {
    const std::string gone[] = {origin.step_and_publish(), origin.step_and_publish(),
                                origin.step_and_publish(), origin.feed};
    save(origin.embeddings, origin.feed + "/100000");  // It is no part of the feed.
    std::filesystem::remove_all(gone[lost]);
    EXPECT_EQ(inspect(origin.step_and_publish()).parent, "");
    EXPECT_NE(inspect(origin.step_and_publish()).parent, "");
    origin.expect_served_by(ServingTables(origin.feed, replica_on(device())));
  }
  Publisher(origin.embeddings, origin.feed).publish();
  EXPECT_THAT([&] { origin.publisher.publish(); }, refuses("another publisher"));
}

TEST_P(Serving, ABadDeltaChangesNothing) {
  Origin origin(tables_to_serve(device()));
  Origin stranger(tables_to_serve(device()), 2);
  Origin unlike({table_with(options(10))});
  origin.step_and_publish();
  stranger.step_and_publish();
  ServingTables replica(origin.feed, replica_on(device()));
  const Features features = features_to_serve(origin, origin.random);
  const Matrices before = origin.served(replica, features);
  const std::string first = origin.step_and_publish();
  const std::string second = origin.step_and_publish();

  EXPECT_THAT([&] { replica.update(second); }, refuses("needs delta 1 first"));
  EXPECT_THAT([&] { replica.update(stranger.step_and_publish()); }, refuses("another chain"));
  EXPECT_THAT([&] { replica.update(unlike.step_and_publish()); }, refuses("the replica's are"));
  EXPECT_THAT([&] { ServingTables(first, replica_on(device())); }, refuses("it is a delta"));
  for (const auto& file : std::filesystem::recursive_directory_iterator(first)) {
    if (!file.is_regular_file() || file.file_size() == 0) continue;
    const auto flip = [&] {
      std::fstream bytes(file.path(), std::ios::in | std::ios::out | std::ios::binary);
      const int byte = bytes.seekg(-9, std::ios::end).get();
      bytes.seekp(-9, std::ios::end).put(static_cast<char>(byte ^ 1));
    };
    if (file.path().filename().string().find("scores") != std::string::npos) continue;
    flip();
    EXPECT_THROW(replica.update(origin.feed), CheckpointError) << file.path();
    flip();
  }
  EXPECT_EQ(origin.served(replica, features), before);
  EXPECT_EQ(replica.update(origin.feed), 2U);
  origin.expect_served_by(replica);
}

TEST_P(Serving, RowsThatTheTypeCannotHoldAreRefused) {
  Origin origin({table_with(options(10))});
  origin.assign({1}, 1e9F);
  origin.publisher.publish();
  for (const RowType type : {RowType::kFloat16, RowType::kInt8, RowType::kInt4}) {
    EXPECT_THAT([&] { ServingTables(origin.feed, replica_on(device(), type)); },
                refuses("too large"));
  }
}

TEST_P(Serving, AnUpdateWithoutMemoryChangesNothing) {
  Origin origin({table_with(options(1000))});
  origin.assign(sequence(0, 100), 1);
  origin.publisher.publish();
  const auto allocator = std::make_shared<CountingAllocator>();
  ServingOptions counted = replica_on(device());
  counted.allocator = allocator;
  {
    ServingTables replica(origin.feed, counted);
    origin.assign(sequence(50, 500), 2);
    origin.publisher.publish();
    for (std::size_t failing = 1; failing <= 2; ++failing) {
      allocator->failing_call = allocator->calls + failing;
      EXPECT_THROW(replica.update(origin.feed), OutOfMemory);
      EXPECT_EQ(origin.served(replica, {{0, {99, 100}}})[0], joined(Floats(4, 1), Floats(4, 0)));
    }
    replica.update(origin.feed);
    origin.expect_served_by(replica);
  }
  EXPECT_EQ(allocator->live_bytes(), 0U);
}

TEST_P(Serving, AKeyTakesAtMost26BytesBesideItsRow) {
  constexpr std::size_t kKeys = 200000;
  Origin origin({table_with(options(2 * kKeys, 16))});
  origin.assign(sequence(0, kKeys), 1);
  origin.publisher.publish();
  EXPECT_LE(ServingTables(origin.feed, replica_on(device())).memory_bytes(), kKeys * (64 + 26));
  const ServingTables small(origin.feed, replica_on(device(), RowType::kInt8));
  EXPECT_LE(small.memory_bytes(), kKeys * (16 + 4 + 26));
}

TEST_P(Serving, ReadersSeeAllOfADeltaOrNone) {
  Origin origin({table_with(options(4000))});
  const Keys ids = sequence(0, 300);
  origin.assign(ids, 0);
  origin.publisher.publish();
  ServingTables replica(origin.feed, replica_on(device()));
  std::atomic<bool> over = false;
  const auto read = [&] {
    for (float latest = 0; !over;) {
      const Floats rows = origin.served(replica, {{0, ids}})[0];
      ASSERT_GE(rows[0], latest);
      ASSERT_EQ(rows, Floats(rows.size(), latest = rows[0]));
    }
  };
  std::thread readers[] = {std::thread(read), std::thread(read), std::thread(read)};
  for (std::size_t version = 1; version <= 30; ++version) {
    origin.assign(sequence(0, 300 + 20 * version), static_cast<float>(version));  // It grows.
    if (version % 10 == 0) origin.publisher = Publisher(origin.embeddings, origin.feed);
    origin.publisher.publish();
    replica.update(origin.feed);
  }
  over = true;
  for (std::thread& reader : readers) reader.join();
}

TEST_P(Serving, BadOffsetsFailOnlyTheirOwnLookup) {
  Origin origin(tables_to_serve(device()));
  origin.step_and_publish();
  const ServingTables replica(origin.feed, replica_on(device()));
  const Features bad = {{0, {1, 2}, Pooling::kSum, {0, 3}}};
  if (device() == Device::kCpu) {
    EXPECT_THAT([&] { origin.served(replica, bad); }, throws("offsets"));
  } else {
    EXPECT_TRUE(std::isnan(origin.served(replica, bad)[0][0]));
  }
  origin.expect_served_by(replica);
  if (device() == Device::kGpu) {
    EXPECT_THAT([&] { replica.check(); }, throws("offsets"));
  }
}

}  // namespace
}  // namespace emberkv::testing
