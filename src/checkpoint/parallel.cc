#include "src/checkpoint/parallel.h"

#include <algorithm>
#include <utility>

#include "src/checkpoint/draft.h"
#include "src/checkpoint/saver.h"

namespace emberkv::detail::checkpoint {
namespace {

bool same_table(const SavedTable& a, const SavedTable& b) {
  return a.name == b.name && a.dtype.name == b.dtype.name && a.state_dim == b.state_dim &&
         a.dtype.element.bytes == b.dtype.element.bytes &&
         a.settings.options.dim == b.settings.options.dim &&
         a.settings.options.policy == b.settings.options.policy &&
         a.settings.optimizer.index() == b.settings.optimizer.index();
}

bool same_model(const Manifest& a, const Manifest& b) {
  const auto seed_of = [](const Manifest& manifest) {
    return manifest.embeddings ? std::optional(manifest.embeddings->seed) : std::nullopt;
  };
  return seed_of(a) == seed_of(b) &&
         std::equal(a.tables.begin(), a.tables.end(), b.tables.begin(), b.tables.end(), same_table);
}

const Share& share_of(const Manifest& fragment) { return fragment.tables[0].parts[0].share; }

}  // namespace

ParallelSave::ParallelSave(const Subject& subject, const Location& to, Kind kind) {
  Saver saver(subject, kind, {});
  draft_ = std::make_unique<Draft>(to, saver.manifest().link, saver.failed_attempts());
}

ParallelSave::~ParallelSave() = default;

const std::string& ParallelSave::id() const { return draft_->link().id; }

CheckpointInfo ParallelSave::commit(const std::vector<std::string>& fragments) {
  if (fragments.empty()) throw InvalidArgument("commit: there are no fragments");
  std::vector<Manifest> ranks;
  ranks.reserve(fragments.size());
  for (const std::string& text : fragments) {
    ranks.push_back(decode(text, "a rank's fragment", Extent::kFragment));
  }
  std::sort(ranks.begin(), ranks.end(), [](const Manifest& a, const Manifest& b) {
    return share_of(a).index < share_of(b).index;
  });

  Manifest whole = ranks[0];
  const auto count = static_cast<std::uint32_t>(ranks.size());
  for (std::uint32_t r = 0; r < count; ++r) {
    const auto require = [&](bool holds, const char* otherwise) {
      if (!holds) throw InvalidArgument("commit: rank " + std::to_string(r) + " " + otherwise);
    };
    require(same(share_of(ranks[r]), {r, count, share_of(whole).by}),
            "is missing, or the ranks disagree on their shares");
    require(ranks[r].link.id == id() && ranks[r].link.parent == draft_->link().parent,
            "wrote for another save, or its tables stand elsewhere in the chain");
    require(same_model(ranks[r], whole), "has other tables or another seed than rank 0");
    for (std::size_t t = 0; r > 0 && t < whole.tables.size(); ++t) {
      whole.tables[t].parts.push_back(std::move(ranks[r].tables[t].parts[0]));
    }
  }
  return draft_->commit(whole);
}

PartSave::PartSave(const Subject& subject, const Location& to, Kind kind, const std::string& id,
                   const Share& share, const SaveOptions& options)
    : saver_(std::make_unique<Saver>(subject, kind, options, share, id)) {
  const Folder data = data_folder(Folder(to), id);
  const std::unique_ptr<File> in_use = lock_folder(data, Lock::kShared);
  saver_->write(data);
  in_use->sync();  // This machine may hold back the names that it made.
  fragment_ = encode(saver_->manifest());
}

PartSave::~PartSave() = default;

void PartSave::committed() {
  if (const std::unique_ptr<Saver> saver = std::move(saver_)) saver->advance();
}

}  // namespace emberkv::detail::checkpoint
