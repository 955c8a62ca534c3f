// A consumer of HierarchicalKV's interface.
#include "merlin_hashtable.cuh"

// NOLINTNEXTLINE(bugprone-exception-escape): it fails the test.
int main() {
  if (emberkv::gpu_count() == 0) return 0;  // Linking is then the whole test.
  nv::merlin::HashTableOptions options;
  options.init_capacity = options.max_capacity = 1024;
  options.max_hbm_for_vectors = nv::merlin::GB(1);
  nv::merlin::HashTable<std::int64_t, float> table;
  table.init(options);
  return table.capacity() == 1024 ? 0 : 1;
}
