// The calls that load a checkpoint, and the settings of the tables that they make.
#include <algorithm>

#include "emberkv/detail/backend/portable.h"
#include "src/checkpoint/format/dtype.h"
#include "src/checkpoint/load/key_counter.h"
#include "src/checkpoint/load/match.h"
#include "src/checkpoint/load/restore.h"
#include "src/store/stored_entries.h"

namespace emberkv::detail::checkpoint {
namespace {

/// A share gets its fraction of the capacities and a margin.
void fit_to_share(const Extract& extract, Options& options) {
  if (const Part* part = extract.whole_part()) {
    options.capacity = part->counters.capacity;
    options.max_capacity = part->max_capacity;
    return;
  }
  const std::uint32_t count = extract.choice().share.count;
  for (std::size_t* capacity : {&options.capacity, &options.max_capacity}) {
    *capacity = std::min(capacity_of_share(*capacity, count), kMaxCapacity);
  }
}

/// Raises the capacities if there are more keys than that.
void fit_to_keys(const Opened& opened, const Extract& extract, Options& options) {
  const Fetches entries = extract.fetches(Section::kEntries);
  if (items_in(entries) <= options.max_capacity) return;
  ProgressMeter silent;
  const Staging staging = staging_for(entries);
  const std::size_t keys =
      KeyCounter{opened.data(), staging, nullptr, silent}.count_absent(entries);
  if (keys <= options.max_capacity) return;
  options.capacity = options.max_capacity = std::min(keys, kMaxCapacity);
}

/// If the saved table had no store, the checkpoint's chain stands for the store's owner.
std::shared_ptr<StoreOrigin> store_origin_of(const Opened& opened, const Extract& extract) {
  const std::uint64_t saved = extract.parts()[0]->counters.store_owner;
  const std::uint64_t of_chain =
      std::stoull(opened.manifest().link.base.substr(0, 16), nullptr, 16);
  return std::make_shared<StoreOrigin>(StoreOrigin{saved != 0 ? saved : of_chain});
}

/// For the `number`-th of the `count` tables that the load makes.
EmbeddingTable settings_for(const Opened& opened, const Choice& choice, const Overrides& overrides,
                            std::size_t number = 0, std::size_t count = 1) {
  if (!overrides.stores.empty() && overrides.stores.size() != count) {
    throw InvalidArgument("load: overrides.stores has " + std::to_string(overrides.stores.size()) +
                          " stores for " + std::to_string(count) + " tables");
  }
  if (const Link& link = opened.manifest().link; link.is_delta()) {
    opened.fail("it is delta " + std::to_string(link.sequence) +
                " of a chain. Load the chain's full checkpoint, and apply its deltas to that");
  }
  const Extract extract(opened.manifest(), choice);
  check_sizes(opened.data(), extract.fetches(Section::kEntries));
  EmbeddingTable settings = extract.table().settings;
  settings.admission_counters = extract.parts()[0]->admission_counters;

  Options& options = settings.options;
  if (!overrides.stores.empty()) options.store = overrides.stores[number];
  options.store_origin = store_origin_of(opened, extract);
  const bool grows = options.max_capacity > options.capacity;
  if (grows || !overrides.capacity) {
    fit_to_share(extract, options);
    if (options.store == nullptr) fit_to_keys(opened, extract, options);
  }
  if (overrides.capacity) {
    options.capacity = *overrides.capacity;
    options.max_capacity = std::max(options.capacity, grows ? options.max_capacity : 0);
  } else {
    const std::size_t most = overrides.max_capacity.value_or(0);
    if (most > 0) options.capacity = std::min(options.capacity, most);
  }
  // The saved table forgot no key. Without its store, this one has to grow instead.
  const bool lost_store = extract.parts()[0]->counters.store_owner != 0 && options.store == nullptr;
  if (lost_store && !overrides.capacity) options.max_capacity = kMaxCapacity;
  options.max_capacity = overrides.max_capacity.value_or(options.max_capacity);
  options.device = overrides.device.value_or(options.device);
  options.hbm_budget = overrides.hbm_budget.value_or(options.hbm_budget);
  options.track_changes = overrides.track_changes.value_or(options.track_changes);
  options.track_age = overrides.track_age.value_or(options.track_age);
  options.gpu = overrides.gpu;
  options.threads = overrides.threads;
  options.allocator = overrides.allocator;
  return settings;
}

/// There is nothing to merge with.
LoadOptions for_new_tables(LoadOptions options) {
  options.merge = false;
  return options;
}

}  // namespace

std::unique_ptr<TableCore> load_table(const Location& from, const std::optional<Dtype>& dtype,
                                      const LoadOptions& options, const Overrides& overrides,
                                      CheckpointInfo* info) {
  const Opened opened(from);
  Choice choice = choice_of(opened, options);
  choice.optimizer_state = false;
  const SavedTable& saved = opened.manifest().tables[choice.table];
  const Dtype own = dtype ? named(*dtype) : saved.dtype;
  check_dtype(opened, saved, own);

  auto table = TableCore::make(settings_for(opened, choice, overrides).options, own.element);
  restore(opened, {table.get(), own.name}, for_new_tables(options), Age::kNew);
  if (info != nullptr) *info = info_of(opened.manifest());
  return table;
}

CheckpointInfo load_embeddings(const Location& from, const MakeEmbeddings& make,
                               const LoadOptions& options, const Overrides& overrides) {
  const Opened opened(from);
  const Manifest& manifest = opened.manifest();
  if (!manifest.embeddings) {
    opened.fail("it has no optimizer. Load it as a plain table, or into an Embeddings that exists");
  }
  std::vector<EmbeddingTable> tables;
  const std::size_t count = options.table ? 1 : manifest.tables.size();
  for (const Choice& choice : choose(opened, count, options)) {
    tables.push_back(settings_for(opened, choice, overrides, tables.size(), count));
  }
  restore(opened, {nullptr, {}, &make(tables, *manifest.embeddings)}, for_new_tables(options),
          Age::kNew);
  return info_of(manifest);
}

CheckpointInfo load_into(const Subject& subject, const Location& from, const LoadOptions& options,
                         const std::function<void()>& before_change) {
  lock_tables(subject);  // Their background save may be writing this very checkpoint.
  const Opened opened(from);
  CheckpointInfo info = info_of(opened.manifest());
  restore(opened, subject, options, Age::kExisting, before_change);
  return info;
}

}  // namespace emberkv::detail::checkpoint
