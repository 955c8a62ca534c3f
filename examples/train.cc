// Matrix factorization by minibatch SGD. One table holds a row for each user, another a row for
// each item, and a rating is predicted as: user bias + item bias + user factors . item factors.
#include "examples/train.h"

#include <algorithm>
#include <cstdint>
#include <iomanip>

#include "emberkv/hash_table.h"
#include "examples/device.h"

namespace example {
namespace {

using emberkv::Batch;
using emberkv::Key;
using Table = emberkv::HashTable<float>;

// A row holds how many training ratings its id has, then the bias, then the factors.
constexpr std::size_t kCount = 0;
constexpr std::size_t kBias = 1;
constexpr std::size_t kFirstFactor = 2;
constexpr std::size_t kDim = 64;

constexpr std::size_t kBatchSize = 2048;
constexpr int kEpochs = 40;
constexpr float kStepSize = 0.015F;
constexpr float kLargestSummedStep = 0.25F;
constexpr float kWeightDecay = 0.1F;
constexpr float kStartingSpread = 0.1F;

// The arithmetic, on single rows. It runs on whichever device holds the tables.

/// Comes from a hash, so that every occurrence of an id, on either device, starts alike.
HOST_DEVICE float starting_factor(Key id, std::uint64_t salt) {
  std::uint64_t bits = static_cast<std::uint64_t>(id) + salt * 0x9e3779b97f4a7c15;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
  return kStartingSpread * (static_cast<float>(bits >> 48) / 32768 - 1);
}

HOST_DEVICE float predict(const float* user, const float* item) {
  float sum = user[kBias] + item[kBias];
  for (std::size_t k = kFirstFactor; k < kDim; ++k) sum += user[k] * item[k];
  return sum;
}

/// scatter_add sums the steps of an id that repeats in a batch, so a hot id takes shorter ones.
HOST_DEVICE float step_size(const float* row, float share_in_batch) {
  const float limit = kLargestSummedStep / (row[kCount] * share_in_batch);
  return limit < kStepSize ? limit : kStepSize;
}

/// Overwrites the copies of two rows with what one rating should add to them.
HOST_DEVICE void turn_into_steps(float* user, float* item, float target, float share_in_batch) {
  const float error = target - predict(user, item);
  const float user_step = step_size(user, share_in_batch);
  const float item_step = step_size(item, share_in_batch);
  user[kCount] = item[kCount] = 0;
  user[kBias] = user_step * (error - kWeightDecay * user[kBias]);
  item[kBias] = item_step * (error - kWeightDecay * item[kBias]);
  for (std::size_t k = kFirstFactor; k < kDim; ++k) {
    const float user_factor = user[k];
    user[k] = user_step * (error * item[k] - kWeightDecay * user_factor);
    item[k] = item_step * (error * user_factor - kWeightDecay * item[k]);
  }
}

// The tables, a batch at a time.

/// The table starts small and grows, as nobody has counted the ids.
emberkv::Options table_options(Device device, std::size_t most_ids) {
  emberkv::Options options;
  options.capacity = std::min(most_ids, kBatchSize);
  options.max_capacity = most_ids;
  options.dim = kDim;
  options.device = device;
  return options;
}

/// The users' half of the model, or the items'.
struct Side {
  Side(Device device, const std::vector<Key>& training, const std::vector<Key>& test)
      : table(table_options(device, training.size())),
        training_ids(device, training),
        test_ids(device, test),
        rows(device, kBatchSize * kDim) {}

  Table table;
  DeviceArray<Key> training_ids;
  DeviceArray<Key> test_ids;
  DeviceArray<float> rows;  // Those of the current batch.
};

Batch batch_at(const DeviceArray<Key>& ids, std::size_t first) {
  return {ids.data() + first, std::min(kBatchSize, ids.size() - first)};
}

/// Gives each training id a row of random factors, and counts its ratings there.
void insert_rows(Side& side, std::uint64_t seed) {
  const Device device = side.table.device();
  float* rows = side.rows.data();
  for (std::size_t first = 0; first < side.training_ids.size(); first += kBatchSize) {
    const Batch batch = batch_at(side.training_ids, first);
    const Key* ids = batch.keys;
    for_each_index(device, batch.size * kDim, [=] HOST_DEVICE(std::size_t i) {
      const std::size_t k = i % kDim;
      rows[i] = k < kFirstFactor ? 0 : starting_factor(ids[i / kDim], seed * kDim + k);
    });
    side.table.find_or_insert(batch, rows);

    for_each_index(device, batch.size * kDim,
                   [=] HOST_DEVICE(std::size_t i) { rows[i] = i % kDim == kCount ? 1 : 0; });
    side.table.scatter_add(batch, rows);
  }
}

void train_epoch(Side& users, Side& items, const DeviceArray<float>& all_targets) {
  float* user_rows = users.rows.data();
  float* item_rows = items.rows.data();
  for (std::size_t first = 0; first < all_targets.size(); first += kBatchSize) {
    const Batch user_batch = batch_at(users.training_ids, first);
    const Batch item_batch = batch_at(items.training_ids, first);
    const float* targets = all_targets.data() + first;
    const float share =
        static_cast<float>(user_batch.size) / static_cast<float>(all_targets.size());

    users.table.find(user_batch, user_rows);
    items.table.find(item_batch, item_rows);
    for_each_index(users.table.device(), user_batch.size, [=] HOST_DEVICE(std::size_t i) {
      turn_into_steps(user_rows + i * kDim, item_rows + i * kDim, targets[i], share);
    });
    users.table.scatter_add(user_batch, user_rows);
    items.table.scatter_add(item_batch, item_rows);
  }
}

/// find leaves the rows of absent keys alone, so an id that training never saw gets zeros.
const float* find_test_rows(Side& side, std::size_t first) {
  const Batch batch = batch_at(side.test_ids, first);
  float* rows = side.rows.data();
  for_each_index(side.table.device(), batch.size * kDim,
                 [=] HOST_DEVICE(std::size_t i) { rows[i] = 0; });
  side.table.find(batch, rows);
  return rows;
}

std::vector<float> predict_test(Side& users, Side& items) {
  const Device device = users.table.device();
  const DeviceArray<float> all_predictions(device, users.test_ids.size());
  for (std::size_t first = 0; first < all_predictions.size(); first += kBatchSize) {
    const float* user_rows = find_test_rows(users, first);
    const float* item_rows = find_test_rows(items, first);
    float* predictions = all_predictions.data() + first;
    for_each_index(device, batch_at(users.test_ids, first).size, [=] HOST_DEVICE(std::size_t i) {
      predictions[i] = predict(user_rows + i * kDim, item_rows + i * kDim);
    });
  }
  return all_predictions.to_host();
}

}  // namespace

double train(const Dataset& data, Device device, std::ostream& progress) {
  Side users(device, data.training().users, data.test().users);
  Side items(device, data.training().items, data.test().items);
  const DeviceArray<float> targets(device, data.training_targets());

  insert_rows(users, /*seed=*/1);
  insert_rows(items, /*seed=*/2);
  progress << "The tables hold " << users.table.size() << " users and " << items.table.size()
           << " items.\n";

  // The held-out ratings only show progress: they choose nothing, not even when to stop.
  double rmse = 0;
  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    train_epoch(users, items, targets);
    if (epoch != 1 && epoch % 5 != 0 && epoch != kEpochs) continue;
    rmse = data.test_rmse(predict_test(users, items));
    progress << "epoch " << std::setw(2) << epoch << '/' << kEpochs << ": held-out error "
             << std::fixed << std::setprecision(3) << rmse << '\n'
             << std::flush;
  }
  return rmse;
}

}  // namespace example
