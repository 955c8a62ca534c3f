// Makes a checkpoint from arrays on the host, with no table: for importing other formats.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "src/checkpoint/format/manifest.h"

namespace emberkv::detail::checkpoint {

/// As atomic as a save: if it is destroyed before commit() returns, the path is left as it was. The
/// entries get no row numbers, so they load by key, and of a repeated key the last counts.
class Builder {
 public:
  /// With `embeddings`, the result loads as an Embeddings. A table's state_dim is then 0, for fresh
  /// state, or what its optimizer keeps. Of the options, only metadata and chunk_bytes count.
  Builder(const Location& to, const std::vector<TableSpec>& tables, const SaveOptions& options = {},
          const std::optional<EmbeddingOptions>& embeddings = {}, const std::string& id = new_id());
  ~Builder();

  /// Copies any number of entries, from any host memory. They need keys and rows, and state if the
  /// table has a state_dim. Null scores or pins are zeros. Add one table's entries together.
  void add(std::size_t table, const Columns& entries);

  /// All of the table's counters, padded to whole blocks.
  void add_admission(std::size_t table, const std::vector<std::uint16_t>& counts);

  /// Sets all but the size and the capacity. A load lowers scores that are the clock's to below it.
  void set_counters(std::size_t table, const TableCounters& counters);

  /// A table's capacity is raised to at least 1 and, unless it has a store, to its count of
  /// entries.
  CheckpointInfo commit();

 private:
  struct Work;
  std::unique_ptr<Work> work_;
};

}  // namespace emberkv::detail::checkpoint
