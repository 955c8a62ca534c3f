#include "src/routing/router.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "emberkv/errors.h"
#include "src/backend/cpu/queue.h"
#include "src/routing/route.h"

namespace emberkv::detail {
namespace {

struct OnCpu {
  template <class Work>
  void run(Stream /*stream*/, const Work& work) const {
    work(CpuQueue(threads));
  }

  ThreadPool* threads;
};

void check_features(const std::vector<Feature>& features) {
  size_t ids = 0;
  size_t lines = 0;
  for (size_t f = 0; f < features.size(); ++f) {
    const Feature& feature = features[f];
    if (feature.size > 0 && feature.output_rows() == 0) {
      throw InvalidArgument("route: features[" + std::to_string(f) +
                            "] has ids, but its offsets name no bag");
    }
    ids += feature.size;
    lines += feature.output_rows();
  }
  if (features.empty()) throw InvalidArgument("route: there are no features");
  if (std::max(ids, lines) > kMaxBatch) {
    throw InvalidArgument("route: the number of ids or of output rows is more than kMaxBatch");
  }
}

}  // namespace

Router::Router(std::vector<RoutedTable> tables, uint32_t ranks)
    : tables_(std::move(tables)), order_(tables_.size()), ranks_(ranks) {
  std::iota(order_.begin(), order_.end(), 0U);
  std::stable_sort(order_.begin(), order_.end(),
                   [&](uint32_t a, uint32_t b) { return tables_[a].dim < tables_[b].dim; });
}

std::unique_ptr<Route> Router::route(const std::vector<Feature>& features, int gpu) {
  check_features(features);
  if (gpu >= 0) return make_gpu_route(*this, features, gpu);
  return std::make_unique<RouteOn<OnCpu>>(*this, features, OnCpu{&threads_});
}

Requests Router::requests(const int64_t* counts, const Key* ids, const Score* scores) const {
  Requests requests;
  size_t first = 0;
  size_t floats = 0;
  for (size_t asker = 0; asker < ranks_; ++asker) {
    const int64_t* line = counts + asker * (Outbox::kHeader + tables_.size()) + Outbox::kHeader;
    for (const uint32_t table : order_) {
      if (line[table] == Outbox::kNotAsked) continue;
      const auto size = static_cast<size_t>(line[table]);
      Feature& feature = requests.features.emplace_back(Feature{table, ids + first, size});
      if (tables_[table].takes_scores) feature.scores = scores + first;
      requests.starts.push_back(floats);
      first += size;
      floats += size * tables_[table].dim;
    }
  }
  return requests;
}

}  // namespace emberkv::detail
