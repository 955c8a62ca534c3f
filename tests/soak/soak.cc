#include "tests/soak/soak.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <filesystem>
#include <fstream>
#include <future>
#include <stdexcept>
#include <tuple>

#include "emberkv/checkpoint.h"
#include "tests/soak/caller.h"

namespace emberkv::testing {
namespace soaking {
namespace {

constexpr unsigned kThreads = 16;
constexpr unsigned kStreams = 8;
constexpr size_t kMiB = size_t{1} << 20;

void require_equal(uint64_t a, uint64_t b, const std::string& what) {
  if (a == b) return;
  throw std::runtime_error(what + ": " + std::to_string(a) + ", not " + std::to_string(b));
}

void require_at_most(uint64_t a, uint64_t most, const std::string& what) {
  require_equal(std::max(a, most), most, what + " are too many");
}

/// Denies one request in four.
class StingyAllocator : public Allocator {
 public:
  explicit StingyAllocator(uint64_t seed) : draws_(seed) {}

  void* allocate(MemoryKind kind, size_t bytes, Stream stream) override {
    if (mix_bits(draws_++) % 4 == 0) {
      ++denials;
      return nullptr;
    }
    void* memory = default_allocator()->allocate(kind, bytes, stream);
    live_bytes += bytes;
    return memory;
  }

  void deallocate(MemoryKind kind, void* memory, size_t bytes, Stream stream) noexcept override {
    live_bytes -= bytes;
    default_allocator()->deallocate(kind, memory, bytes, stream);
  }

  std::atomic<uint64_t> denials = 0;
  std::atomic<size_t> live_bytes = 0;

 private:
  std::atomic<uint64_t> draws_;
};

void require_sound(const Counts& counts) {
  require_equal(counts.foreign_rows, 0, "rows that were not their key's");
  require_equal(counts.stale_rows, 0, "rows that had missed a write");
  require_equal(counts.lost_keys, 0, "keys that could not be found");
}

/// Returns how many keys the table holds.
uint64_t audit(HashTable<Value>& table) {
  const TestStream stream(table.device());
  Caller auditor(table, stream, 0, 0);
  auditor.audit();
  require_sound(auditor.counts());
  require_equal(auditor.counts().keys_seen, table.size(), "keys held, against the size");
  return table.size();
}

class Round {
 public:
  Round(const SoakSettings& settings, int number, const std::shared_ptr<Allocator>& allocator)
      : settings_(settings),
        seed_(mix_bits(mix_bits(settings.seed) + number)),
        table_(until_granted([&] { return HashTable<Value>(options(number, allocator)); })) {
    for (unsigned s = 0; s < kStreams; ++s) streams_.emplace_back(settings.device);
    for (unsigned t = 0; t < kThreads; ++t) {
      callers_.emplace_back(table_, streams_[t % kStreams], t, seed_ + t);
    }
  }

  ~Round() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  void run(SoakTotals& totals) {
    const uint64_t keys_each = settings_.keys / settings_.rounds / kThreads + 1;
    std::vector<std::future<void>> threads;
    threads.reserve(kThreads);
    for (Caller& caller : callers_) {
      threads.push_back(std::async(std::launch::async, [&caller, keys_each] {
        while (caller.keys_called() < keys_each) caller.call_at_random();
      }));
    }
    for (std::future<void>& thread : threads) {
      while (thread.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
        save_and_audit(totals);
      }
      thread.get();
    }
    save_and_audit(totals);
    balance(totals);
    table_.clear();
    require_equal(audit(table_), 0, "keys after a clear");
  }

 private:
  Options options(int number, const std::shared_ptr<Allocator>& allocator) const {
    Options options;
    options.max_capacity = size_t{1} << settings_.capacity_bits;
    options.capacity = options.max_capacity / 100;
    options.dim = kDim;
    options.policy = static_cast<Policy>(number % (static_cast<int>(Policy::kNoEviction) + 1));
    options.device = settings_.device;
    options.allocator = allocator;
    options.hbm_budget = options.max_capacity / 3 * kDim * sizeof(Value);
    options.hash_seed = seed_;
    return options;
  }

  void save_and_audit(SoakTotals& totals) {
    until_granted([&] { return save_in_background(table_, path_); }).wait();
    HashTable<Value> copy = load_table<Value>(path_);
    require_equal(audit(copy), inspect(path_).tables[0].size, "keys in a checkpoint");
    ++totals.saves;
  }

  void balance(SoakTotals& totals) {
    uint64_t keys_in = 0;
    uint64_t keys_erased = 0;
    for (const Caller& caller : callers_) {
      const Counts counts = caller.counts();
      require_sound(counts);
      keys_in += counts.keys_in;
      keys_erased += counts.keys_erased;
      totals.keys += caller.keys_called();
    }
    const Statistics statistics = table_.statistics();
    require_equal(statistics.inserts, keys_in, "inserts, against the outcomes");
    require_equal(audit(table_) + keys_erased + statistics.evictions, keys_in,
                  "keys held and out, against keys in");

    // The rows and their bookkeeping, and the scratch of the largest call and prefetch.
    constexpr size_t kMostBytesAKey = 300;
    require_at_most(statistics.device_bytes + statistics.pinned_bytes + statistics.host_bytes,
                    kMostBytesAKey * table_.max_capacity() + kMiB, "the table's bytes");
    totals.evictions += statistics.evictions;
    totals.rows_moved += statistics.hbm_tier.bytes_moved_in / (kDim * sizeof(Value));
  }

  const SoakSettings& settings_;
  const uint64_t seed_;
  const std::string path_ = settings_.folder + "/emberkv-soak-" + std::to_string(getpid());
  std::deque<TestStream> streams_;
  HashTable<Value> table_;
  std::deque<Caller> callers_;
};

size_t resident_bytes() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

}  // namespace
}  // namespace soaking

SoakTotals soak(const SoakSettings& settings, std::ostream& log) {
  using namespace soaking;               // NOLINT(google-build-using-namespace)
  constexpr size_t kSlack = 512 * kMiB;  // For what the C heap and the driver keep.
  const auto allocator = std::make_shared<StingyAllocator>(settings.seed << 32);
  SoakTotals totals;
  size_t first_resident = 0;
  size_t first_free = 0;
  for (int number = 0; number < settings.rounds; ++number) {
    Round(settings, number, allocator).run(totals);
    totals.denials = allocator->denials;

    const size_t resident = resident_bytes();
    const size_t free = settings.device == Device::kGpu ? free_gpu_bytes() : 0;
    log << totals.keys << " keys, " << totals.evictions << " evictions, " << totals.rows_moved
        << " rows moved, " << totals.saves << " saves, " << totals.denials
        << " denials; MiB: " << resident / kMiB << " resident, " << free / kMiB
        << " free on the GPU\n"
        << std::flush;
    require_equal(allocator->live_bytes, 0, "bytes that outlived their table");
    if (number == 0) std::tie(first_resident, first_free) = std::pair(resident, free);
    if (!settings.owns_the_machine) continue;
    require_at_most(resident, first_resident + kSlack, "resident bytes");
    require_at_most(first_free, free + kSlack, "bytes taken on the GPU");
  }
  return totals;
}

}  // namespace emberkv::testing
