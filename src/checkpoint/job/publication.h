// What a publisher keeps from one checkpoint to the next. Saving its subject() writes only keys and
// rows, in a chain that has nothing to do with the tables' own.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "src/checkpoint/format/feed.h"
#include "src/checkpoint/job/lineage.h"
#include "src/store/stored_entries.h"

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
  std::pair<std::string, Kind> next_in(const std::string& feed) const {
    const Position* last = tables_[0].lineage.position.get();
    const bool follows =
        last != nullptr && std::all_of(tables_.begin(), tables_.end(), [](const Table& table) {
          return table.baseline.of_store == nullptr || table.baseline.of_store->complete;
        });
    const FeedEntry next = next_entry(Folder({feed}), follows ? &last->link : nullptr);
    return {feed + "/" + next.name(), next.kind};
  }

 private:
  EmbeddingCore& embeddings_;
  std::vector<Table> tables_;
};

}  // namespace emberkv::detail::checkpoint
