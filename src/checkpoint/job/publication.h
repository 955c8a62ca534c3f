// What a publisher keeps from one checkpoint to the next. Saving its subject() writes only keys and
// rows, in a chain that has nothing to do with the tables' own.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "src/checkpoint/format/feed.h"
#include "src/checkpoint/job/lineage.h"

namespace emberkv::detail::checkpoint {

class Publication {
 public:
  struct Table {
    std::shared_ptr<TableCore> core;  // It must outlive the baseline.
    RowBaseline baseline = {};
    Lineage lineage = {};
  };

  explicit Publication(EmbeddingCore& embeddings) : embeddings_(embeddings) {
    for (const EmbeddingTable& table : embeddings.tables()) {
      tables_.push_back({embeddings.table(tables_.size(), table.element_type)});
    }
  }

  Publication(const Publication&) = delete;
  Publication& operator=(const Publication&) = delete;

  Subject subject() { return {nullptr, {}, &embeddings_, {}, this}; }
  Table& table(std::size_t t) { return tables_[t]; }

  /// The path and the kind of the next checkpoint. Of several ranks, only one asks.
  std::pair<std::string, Kind> next_in(const std::string& feed) {
    const Position* last = tables_[0].lineage.position.get();
    if (last == nullptr) {
      const std::vector<FeedEntry> entries = list_feed(Folder({feed}));
      first_number_ = entries.empty() ? 0 : entries.back().number + 1;
    }
    const FeedEntry next = last == nullptr
                               ? FeedEntry{first_number_, Kind::kFull}
                               : FeedEntry{first_number_ + last->link.sequence + 1, Kind::kDelta};
    return {feed + "/" + next.name(), next.kind};
  }

 private:
  EmbeddingCore& embeddings_;
  std::vector<Table> tables_;
  std::uint64_t first_number_ = 0;
};

}  // namespace emberkv::detail::checkpoint
