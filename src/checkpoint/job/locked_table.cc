#include "src/checkpoint/job/locked_table.h"

#include <utility>

#include "src/checkpoint/format/dtype.h"
#include "src/checkpoint/job/publication.h"

namespace emberkv::detail::checkpoint {
namespace {

using SharedGuard = std::shared_ptr<TableLock::Guard>;

SharedGuard take_guard(const TableCore& table) {
  TableLock& lock = *table.checkpoint_lock;
  if (HeldLock::on(&lock) != nullptr) {
    throw Error(
        "a save or load cannot begin inside another of the same table, as from its progress "
        "callback");
  }
  table.lock().check(Access::kSave);
  if (table.lock().may_wait()) return std::make_shared<TableLock::Guard>(lock, Access::kWrite);
  // This thread is keeping writes out, so whoever has the checkpoint lock may be waiting for it.
  return std::make_shared<TableLock::Guard>(lock, Access::kWrite, std::try_to_lock);
}

LockedTable locked_table(TableCore& table, const Training& training, TableSpec spec,
                         const SharedGuard& guard, Publication::Table* published = nullptr) {
  std::unique_ptr<Snapshots> snapshots =
      Snapshots::of(table, training, published != nullptr ? &published->baseline : nullptr);
  spec.dtype = named({snapshots->element(), spec.dtype.name});
  spec.settings.options = table.options();
  spec.settings.options.allocator = nullptr;
  spec.settings.options.store = nullptr;
  if (published != nullptr) {
    spec.state_dim = 0;
    spec.settings.options.track_age = false;
    return {table, std::move(snapshots), std::move(spec), 0, published->lineage, guard, true};
  }

  if (table.lineage == nullptr) table.lineage = std::make_shared<Lineage>();
  Lineage& lineage = *table.lineage;
  if (auto job = std::exchange(lineage.running, nullptr); job != nullptr && job->failed()) {
    lineage.forget("a background save failed");
    lineage.failed = std::move(job);
  }
  return {table, std::move(snapshots), std::move(spec), training.admission_counters, lineage,
          guard};
}

}  // namespace

std::vector<LockedTable> lock_tables(const Subject& subject) {
  std::vector<LockedTable> tables;
  if (subject.embeddings == nullptr) {
    tables.push_back(locked_table(*subject.table, {}, {"", {{}, subject.dtype}, {}},
                                  take_guard(*subject.table)));
    return tables;
  }
  const EmbeddingCore& embeddings = *subject.embeddings;
  const SharedGuard guard = take_guard(*embeddings.table(0, embeddings.tables()[0].element_type));
  const std::vector<EmbeddingTable> all = embeddings.tables();
  for (std::size_t t = 0; t < all.size(); ++t) {
    if (subject.only_table.value_or(t) != t) continue;
    const EmbeddingTable& settings = all[t];
    tables.push_back(
        locked_table(*embeddings.table(t, settings.element_type), embeddings.training(t),
                     {"", {}, settings, embeddings.state_dim(t)}, guard,
                     subject.publication != nullptr ? &subject.publication->table(t) : nullptr));
  }
  return tables;
}

}  // namespace emberkv::detail::checkpoint
