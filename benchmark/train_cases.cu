// The training step: forward, backward and update, timed as one.
#include <algorithm>
#include <unordered_map>

#include "benchmark/gpu_timer.cuh"
#include "benchmark/harness.h"
#include "benchmark/workload.h"
#include "emberkv/embeddings.h"

namespace emberkv::bench {
namespace {

constexpr float kRate = 0x1p-10F;

struct Workload {
  const char* name;
  size_t tables;
  size_t capacity;  // Each table starts full.
  size_t dim;
  size_t ids;       // For each table.
  size_t bag_size;  // 0 for no pooling.
  bool adam;
  bool fresh;  // Whether a tenth of the distinct ids are new.
  size_t hbm_percent = 100;
  bool prefetches = false;
  ElementType element_type = ElementType::kFloat32;
};

// clang-format off
constexpr Workload kWorkloads[] = {
    {"train_sgd",        10, 1'677'721, 128, 104'857, 0,  false, false},
    {"train_adam",       10, 1'677'721, 128, 104'857, 0,  true,  false},
    {"train_sgd_fresh",  10, 1'677'721, 128, 104'857, 0,  false, true},
    {"train_pooled_sgd", 1,  1 << 25,   64,  1 << 20, 16, false, false},
};
// clang-format on

struct MakeId {
  __device__ void operator()(size_t i) const {
    const Key id = draw.key(i);
    const uint64_t renamed = splitmix64(static_cast<uint64_t>(id) + draw.seed);
    ids[i] = fresh && renamed % 10 == 0 ? static_cast<Key>(renamed) : id;
  }

  Draw draw;
  bool fresh;
  Key* ids;
};

struct MakeOffset {
  __device__ void operator()(size_t bag) const { offsets[bag] = static_cast<int64_t>(bag * size); }

  int64_t* offsets;
  size_t size;
};

struct CopyFirstColumn {
  __device__ void operator()(size_t i) const { column[i] = matrix[i * dim]; }

  const float* matrix;
  size_t dim;
  float* column;
};

struct Pause {
  __device__ static uint64_t now() {
    uint64_t time = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  }

  __device__ void operator()(size_t /*once*/) const {
    for (const uint64_t start = now(); now() - start < nanoseconds;) {
    }
  }

  uint64_t nanoseconds;
};

class TrainBench : GpuTimer {
 public:
  explicit TrainBench(const Workload& workload) : w_(workload) {
    detail::fill(passes, gradient_.get(), w_.tables * lines_ * w_.dim, 1.0F);
    passes.for_each(lines_, MakeOffset{offsets_.get(), w_.bag_size});
    for (size_t t = 0; t < w_.tables; ++t) {
      Feature& feature = features_.emplace_back(Feature{t, ids_of(t), w_.ids});
      if (w_.bag_size > 0) feature = {t, ids_of(t), w_.ids, Pooling::kSum, offsets_.get(), lines_};
      outputs_.push_back({output_.get() + t * lines_ * w_.dim});
      gradients_.push_back({gradient_.get() + t * lines_ * w_.dim});
      fill_table(t);
    }
  }

  double sample() {
    draw(ids_.get());
    const size_t checked = seed_ / w_.tables % w_.tables;
    const std::vector<float> before = rows_now(checked);
    const double seconds = time([&] { step(features_); });
    check_output(checked, before);
    check_update(checked, before);
    return seconds;
  }

  /// The time for each step of a loop, once the rows have found their tiers. Each step also takes
  /// `pause` seconds between forward and backward, as the dense part of a model would.
  double sample_loop(benchmark::State& state, double pause) {
    constexpr size_t kSteps = 16;
    constexpr int kRounds = 16;
    const size_t batch = w_.tables * w_.ids;
    const GpuArray<Key> ids = gpu_array<Key>((kSteps + 2) * batch);
    const detail::OwnedStream side = detail::make_stream();
    const auto features_of = [&](size_t s) {
      std::vector<Feature> features = features_;
      for (Feature& feature : features)
        feature.ids = ids.get() + s * batch + feature.table * w_.ids;
      return features;
    };
    const auto run_steps = [&](size_t first, size_t end) {
      for (size_t s = first; s < end; ++s) {
        if (w_.prefetches) embeddings_.prefetch(features_of(s + 1), side.get());
        step(features_of(s), pause);
      }
    };

    double seconds = 0;
    Statistics before;
    for (int round = 0; round < kRounds; ++round) {
      for (size_t s = 0; s < kSteps + 2; ++s) draw(ids.get() + s * batch);
      wait();
      run_steps(0, 1);
      before = embeddings_.table<float>(0).statistics(stream);
      seconds = seconds_for([&] {
        run_steps(1, kSteps + 1);
        embeddings_.prefetch({}, stream);
        wait();
      });
    }
    const Statistics after = embeddings_.table<float>(0).statistics(stream);
    state.counters["host_hit_percent"] =
        100.0 * static_cast<double>(after.host_tier.hits - before.host_tier.hits) /
        static_cast<double>(after.hits - before.hits);
    sample();  // For its checks.
    return seconds / kSteps;
  }

  /// In the latest sample.
  double distinct_ids() const {
    std::vector<Key> ids = to_host(ids_.get(), w_.tables * w_.ids);
    std::sort(ids.begin(), ids.end());
    return static_cast<double>(std::unique(ids.begin(), ids.end()) - ids.begin());
  }

 private:
  std::vector<EmbeddingTable> tables() const {
    EmbeddingTable table{{w_.capacity, 0, w_.dim}};
    table.options.hbm_budget = w_.capacity * w_.hbm_percent / 100 * w_.dim * sizeof(float);
    if (w_.hbm_percent == 100) table.options.hbm_budget = kUnlimited;
    table.element_type = w_.element_type;
    table.optimizer = Sgd{kRate};
    if (w_.adam) table.optimizer.emplace<Adam>().lr = kRate;
    return std::vector(w_.tables, table);
  }

  Key* ids_of(size_t table) const { return ids_.get() + table * w_.ids; }

  void draw(Key* ids) {
    for (size_t t = 0; t < w_.tables; ++t) {
      const Draw draw{Mix::kZipf, (t + 1) * w_.capacity, w_.capacity, ++seed_};
      passes.for_each(w_.ids, MakeId{draw, w_.fresh, ids + t * w_.ids});
    }
  }

  void step(const std::vector<Feature>& features, double pause = 0) {
    const Tape tape{tape_.get(), Embeddings::tape_bytes(w_.tables * w_.ids)};
    embeddings_.forward(features, outputs_, tape, stream);
    if (pause > 0) passes.for_each(1, Pause{static_cast<uint64_t>(pause * 1e9)});
    embeddings_.backward(features, gradients_, tape, stream);
  }

  void fill_table(size_t table) {
    const Tape tape{tape_.get(), Embeddings::tape_bytes(w_.ids)};
    for (size_t first = 0; first < w_.capacity; first += w_.ids) {
      const size_t n = std::min(w_.ids, w_.capacity - first);
      passes.for_each(n,
                      MakeId{{Mix::kNew, table * w_.capacity + first, 0, 0}, false, ids_of(table)});
      embeddings_.forward({{table, ids_of(table), n}}, {{rows_.get()}}, tape, stream);
    }
  }

  std::vector<float> first_column(const float* matrix, size_t lines) {
    passes.for_each(lines, CopyFirstColumn{matrix, w_.dim, column_.get()});
    return to_host(column_.get(), lines);
  }

  std::vector<float> rows_now(size_t table) {
    embeddings_.lookup({{table, ids_of(table), w_.ids}}, {{rows_.get()}}, stream);
    return first_column(rows_.get(), w_.ids);
  }

  void check_output(size_t table, const std::vector<float>& rows) {
    std::vector<float> expected(lines_);
    for (size_t i = 0; i < w_.ids; ++i) expected[i / (w_.ids / lines_)] += rows[i];
    require(first_column(outputs_[table].values, lines_) == expected, "the rows as they were");
  }

  /// Every gradient is 1, so SGD lowers a row by its id's count, and Adam by some amount.
  void check_update(size_t table, const std::vector<float>& before) {
    const std::vector<Key> ids = to_host(ids_of(table), w_.ids);
    const std::vector<float> after = rows_now(table);
    if (w_.element_type != ElementType::kFloat32) {
      // Rounding at random may leave a row as it was.
      const bool fell = std::equal(after.begin(), after.end(), before.begin(), std::less_equal());
      return require(fell && after != before, "the rows to be lowered");
    }
    std::unordered_map<Key, float> counts;
    for (const Key id : ids) ++counts[id];
    bool right = true;
    for (size_t i = 0; i < w_.ids; ++i) {
      right &= w_.adam ? after[i] < before[i] : after[i] == before[i] - kRate * counts[ids[i]];
    }
    require(right, "each row to be updated");
  }

  const Workload w_;
  const size_t lines_ = w_.ids / std::max<size_t>(w_.bag_size, 1);
  Embeddings embeddings_{tables()};
  GpuArray<Key> ids_ = gpu_array<Key>(w_.tables * w_.ids);
  GpuArray<int64_t> offsets_ = gpu_array<int64_t>(lines_);
  GpuArray<float> output_ = gpu_array<float>(w_.tables * lines_ * w_.dim);
  GpuArray<float> gradient_ = gpu_array<float>(w_.tables * lines_ * w_.dim);
  GpuArray<char> tape_ = gpu_array<char>(Embeddings::tape_bytes(w_.tables * w_.ids));
  GpuArray<float> rows_ = gpu_array<float>(w_.ids * w_.dim);
  GpuArray<float> column_ = gpu_array<float>(w_.ids);
  std::vector<Feature> features_;
  Outputs outputs_;
  Gradients gradients_;
  uint64_t seed_ = 0;
};

void add_step_case(const std::string& name, const Workload& workload, const Settings& settings) {
  add_case(name, [=](benchmark::State& state) {
    TrainBench bench(workload);
    const double seconds = median_of(settings.samples, [&] { return bench.sample(); });
    state.counters["distinct_ids"] = bench.distinct_ids();
    report_rates(state, workload.tables * workload.ids,
                 sizeof(Key) + 2 * workload.dim * sizeof(float));
    return seconds;
  });
}

}  // namespace

void add_train_cases(const Settings& settings) {
  for (const Workload& workload : kWorkloads) add_step_case(workload.name, workload, settings);
  for (const size_t dim : {7, 8, 32, 33, 100}) {
    Workload workload = kWorkloads[0];
    workload.dim = dim;
    add_step_case("shape_train/bits:32/dim:" + std::to_string(dim), workload, settings);
  }
  Workload narrow = kWorkloads[0];
  narrow.element_type = ElementType::kBFloat16;
  add_step_case("shape_train/bits:16/dim:128", narrow, settings);

  for (const size_t percent : {100, 25, 10}) {
    for (const bool prefetches : {false, true}) {
      Workload workload = kWorkloads[0];
      workload.hbm_percent = percent;
      workload.prefetches = prefetches;
      const std::string name = "tier_train/hbm:" + std::to_string(percent);
      add_case(name + (prefetches ? "/prefetch" : ""), [=](benchmark::State& state) {
        TrainBench bench(workload);
        state.counters["us_with_4ms_of_model"] = 1e6 * bench.sample_loop(state, 0.004);
        return bench.sample_loop(state, 0);
      });
    }
  }
}

}  // namespace emberkv::bench
