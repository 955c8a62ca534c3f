#include "src/routing/router.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <string>

#include "emberkv/errors.h"
#include "src/dispatch/make_on.h"
#include "src/routing/route.h"

namespace emberkv::detail {
namespace {

void check_input(const Input& input) {
  size_t ids = input.batch.size;
  size_t output_rows = input.batch.features * input.batch.bags;
  if (ids > 0 && output_rows == 0) throw InvalidArgument("route: the batch has ids, but no bags");
  for (size_t f = 0; input.features != nullptr && f < input.features->size(); ++f) {
    const Feature& feature = (*input.features)[f];
    if (feature.size > 0 && feature.output_rows() == 0) {
      throw InvalidArgument("route: features[" + std::to_string(f) +
                            "] has ids, but its offsets name no bag");
    }
    ids += feature.size;
    output_rows += feature.output_rows();
  }
  if (std::max(ids, output_rows) > kMaxBatch) {
    throw InvalidArgument("route: the number of ids or of output rows is more than kMaxBatch");
  }
}

}  // namespace

Router::Router(const EmbeddingCore& core, std::uint32_t ranks)
    : tables_(core.tables()),
      order_(tables_.size()),
      ranks_(ranks),
      salt_(std::random_device()()),
      format_{tables_.size(), false, false, {}} {
  for (size_t t = 0; t < tables_.size(); ++t) {
    EmbeddingTable& table = tables_[t];
    table.options = core.table(t, table.element_type)->options();  // With its defaults filled in.
    dim_groups_.push_back(dim_group_of(tables_, t));
    format_.has_scores |= table.options.policy == Policy::kCustom;
    format_.has_uses |= counts_uses(table.options.policy) || table.admit_after > 1;
  }
  std::iota(order_.begin(), order_.end(), size_t{0});
  std::stable_sort(order_.begin(), order_.end(),
                   [&](size_t a, size_t b) { return dim_groups_[a] < dim_groups_[b]; });
}

std::unique_ptr<Route> Router::route(const Input& input) const {
  check_input(input);
  return make_on<Route, RouteOn>(tables_[0].options.device, *this, input);
}

MessageFormat Router::format(Room room) const {
  const Room most{static_cast<int64_t>(kMaxBatch / ranks_), (UINT32_MAX - 1) / ranks_};
  if (!most.holds(room)) {
    throw InvalidArgument("route: a rank would be asked for more than 2^30 ids or 2^34 elements");
  }
  MessageFormat format = format_;
  format.room = room;
  return format;
}

}  // namespace emberkv::detail
