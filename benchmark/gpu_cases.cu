// Which GPU cases there are. They are listed so that each table is filled once.
#include <optional>

#include "benchmark/gpu_samples.cuh"
#include "benchmark/harness.h"

namespace emberkv::bench {
namespace {

enum class Runs { kAlways, kWhenHalf, kWhenFull };

struct Case {
  const char* name;
  double (*sample)(GpuBench&, Mix);
  Mix mix;
  int row_transfers;  // Reads and writes of a row that each key needs.
  Runs runs;
  bool every_dim;
};

// clang-format off
constexpr Case kCases[] = {
    {"floor_probe",         floor_probe,      Mix::kResident,      0, Runs::kWhenFull, false},
    {"floor_copy",          floor_copy,       Mix::kResident,      2, Runs::kWhenFull, false},
    {"floor_gather",        floor_gather,     Mix::kResident,      2, Runs::kWhenFull, true},
    {"floor_scatter",       floor_scatter,    Mix::kResident,      2, Runs::kWhenFull, true},
    {"find",                find,             Mix::kResident,      2, Runs::kAlways,   true},
    {"find_miss",           find,             Mix::kNew,           0, Runs::kAlways,   false},
    {"find_zipf",           find,             Mix::kZipf,          2, Runs::kAlways,   false},
    {"find_rows",           find_rows,        Mix::kResident,      0, Runs::kWhenFull, false},
    {"contains",            contains,         Mix::kResident,      0, Runs::kAlways,   false},
    {"export",              export_page,      Mix::kResident,      2, Runs::kWhenFull, false},
    {"assign",              assign,           Mix::kResident,      2, Runs::kWhenFull, false},
    {"upsert_resident",     upsert,           Mix::kResident,      2, Runs::kAlways,   true},
    {"upsert_zipf",         upsert,           Mix::kZipf,          2, Runs::kWhenHalf, false},
    {"find_or_insert_zipf", find_or_insert,   Mix::kZipf,          2, Runs::kWhenHalf, false},
    {"scatter_add_zipf",    scatter_add,      Mix::kZipf,          2, Runs::kWhenHalf, false},
    {"erase",               erase,            Mix::kResident,      0, Runs::kWhenFull, false},
    {"find_or_insert_90",   find_or_insert,   Mix::kOneInTenIsNew, 2, Runs::kAlways,   true},
    {"upsert_new",          upsert,           Mix::kNew,           2, Runs::kAlways,   true},
    {"upsert_and_evict",    upsert_and_evict, Mix::kNew,           4, Runs::kWhenFull, true},
};
// clang-format on

/// Keeps one table at a time, as a card holds few of this size.
class Tables {
 public:
  explicit Tables(const Settings& settings) : settings(settings) {}

  Options options(size_t dim) const { return {settings.capacity_at(dim), 0, dim}; }

  void drop() { bench_.reset(); }

  GpuBench& fresh(size_t dim) {
    drop();
    bench_ = std::make_unique<GpuBench>(options(dim), settings.batch);
    return *bench_;
  }

  GpuBench& at(size_t dim, Load load) {
    if (!bench_ || bench_->dim != dim) fresh(dim);
    bench_->set_load(load);
    return *bench_;
  }

  const Settings settings;

 private:
  std::unique_ptr<GpuBench> bench_;
};

/// Fills a table three times over, and counts what it keeps.
double retention(benchmark::State& state, Tables& tables, size_t dim) {
  GpuBench& bench = tables.fresh(dim);
  const size_t capacity = bench.table.capacity();
  const auto kept_of_newest = [&](size_t inserted) {
    bench.fill_to(inserted);
    size_t kept = 0;
    for (size_t first = inserted - capacity; first < inserted; first += bench.batch_size) {
      bench.draw_numbers(first, std::min(bench.batch_size, inserted - first));
      kept += bench.count_stored();
    }
    return static_cast<double>(kept);
  };
  const auto keys = static_cast<double>(capacity);
  const double seconds = seconds_for([&] {
    state.counters["lost_while_filling"] = keys - kept_of_newest(capacity);
    state.counters["newest_kept_percent"] = 100 * kept_of_newest(3 * capacity) / keys;
  });
  state.counters["bytes_beside_row"] =
      static_cast<double>(bench.table.statistics().device_bytes - capacity * dim * sizeof(float)) /
      keys;
  tables.drop();
  require(state.counters["lost_while_filling"] == 0, "no key to be lost");
  return seconds;
}

double wall_create(Tables& tables, size_t dim) {
  tables.drop();
  return median_of(3, [&] {
    std::optional<HashTable<float>> table;
    const double seconds = seconds_for([&] { table.emplace(tables.options(dim)); });
    require(table->size() == 0, "an empty table");
    return seconds;
  });
}

void add_wall_cases(const std::shared_ptr<Tables>& tables, size_t dim) {
  const auto add = [&](const std::string& name, auto sample, Mix mix) {
    for (const size_t n : {1024, 8192, 65536}) {
      if (n > tables->settings.batch) continue;
      add_case(name + "/keys:" + std::to_string(n), [=](benchmark::State& state) {
        GpuBench& bench = tables->at(dim, Load::kHalf);
        report_rates(state, n, sizeof(Key) + 2 * dim * sizeof(float));
        return median_of(5 * tables->settings.samples, [&] { return sample(bench, mix, n); });
      });
    }
  };
  add("wall_find", wall_find, Mix::kResident);
  add("wall_find_or_insert", wall_find_or_insert, Mix::kResident);
  add("wall_find_or_insert_zipf", wall_find_or_insert, Mix::kZipf);
}

void add_cases_at(const std::shared_ptr<Tables>& tables, size_t dim, Load load) {
  const Settings& settings = tables->settings;
  for (const Case& c : kCases) {
    if (c.runs == (load == Load::kHalf ? Runs::kWhenFull : Runs::kWhenHalf)) continue;
    if (!c.every_dim && dim != settings.main_dim()) continue;
    const std::string name = c.name + ("/dim:" + std::to_string(dim)) +
                             "/load:" + std::to_string(static_cast<int>(load));
    add_case(name, [=](benchmark::State& state) {
      GpuBench& bench = tables->at(dim, load);
      report_rates(state, bench.batch_size, sizeof(Key) + c.row_transfers * dim * sizeof(float));
      return median_of(tables->settings.samples, [&] { return c.sample(bench, c.mix); });
    });
  }
}

}  // namespace

void add_gpu_cases(const Settings& settings) {
  cudaDeviceProp properties{};
  detail::check_cuda(cudaGetDeviceProperties(&properties, 0), "naming the GPU");
  benchmark::AddCustomContext("gpu", properties.name);

  const auto tables = std::make_shared<Tables>(settings);
  const size_t main_dim = settings.main_dim();
  for (const size_t dim : settings.dims) {
    add_cases_at(tables, dim, Load::kHalf);
    if (dim == main_dim) add_wall_cases(tables, dim);
    add_cases_at(tables, dim, Load::kFull);
  }
  const std::string suffix = "/dim:" + std::to_string(main_dim);
  add_case("retention" + suffix, [=](auto& state) { return retention(state, *tables, main_dim); });
  add_case("wall_create" + suffix, [=](auto&) { return wall_create(*tables, main_dim); });
}

}  // namespace emberkv::bench
