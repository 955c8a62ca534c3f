// Trains far more keys than a table holds, through a DiskStore and under a cap on memory. Then it
// checks every row, and times misses beside the disk's own random reads.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <future>
#include <iostream>

#include "benchmark/harness.h"
#include "benchmark/workload.h"
#include "emberkv/allocator.h"
#include "emberkv/disk_store.h"
#include "emberkv/embeddings.h"

namespace emberkv::bench {
namespace {

namespace fs = std::filesystem;

constexpr size_t kKeysForEachRow = 20;
constexpr size_t kRevisitEvery = 32;
constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;
constexpr uint64_t kUnspread = 0xf1de83e19937733d;
static_assert(kSpread * kUnspread == 1);

struct Plan {
  size_t keys = 100'000'000;
  size_t dim = 16;
  size_t memory_mib = 6144;
  size_t cache_mib = DiskStoreOptions().cache_bytes >> 20;
  std::string folder = Settings().folder;
  bool on_cpu = gpu_count() == 0;

  size_t batch() const { return std::min(size_t{1} << 17, keys / kKeysForEachRow / 4); }
  size_t steps() const { return detail::divide_up(keys, batch()); }

  /// Step s brings new keys, and comes back to some of those that step s / 2 brought.
  std::vector<Key> keys_of(size_t step) const {
    std::vector<Key> batch_keys;
    for (uint64_t n = step * batch(); n < std::min(keys, (step + 1) * batch()); ++n) {
      batch_keys.push_back(key_numbered(n));
    }
    for (uint64_t i = 0; step > 1 && i < batch(); i += kRevisitEvery) {
      batch_keys.push_back(key_numbered(step / 2 * batch() + i));
    }
    return batch_keys;
  }

  size_t uses_of(Key key) const {
    const uint64_t number = static_cast<uint64_t>(key) * kUnspread;
    const size_t step = number / batch();
    if (number >= keys) return 0;
    if (step == 0 || number % batch() % kRevisitEvery != 0) return 1;
    return 1 + (2 * step < steps() ? 1 : 0) + (2 * step + 1 < steps() ? 1 : 0);
  }

  static Key key_numbered(uint64_t number) { return static_cast<Key>(number * kSpread); }
};

/// SGD from zeros, with a gradient that the key fixes, so that each row is known exactly.
class Run {
 public:
  Run(const Plan& plan, const fs::path& folder)
      : plan_(plan),
        embeddings_({table_for(plan, folder)}),
        table_(embeddings_.table<float>(0)),
        ids_{buffer<Key>(2 * plan.batch()), buffer<Key>(2 * plan.batch())},
        rows_(buffer<float>(2 * plan.batch() * plan.dim)),
        gradients_(buffer<float>(2 * plan.batch() * plan.dim)),
        tape_(buffer<char>(Embeddings::tape_bytes(2 * plan.batch()), MemoryKind::kDevice)) {}

  void train() {
    const Tape tape{tape_.get(), Embeddings::tape_bytes(2 * plan_.batch())};
    Feature coming = feature(0, plan_.keys_of(0));
    for (size_t step = 0; step < plan_.steps(); ++step) {
      const Feature now = coming;
      embeddings_.forward({now}, {{rows_.get()}}, tape);
      if (step + 1 < plan_.steps()) {
        coming = feature((step + 1) % 2, plan_.keys_of(step + 1));
        embeddings_.prefetch({coming});
      }
      for (size_t i = 0; i < now.size * plan_.dim; ++i) {
        gradients_.get()[i] = -element_of(now.ids[i / plan_.dim], i % plan_.dim);
      }
      embeddings_.backward({now}, {{gradients_.get()}}, tape);
      table_.size();  // It waits, so that the host may write the buffers again.
    }
  }

  void check_every_row() const {
    size_t count = 0;
    table_.export_all([&](Key key, Score /*score*/, const float* row) {
      check(key, row);
      ++count;
    });
    require(count == plan_.keys, "the number of keys");
  }

  /// Returns the keys a second that lookups of random keys get from the store.
  double time_misses(uint64_t seed) {
    std::vector<Key> keys(plan_.batch());
    for (size_t i = 0; i < keys.size(); ++i)
      keys[i] = Plan::key_numbered(permuted(i, plan_.keys, seed));
    const Feature wanted = feature(0, keys);
    const uint64_t before = table_.statistics().store.hits;
    uint64_t served = 0;
    const double seconds = seconds_for([&] {
      embeddings_.lookup({wanted}, {{rows_.get()}});
      served = table_.statistics().store.hits - before;
    });
    for (size_t i = 0; i < keys.size(); ++i) check(keys[i], rows_.get() + i * plan_.dim);
    return static_cast<double>(served) / seconds;
  }

 private:
  static EmbeddingTable table_for(const Plan& plan, const fs::path& folder) {
    Options options;
    options.capacity = plan.keys / kKeysForEachRow;
    options.dim = plan.dim;
    options.device = plan.on_cpu ? Device::kCpu : Device::kGpu;
    options.store = std::make_shared<DiskStore>(folder, DiskStoreOptions{plan.cache_mib << 20});
    return {options, ElementType::kFloat32, Constant{0}, Sgd{1}};
  }

  template <class T>
  std::shared_ptr<T> buffer(size_t count, MemoryKind on_gpu = MemoryKind::kPinned) const {
    const MemoryKind kind = plan_.on_cpu ? MemoryKind::kHost : on_gpu;
    const size_t bytes = count * sizeof(T);
    void* memory = default_allocator()->allocate(kind, bytes, nullptr);
    if (memory == nullptr) throw std::bad_alloc();
    return {static_cast<T*>(memory),
            [=](T* own) { default_allocator()->deallocate(kind, own, bytes, nullptr); }};
  }

  Feature feature(size_t slot, const std::vector<Key>& keys) const {
    std::copy(keys.begin(), keys.end(), ids_.at(slot).get());
    return {0, ids_.at(slot).get(), keys.size()};
  }

  void check(Key key, const float* row) const {
    const auto uses = static_cast<float>(plan_.uses_of(key));
    bool right = uses > 0;
    for (size_t c = 0; c < plan_.dim; ++c) right = right && row[c] == uses * element_of(key, c);
    if (!right) require(false, "the row of key " + std::to_string(key));
  }

  const Plan plan_;
  Embeddings embeddings_;
  HashTable<float> table_;
  std::array<std::shared_ptr<Key>, 2> ids_;
  std::shared_ptr<float> rows_;
  std::shared_ptr<float> gradients_;
  std::shared_ptr<char> tape_;
};

/// Reads random blocks of the store's own files, past the page cache.
class RawDisk {
 public:
  explicit RawDisk(const fs::path& folder) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
      if (entry.path().extension() != ".sst") continue;
      const int file = open(entry.path().c_str(), O_RDONLY | O_DIRECT);
      const off_t size = lseek(file, 0, SEEK_END);
      if (size < static_cast<off_t>(kBlock)) continue;
      blocks_ += size / kBlock;
      files_.push_back({file, blocks_});
    }
    if (files_.empty()) throw Error("no file of the store allows direct reads: use more --keys");
  }

  ~RawDisk() {
    for (const File& each : files_) close(each.file);
  }

  size_t bytes() const { return blocks_ * kBlock; }

  double reads_a_second(size_t reads, size_t threads, uint64_t seed) const {
    return static_cast<double>(reads) / seconds_for([&] {
             std::vector<std::future<void>> readers;
             readers.reserve(threads);
             for (size_t t = 0; t < threads; ++t) {
               readers.push_back(std::async(std::launch::async, [&, t] {
                 for (size_t i = t; i < reads; i += threads) read(splitmix64(seed << 32 | i));
               }));
             }
             for (std::future<void>& reader : readers) reader.get();
           });
  }

 private:
  static constexpr size_t kBlock = 4096;

  struct File {
    int file;
    size_t end;  // In the blocks of all files.
  };

  void read(uint64_t random) const {
    const size_t block = random % blocks_;
    const auto in = std::partition_point(files_.begin(), files_.end(),
                                         [&](const File& each) { return each.end <= block; });
    alignas(kBlock) char bytes[kBlock];
    const auto offset = static_cast<off_t>((in->end - 1 - block) * kBlock);
    if (pread(in->file, bytes, kBlock, offset) != kBlock) throw Error("a direct read failed");
  }

  std::vector<File> files_;
  size_t blocks_ = 0;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void compare_with_disk(const Plan& plan, const fs::path& folder, Run& run) {
  const RawDisk disk(folder);
  std::vector<double> misses;
  std::vector<double> raw;
  for (uint64_t round = 0; round < 7; ++round) {
    misses.push_back(run.time_misses(round));
    raw.push_back(0);
    for (const size_t threads : {16, 64, 128}) {
      raw.back() =
          std::max(raw.back(), disk.reads_a_second(plan.batch(), threads, round + threads));
    }
  }
  std::printf("%.1f GB on disk; %.0f misses a second; the disk alone %.0f: %.0f%%\n",
              static_cast<double>(disk.bytes()) / 1e9, median(misses), median(raw),
              100 * median(misses) / median(raw));
}

void measure(const Plan& plan, const fs::path& folder) {
  Run run(plan, folder);
  std::printf("Trained %zu keys in %.0f s\n", plan.keys, seconds_for([&] { run.train(); }));
  std::printf("Checked every row in %.0f s\n", seconds_for([&] { run.check_every_row(); }));
  compare_with_disk(plan, folder, run);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf("Peak resident memory: %ld MiB\n", usage.ru_maxrss >> 10);
}

int run(int argc, char** argv) {
  Plan plan;
  CLI::App app("Measures a table over a DiskStore. docs/benchmarks.md describes the method.");
  app.option_defaults()->always_capture_default();
  app.add_option("--keys", plan.keys, "Keys to train; the table holds a twentieth of them")
      ->check(CLI::Range(size_t{10'000}, kKeysForEachRow * kMaxCapacity));
  app.add_option("--dim", plan.dim, "Floats in a row")->check(CLI::PositiveNumber);
  app.add_option("--memory-mib", plan.memory_mib, "The cap on the process's memory");
  app.add_option("--cache-mib", plan.cache_mib, "The store's cache");
  app.add_option("--folder", plan.folder, "On the disk to use")->check(CLI::ExistingDirectory);
  app.add_flag("--cpu", plan.on_cpu, "Use a CPU table even if there is a GPU");
  CLI11_PARSE(app, argc, argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A log shows how far a long run has come.

  const rlimit cap{plan.memory_mib << 20, plan.memory_mib << 20};
  if (setrlimit(RLIMIT_DATA, &cap) != 0) throw Error("the cap on memory cannot be set");
  const auto remove = [](const fs::path* path) { fs::remove_all(*path); };
  const fs::path path = fs::path(plan.folder) / ("emberkv-store-" + std::to_string(getpid()));
  const std::unique_ptr<const fs::path, decltype(remove)> folder(&path, remove);
  measure(plan, *folder);
  return 0;
}

}  // namespace
}  // namespace emberkv::bench

int main(int argc, char** argv) {
  try {
    return emberkv::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
