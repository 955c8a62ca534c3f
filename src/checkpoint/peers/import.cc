#include <algorithm>
#include <filesystem>
#include <functional>

#include "emberkv/peers.h"
#include "src/checkpoint/builder.h"
#include "src/checkpoint/dtype.h"
#include "src/checkpoint/peers/dump.h"
#include "src/checkpoint/peers/dynamicemb_args.h"
#include "src/checkpoint/peers/scores.h"
#include "src/checkpoint/peers/scratch_folder.h"
#include "src/checkpoint/peers/shard_names.h"
#include "src/checkpoint/peers/slot_join.h"
#include "src/embedding/checks.h"
#include "src/embedding/optimizer.h"

namespace emberkv {
namespace {

using namespace detail::peers;  // NOLINT(google-build-using-namespace)
using detail::Method;
using detail::Rule;
using detail::checkpoint::Builder;
using detail::checkpoint::element_bytes;
using detail::checkpoint::TableSpec;

void require(bool holds, const std::string& cause) {
  if (!holds) throw InvalidArgument("import: " + cause);
}

std::size_t row_bytes_of(const ImportOptions& options) {
  const std::size_t bytes = element_bytes(options.element_type);
  require(bytes > 0, "element_type must not be opaque");
  const std::size_t most = kMaxRowBytes / bytes;
  require(options.dim >= 1 && options.dim <= most, "dim must be from 1 to " + std::to_string(most));
  return options.dim * bytes;
}

/// A table to import, whichever system wrote it.
struct Source {
  ImportOptions options;
  std::uint64_t size;
  Widths widths;
  std::function<void(const OnPiece&)> read;
  std::uint64_t steps = 0;
  bool scores_are_ages = false;
};

Source source_of(const Dump& dump, const ImportOptions& options) {
  const auto read = [dump, progress = options.progress](const OnPiece& receive) {
    Meter meter{progress, dump.bytes()};
    dump.read(meter, receive);
  };
  return {options, dump.size(), dump.widths(), read};
}

/// The others keep the initial value in their accumulators, which come first in the state.
void subtract_initial_squares(const Rule& rule, std::size_t dim, const Piece& piece) {
  const std::size_t state_dim = rule.state_dim(dim);
  auto* state = reinterpret_cast<float*>(piece.state);
  for (std::size_t i = 0; i < piece.size; ++i) {
    for (std::size_t c = 0; c < std::min(dim, state_dim); ++c) {
      state[i * state_dim + c] -= rule.initial_squares;
    }
  }
}

TableSpec spec_of(const Source& source, std::size_t number) {
  const ImportOptions& options = source.options;
  const std::uint64_t capacity = std::max<std::uint64_t>(options.capacity, source.size);
  require(capacity <= kMaxCapacity, "a table holds at most " + std::to_string(kMaxCapacity) +
                                        " keys, not " + std::to_string(capacity));
  EmbeddingTable settings;
  settings.options.capacity = options.capacity;
  settings.options.dim = options.dim;
  settings.options.policy = options.policy.value_or(Policy::kLru);
  settings.element_type = options.element_type;
  settings.optimizer = options.optimizer.value_or(Sgd{});
  if (options.optimizer) detail::check_table(settings, number);
  const std::size_t bytes = element_bytes(options.element_type);
  return {options.name,
          {{bytes, bytes, options.element_type}},
          settings,
          source.widths.state / sizeof(float)};
}

void copy(const Source& source, const TableSpec& table, std::size_t number, Builder& builder) {
  const Rule rule = Rule::of(table.settings.optimizer);
  Scores scores(table.settings.options.policy, source.widths.score, source.scores_are_ages);
  std::vector<Score> converted;
  source.read([&](const Piece& piece) {
    converted.resize(piece.size);
    for (std::size_t i = 0; i < piece.size; ++i) {
      converted[i] = scores.convert(piece.scores + i * source.widths.score);
    }
    if (table.state_dim > 0) subtract_initial_squares(rule, source.options.dim, piece);
    builder.add(number, {piece.size, piece.keys, converted.data(), nullptr, nullptr, piece.rows,
                         table.state_dim > 0 ? piece.state : nullptr});
  });
  detail::Vitals vitals = scores.vitals();
  vitals.steps = source.steps;
  builder.set_vitals(number, vitals);
}

CheckpointInfo write(const std::vector<Source>& sources, const std::string& path) {
  std::vector<TableSpec> tables;
  tables.reserve(sources.size());
  for (const Source& source : sources) tables.push_back(spec_of(source, tables.size()));
  const bool trains = sources[0].options.optimizer.has_value();
  Builder builder({path}, tables, {}, trains ? std::optional(EmbeddingOptions{}) : std::nullopt);
  for (std::size_t t = 0; t < sources.size(); ++t) copy(sources[t], tables[t], t, builder);
  return builder.commit();
}

DynamicEmbArgs read_dynamicemb_args(const std::string& path) {
  const std::uint64_t size = disk().size_of(path);
  if (size > kMaxArgsBytes) throw CheckpointError(path, "it is too large to be DynamicEmb's");
  std::string text(size, '\0');
  text.resize(read_all(*disk().open(path), text.data(), text.size()));
  return parse_dynamicemb_args(text, path);
}

/// Under LFU, DynamicEmb may keep a time beside each count.
std::size_t dynamicemb_score_bytes(const std::vector<Shard>& shards, Policy policy) {
  if (shards[0].scores.empty()) return 0;
  const bool two_columns = std::any_of(shards.begin(), shards.end(), [](const Shard& shard) {
    return disk().size_of(shard.scores) > disk().size_of(shard.keys);
  });
  return (policy == Policy::kLfu && two_columns ? 2 : 1) * sizeof(Score);
}

Source dynamicemb_source(const std::string& folder, ImportOptions options) {
  require(options.element_type == ElementType::kFloat32, "DynamicEmb's files are always float32");
  require(!options.optimizer, "a DynamicEmb dump records its own optimizer");
  const std::string prefix = std::filesystem::path(folder) / options.name;
  const std::vector<Shard> shards = dynamicemb_shards(prefix, names_near(prefix));
  const DynamicEmbArgs args = read_dynamicemb_args(prefix + "_opt_args.json");
  options.optimizer = args.optimizer;
  options.policy = options.policy.value_or(args.policy);

  Widths widths{row_bytes_of(options), dynamicemb_score_bytes(shards, args.policy)};
  if (!shards[0].state.empty()) {
    widths.state = Rule::of(args.optimizer).state_dim(options.dim) * sizeof(float);
  }
  Source source = source_of(Dump(shards, widths), options);
  source.steps = widths.state > 0 ? args.steps : 0;  // Fresh moments need their bias corrected.
  source.scores_are_ages = args.policy == Policy::kLru;
  return source;
}

}  // namespace

CheckpointInfo import_hkv(const HkvFiles& files, const std::string& path,
                          const ImportOptions& options, std::size_t score_bytes) {
  require(score_bytes == 4 || score_bytes == 8, "score_bytes must be 4 or 8");
  const Dump dump({{files.keys, files.values, files.scores}},
                  {row_bytes_of(options), files.scores.empty() ? 0 : score_bytes});
  return write({source_of(dump, options)}, path);
}

CheckpointInfo import_tfra(const TfraVariables& variables, const std::string& path,
                           const ImportOptions& options) {
  const auto dump_of = [&](const std::string& variable) {
    return Dump(tfra_shards(variable, names_near(variable)), {row_bytes_of(options)});
  };
  const Dump embeddings = dump_of(variables.embeddings);
  if (variables.slots.empty()) return write({source_of(embeddings, options)}, path);

  require(options.optimizer.has_value(), "slots need the optimizer whose state they are");
  require(options.element_type == ElementType::kFloat32, "slots must be of float32");
  const Rule rule = Rule::of(options.optimizer.value_or(Sgd{}));
  const auto needed = static_cast<std::size_t>(detail::slots_of(rule.method));
  require(variables.slots.size() == needed, "this optimizer has " + std::to_string(needed) +
                                                " slots, not " +
                                                std::to_string(variables.slots.size()));
  require(rule.method != Method::kAdam || variables.steps > 0,
          "Adam's slots need its count of steps, on which its bias correction depends");
  std::vector<Slot> slots;
  slots.reserve(needed);
  for (const std::string& slot : variables.slots) {
    slots.push_back({dump_of(slot), slots.empty() ? rule.initial_squares : 0});
  }
  const auto read = [&](const OnPiece& receive) {
    join_slots(embeddings, slots, path, options.progress, receive);
  };
  const Widths widths{embeddings.widths().row, 0, needed * embeddings.widths().row};
  return write({{options, embeddings.size(), widths, read, variables.steps}}, path);
}

CheckpointInfo import_dynamicemb(const std::string& folder, const std::string& path,
                                 const std::vector<ImportOptions>& tables) {
  require(!tables.empty(), "there is no table");
  std::vector<Source> sources;
  sources.reserve(tables.size());
  for (const ImportOptions& table : tables) sources.push_back(dynamicemb_source(folder, table));
  return write(sources, path);
}

}  // namespace emberkv
