// A consumer of the store on disk.
#include <memory>

#include "emberkv/disk_store.h"
#include "emberkv/hash_table.h"

// NOLINTNEXTLINE(bugprone-exception-escape): it fails the test.
int main() {
  emberkv::Options options;
  options.capacity = 1;
  options.dim = 1;
  options.device = emberkv::Device::kCpu;
  options.store = std::make_shared<emberkv::DiskStore>("rows");
  emberkv::HashTable<emberkv::Key> table(options);
  for (const emberkv::Key key : {1, 2, 3}) table.insert_or_assign({&key, 1}, &key);

  emberkv::Key sum = 0;
  table.export_all([&](emberkv::Key, emberkv::Score, const emberkv::Key* row) { sum += *row; });
  return sum == 6 ? 0 : 1;
}
