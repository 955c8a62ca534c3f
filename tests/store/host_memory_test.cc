// Host memory runs out at each allocation of a call in turn. No row may go missing or come back.
#include <functional>
#include <new>

#include "tests/store/support.h"
#include "tests/support/allocation_spy.h"

namespace emberkv::testing {
namespace {

using HostCall = std::function<void(HashTable<std::int32_t>&)>;

/// Keys 0 to 29 have a copy in the store. Those from 20 on are also in the table, and have changed.
HashTable<std::int32_t> with_stale_copies(std::size_t capacity) {
  Options made;
  made.capacity = capacity;
  made.dim = 4;
  made.device = Device::kCpu;
  Table table(over_a_map(made));
  for (std::size_t first = 0; first < 30; first += 10) put(table, sequence(first, 10));
  everything_in(table);
  put(table, sequence(20, 10), 1);
  return std::move(table.table);
}

bool runs_out(const HostCall& call, Table& table, int successes) {
  try {
    const FailingNew failing(successes);
    call(table.table);
    return false;
  } catch (const std::bad_alloc&) {
    return true;
  }
}

/// Repeats the call after each failure. Returns how many failures left the table unusable.
int run_out_at_each_allocation(const HostCall& call) {
  const Keys all = sequence(0, 40);
  Table roomy(with_stale_copies(all.size()));
  call(roomy.table);
  Disk disk;
  disk.save(roomy.table, "full");
  for (int successes = 0, unusable = 0;; ++successes) {
    SCOPED_TRACE(successes);
    Table small(with_stale_copies(10));
    if (!runs_out(call, small, successes)) {
      EXPECT_GT(successes, 0);
      return unusable;
    }
    try {
      call(small.table);
      EXPECT_EQ(small.find(all).rows, roomy.find(all).rows);
      EXPECT_EQ(everything_in(small).size(), roomy.table.size());
    } catch (const StoreError& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("load a checkpoint"));
      ++unusable;
      disk.load_into(small.table, "full");
      EXPECT_EQ(everything_in(small), everything_in(roomy));
    }
  }
}

TEST(StoreWithoutHostMemory, ACallThatMovesKeysCanBeRepeated) {
  const Keys keys = joined(sequence(0, 5), sequence(35, 5));
  const std::vector<std::int32_t> rows = rows_of(keys, 4, 2);
  const HostCall insert = [&](auto& table) {
    table.insert_or_assign({keys.data(), keys.size()}, rows.data());
  };
  const HostCall flush = [](auto& table) { table.export_all([](Key, Score, const auto*) {}); };
  EXPECT_EQ(run_out_at_each_allocation(insert), 0);
  EXPECT_EQ(run_out_at_each_allocation(flush), 0);
}

TEST(StoreWithoutHostMemory, AnErasureThatBreaksOffLetsNoKeyComeBack) {
  const Keys keys = sequence(15, 10);
  Filter odd;
  odd.key_mask = odd.key_pattern = 1;
  const HostCall erase = [&](auto& table) { table.erase({keys.data(), keys.size()}); };
  const HostCall erase_if = [&](auto& table) { table.erase_if(odd); };
  EXPECT_GT(run_out_at_each_allocation(erase), 0);
  EXPECT_GT(run_out_at_each_allocation(erase_if), 0);
}

}  // namespace
}  // namespace emberkv::testing
