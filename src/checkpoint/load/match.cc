#include "src/checkpoint/load/match.h"

#include <string>

#include "emberkv/detail/table/pool.h"
#include "src/checkpoint/format/dtype.h"
#include "src/checkpoint/format/feed.h"
#include "src/checkpoint/format/schema.h"

namespace emberkv::detail::checkpoint {
namespace {

using std::to_string;

[[noreturn]] void differs(const Opened& opened, const SavedTable& saved, const std::string& what,
                          const std::string& theirs, const std::string& ours) {
  opened.fail("its table \"" + saved.name + "\" has " + what + " " + theirs +
              ", but the table to load has " + ours);
}

bool takes_scores(Policy own, Policy saved) {
  return own == saved || own == Policy::kCustom ||
         (scores_are_clocks(own) && scores_are_clocks(saved));
}

/// The state is stored less this amount.
float initial_accumulator(const Optimizer& optimizer) {
  if (const auto* o = std::get_if<Adagrad>(&optimizer)) return o->initial_accumulator;
  if (const auto* o = std::get_if<RowwiseAdagrad>(&optimizer)) return o->initial_accumulator;
  if (const auto* o = std::get_if<Ftrl>(&optimizer)) return o->initial_accumulator;
  return 0;
}

void check_table(const Opened& opened, const Choice& choice, const TableSpec& own) {
  const SavedTable& saved = opened.manifest().tables[choice.table];
  const Options& theirs = saved.settings.options;
  const Options& ours = own.settings.options;
  check_dtype(opened, saved, own.dtype);
  if (theirs.dim != ours.dim) {
    differs(opened, saved, "dim", to_string(theirs.dim), to_string(ours.dim));
  }
  if (!takes_scores(ours.policy, theirs.policy)) {
    const auto name = [](Policy p) { return names_of(p).at(static_cast<std::size_t>(p)); };
    differs(opened, saved, "policy", name(theirs.policy), name(ours.policy));
  }
  if (!choice.optimizer_state) return;
  if (saved.settings.optimizer.index() != own.settings.optimizer.index()) {
    const auto name = [](const Optimizer& o) { return std::string(names_of(o).at(o.index())); };
    differs(opened, saved, "optimizer", name(saved.settings.optimizer),
            name(own.settings.optimizer) + ". To start it afresh, leave out the optimizer state");
  }
  if (saved.state_dim == 0) return;
  if (saved.state_dim != own.state_dim) {
    differs(opened, saved, "state_dim", to_string(saved.state_dim), to_string(own.state_dim));
  }
  const float their_start = initial_accumulator(saved.settings.optimizer);
  const float our_start = initial_accumulator(own.settings.optimizer);
  if (their_start != our_start) {
    differs(opened, saved, "initial_accumulator", to_string(their_start), to_string(our_start));
  }
}

Choice follow(const Opened& opened, const Lineage& lineage, const LoadOptions& options) {
  const Link& link = opened.manifest().link;
  const std::string it = "it is delta " + to_string(link.sequence);
  if (options.merge) throw InvalidArgument("load_into: a delta cannot be merged");
  if (!lineage.position) {
    opened.fail(it + " of a chain, and the table is in none, because " + lineage.why_none +
                ". Load the chain's full checkpoint first");
  }
  const Position& position = *lineage.position;
  check_follows(opened, position.link);
  if (position.choice.table >= opened.manifest().tables.size() ||
      (position.choice.optimizer_state && !opened.manifest().embeddings)) {
    opened.fail("it has other tables than its parent");
  }
  if (options.share.count != 1 && !same(options.share, position.choice.share)) {
    throw InvalidArgument(
        "load_into: options.share is not the share that the chain was loaded with");
  }
  return position.choice;
}

}  // namespace

void check_dtype(const Opened& opened, const SavedTable& saved, const Dtype& dtype) {
  if (alike(saved.dtype, dtype)) return;
  differs(opened, saved, "type", describe(saved.dtype), describe(dtype));
}

std::vector<Choice> choose(const Opened& opened, std::size_t tables, const LoadOptions& options) {
  if (tables == 1) return {choice_of(opened, options)};
  check_share(options.share);
  if (options.table) {
    throw InvalidArgument("load_into: options.table names one table, but there are " +
                          to_string(tables) + " to load into");
  }
  const std::size_t saved = opened.manifest().tables.size();
  if (saved != tables) {
    opened.fail("it has " + to_string(saved) + " tables, but there are " + to_string(tables) +
                " to load into");
  }
  std::vector<Choice> choices(tables, {0, options.share, options.optimizer_state});
  for (std::size_t t = 0; t < tables; ++t) choices[t].table = t;
  return choices;
}

std::vector<Choice> match(const Opened& opened, const std::vector<LockedTable>& tables, bool trains,
                          const LoadOptions& options) {
  std::vector<Choice> choices;
  if (opened.manifest().link.is_delta()) {
    for (const LockedTable& locked : tables)
      choices.push_back(follow(opened, locked.lineage, options));
  } else {
    choices = choose(opened, tables.size(), options);
  }
  for (std::size_t t = 0; t < tables.size(); ++t) {
    if (!trains || !opened.manifest().embeddings) choices[t].optimizer_state = false;
    check_table(opened, choices[t], tables[t].spec);
  }
  return choices;
}

}  // namespace emberkv::detail::checkpoint
