#include "src/checkpoint/member.h"

#include <utility>

#include "src/checkpoint/dtype.h"

namespace emberkv::detail::checkpoint {
namespace {

Lineage& lineage_of(TableCore& table) {
  std::shared_ptr<Lineage> lineage = std::atomic_load(&table.lineage);
  if (lineage != nullptr) return *lineage;
  const auto made = std::make_shared<Lineage>();
  return std::atomic_compare_exchange_strong(&table.lineage, &lineage, made) ? *made : *lineage;
}

Member member_of(TableCore& table, const Training& training, TableSpec spec) {
  std::unique_ptr<Snapshots> snapshots = Snapshots::of(table, training);
  spec.dtype = named({snapshots->element(), spec.dtype.name});
  spec.settings.options = table.options();
  spec.settings.options.allocator = nullptr;

  Lineage& lineage = lineage_of(table);
  std::unique_lock turn(lineage.turn);
  if (auto job = std::exchange(lineage.running, nullptr); job != nullptr && job->failed()) {
    lineage.forget("a background save failed");
    lineage.failed = std::move(job);
  }
  return {table,   std::move(snapshots), std::move(spec), training.admission_counters,
          lineage, std::move(turn)};
}

}  // namespace

std::vector<Member> members_of(const Subject& subject) {
  std::vector<Member> members;
  if (subject.embeddings == nullptr) {
    members.push_back(member_of(*subject.table, {}, {"", {{}, subject.dtype}, {}}));
    return members;
  }
  const EmbeddingCore& embeddings = *subject.embeddings;
  for (const EmbeddingTable& settings : embeddings.tables()) {
    const std::size_t t = members.size();
    members.push_back(member_of(*embeddings.table(t, settings.element_type), embeddings.training(t),
                                {"", {}, settings, embeddings.state_dim(t)}));
  }
  return members;
}

}  // namespace emberkv::detail::checkpoint
