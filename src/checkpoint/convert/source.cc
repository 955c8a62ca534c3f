#include "src/checkpoint/convert/source.h"

#include <algorithm>
#include <cmath>

#include "src/checkpoint/convert/scores.h"
#include "src/checkpoint/save/builder.h"
#include "src/embedding/input/checks.h"
#include "src/embedding/trainer/elements.h"
#include "src/embedding/trainer/optimizer.h"

namespace emberkv::detail::peers {
namespace {

using checkpoint::Builder;
using checkpoint::TableSpec;

std::size_t max_capacity_of(const Source& source) {
  const ImportOptions& options = source.options;
  const std::uint64_t capacity = std::max<std::uint64_t>(options.capacity, source.size);
  const std::uint64_t most = std::max<std::uint64_t>(capacity, options.max_capacity);
  require(most <= kMaxCapacity, "a table holds at most " + std::to_string(kMaxCapacity) +
                                    " keys, not " + std::to_string(most));
  require(options.max_capacity == 0 || options.max_capacity == most,
          "max_capacity is " + std::to_string(options.max_capacity) +
              ", but the table starts with room for " + std::to_string(capacity) + " keys");
  if (options.capacity > 0 || options.max_capacity > 0) return most;
  return std::clamp<std::uint64_t>(16 * source.size, 1 << 24, kMaxCapacity);
}

bool lacks_ftrl_state(const Source& source) {
  const auto& optimizer = source.options.optimizer;
  return source.widths.state == 0 && optimizer && std::holds_alternative<Ftrl>(*optimizer);
}

TableSpec spec_of(const Source& source, std::size_t number) {
  const ImportOptions& options = source.options;
  EmbeddingTable settings;
  settings.options.capacity = options.capacity;
  settings.options.max_capacity = max_capacity_of(source);
  settings.options.dim = options.dim;
  settings.options.policy = options.policy.value_or(Policy::kLru);
  settings.element_type = options.element_type;
  settings.optimizer = options.optimizer.value_or(Sgd{});
  if (options.optimizer) check_table(settings, number);
  const std::size_t bytes = source.widths.row / options.dim;
  return {options.name,
          {{bytes, bytes, options.element_type}, source.dtype},
          settings,
          lacks_ftrl_state(source) ? 2 * options.dim : source.widths.state / sizeof(float)};
}

/// The accumulators come first in the state.
void subtract_initial_squares(const UpdateRule& rule, std::size_t dim, const Piece& piece) {
  const std::size_t state_dim = rule.state_dim(dim);
  auto* state = reinterpret_cast<float*>(piece.state);
  for (std::size_t i = 0; i < piece.size; ++i) {
    for (std::size_t c = 0; c < std::min(dim, state_dim); ++c) {
      state[i * state_dim + c] -= rule.initial_squares;
    }
  }
}

float element_at(const std::byte* rows, std::size_t i, ElementType type) {
  if (type == ElementType::kFloat16) return to_float(reinterpret_cast<const Float16*>(rows)[i]);
  if (type == ElementType::kBFloat16) return to_float(reinterpret_cast<const BFloat16*>(rows)[i]);
  return reinterpret_cast<const float*>(rows)[i];
}

/// FTRL works a row out from its linear term, so a step from fresh state would forget the row.
/// This is the state that gives these rows.
std::vector<float> ftrl_state_for(const UpdateRule& rule, const ImportOptions& options,
                                  const Piece& piece) {
  const std::size_t dim = options.dim;
  const float quadratic = (rule.eps + std::sqrt(rule.initial_squares)) / rule.lr + rule.l2;
  std::vector<float> state(piece.size * 2 * dim);
  for (std::size_t i = 0; i < piece.size; ++i) {
    for (std::size_t c = 0; c < dim; ++c) {
      const float value = element_at(piece.rows, i * dim + c, options.element_type);
      const float linear = -value * quadratic - std::copysign(rule.l1, value);
      if (value != 0 && std::isfinite(linear)) state[(2 * i + 1) * dim + c] = linear;
    }
  }
  return state;
}

void copy(const Source& source, const TableSpec& table, std::size_t number, Builder& builder) {
  const UpdateRule rule = UpdateRule::of(table.settings.optimizer);
  Scores scores(table.settings.options.policy, source.widths.score, source.scores_are_ages);
  std::vector<Score> converted;
  std::vector<float> made_state;
  source.read([&](Piece piece) {
    converted.resize(piece.size);
    for (std::size_t i = 0; i < piece.size; ++i) {
      converted[i] = scores.convert(piece.scores + i * source.widths.score);
    }
    if (lacks_ftrl_state(source)) {
      made_state = ftrl_state_for(rule, source.options, piece);
      piece.state = reinterpret_cast<std::byte*>(made_state.data());
    } else if (table.state_dim > 0 && source.state_has_initial_value) {
      subtract_initial_squares(rule, source.options.dim, piece);
    }
    builder.add(number, {piece.size, piece.keys, converted.data(), nullptr, nullptr, piece.rows,
                         table.state_dim > 0 ? piece.state : nullptr});
  });
  TableCounters counters = scores.counters();
  counters.steps = source.steps;
  counters.lr = std::visit([](const auto& own) { return own.lr; }, table.settings.optimizer);
  builder.set_counters(number, counters);
}

}  // namespace

void require(bool holds, const std::string& cause) {
  if (!holds) throw InvalidArgument("import: " + cause);
}

void check_dim(std::size_t dim, std::size_t element_bytes) {
  const std::size_t most = kMaxRowBytes / element_bytes;
  require(dim >= 1 && dim <= most, "dim must be from 1 to " + std::to_string(most));
}

CheckpointInfo write_checkpoint(const std::vector<Source>& sources, const std::string& path) {
  std::vector<TableSpec> tables;
  tables.reserve(sources.size());
  for (const Source& source : sources) tables.push_back(spec_of(source, tables.size()));
  const bool trains = sources[0].options.optimizer.has_value();
  Builder builder({path}, tables, {}, trains ? std::optional(EmbeddingOptions{}) : std::nullopt);
  for (std::size_t t = 0; t < sources.size(); ++t) copy(sources[t], tables[t], t, builder);
  return builder.commit();
}

}  // namespace emberkv::detail::peers
