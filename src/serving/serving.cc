#include "src/serving/serving.h"

#include "src/backend/cuda/gpu.h"
#include "src/dispatch/make_on.h"

namespace emberkv::detail {

std::unique_ptr<ServingCore> ServingCore::make(std::vector<EmbeddingTable> tables,
                                               const ServingOptions& options) {
  if (options.row_type < RowType::kSaved || options.row_type > RowType::kInt4) {
    throw InvalidArgument("ServingTables: options.row_type is not a RowType");
  }
  Options shared;
  shared.capacity = std::max<size_t>(options.capacity, 1);
  shared.dim = 1;
  shared.device = options.device;
  shared.gpu = options.gpu;
  shared.threads = options.threads;
  shared.allocator = options.allocator;
  shared = checked_options(shared, {1, 1, ElementType::kOpaque});
  std::shared_ptr<CurrentGpu> current;
  if (shared.device == Device::kGpu) {
    shared.gpu = choose_gpu(shared.gpu);
    current = start_gpu(shared.gpu);
  }
  for (EmbeddingTable& table : tables) {
    shared.dim = table.options.dim;
    table.options = shared;
  }
  return make_on<ServingCore, ServingOn>(shared.device, tables, options.row_type);
}

}  // namespace emberkv::detail
