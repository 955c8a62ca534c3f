// A consumer of training, checkpoints and serving.
#include "emberkv/serving.h"

// NOLINTNEXTLINE(bugprone-exception-escape): it fails the test.
int main() {
  emberkv::EmbeddingTable table;
  table.options.capacity = 10;
  table.options.dim = 3;
  table.options.device = emberkv::Device::kCpu;
  emberkv::Embeddings embeddings({table});
  emberkv::save(embeddings, "model");
  emberkv::ServingOptions options;
  options.device = emberkv::Device::kCpu;
  return emberkv::ServingTables("model", options).info().tables.size() == 1 ? 0 : 1;
}
