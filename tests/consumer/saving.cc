// A consumer of training and checkpoints.
#include "emberkv/checkpoint.h"

// NOLINTNEXTLINE(bugprone-exception-escape): it fails the test.
int main() {
  emberkv::EmbeddingTable table;
  table.options.capacity = 10;
  table.options.dim = 3;
  table.options.device = emberkv::Device::kCpu;
  emberkv::Embeddings embeddings({table});
  emberkv::save(embeddings, "model");
  return emberkv::verify("model").tables.size() == 1 ? 0 : 1;
}
