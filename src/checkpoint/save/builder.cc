#include "src/checkpoint/save/builder.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <variant>

#include "src/checkpoint/format/dtype.h"
#include "src/checkpoint/save/chunk_writer.h"
#include "src/checkpoint/save/pending_save.h"

namespace emberkv::detail::checkpoint {
namespace {

constexpr std::size_t kLeastSlotBytes = std::size_t{4} << 20;

void fit_capacity(Part& part, const Options& options) {
  part.counters.size = part.count(Section::kEntries);
  const std::uint64_t held = part.counters.store_owner != 0 ? 0 : part.counters.size;
  part.counters.capacity = std::max<std::uint64_t>({options.capacity, held, 1});
  part.max_capacity = std::max<std::uint64_t>(options.max_capacity, part.counters.capacity);
}

Manifest skeleton(const std::vector<TableSpec>& tables, const SaveOptions& options,
                  const std::optional<EmbeddingOptions>& embeddings, const std::string& id) {
  Manifest manifest{{id, "", id}, options.metadata, embeddings, {}};
  for (const TableSpec& spec : tables) {
    if (!embeddings && spec.state_dim > 0) {
      throw InvalidArgument("import: only the tables of an Embeddings have a state_dim");
    }
    SavedTable table{spec, {Part{}}};
    if (table.name.empty()) table.name = std::to_string(manifest.tables.size());
    table.dtype = named(table.dtype);
    Part& part = table.parts[0];
    part.counters.lr = std::visit([](const auto& o) { return o.lr; }, spec.settings.optimizer);
    part.admission_counters = spec.settings.admission_counters;
    fit_capacity(part, spec.settings.options);
    manifest.tables.push_back(std::move(table));
  }
  check_before_writing(manifest, options, "import");
  return manifest;
}

Layout layout_of(const TableSpec& table) { return {table, Section::kEntries, false}; }

Staging staging_for(const Manifest& manifest, std::size_t chunk_bytes) {
  std::size_t slot_bytes = kLeastSlotBytes;
  for (const SavedTable& table : manifest.tables) {
    const Layout layout = layout_of(table);
    slot_bytes = std::max(slot_bytes, layout.room_for(layout.items_in(chunk_bytes)));
  }
  return {nullptr, slot_bytes, kMaxStagingBytes / 2};  // The rest is for the caller's own buffers.
}

}  // namespace

struct Builder::Work {
  Work(const Location& to, Manifest skeleton, std::size_t chunk_bytes)
      : chunk_bytes(chunk_bytes),
        manifest(std::move(skeleton)),
        pending_save(to, manifest.link),
        staging(staging_for(manifest, chunk_bytes)),
        writer(pending_save.data(), manifest, staging.slots(), {}) {}

  void flush() {
    if (filled == 0) return;
    writer.write(table, Section::kEntries,
                 layout_of(manifest.tables[table]).slice(room, 0, filled));
    filled = 0;
  }

  /// After a failure some entries are missing, so there must be no commit.
  template <class Step>
  void run(const Step& step) {
    if (closed)
      throw InvalidArgument("import: it has been committed, or an earlier call has failed");
    closed = true;
    step();
    closed = false;
  }

  std::size_t chunk_bytes;
  Manifest manifest;
  PendingSave pending_save;
  Staging staging;
  ChunkWriter writer;
  bool closed = false;

  // The chunk that is being filled.
  std::size_t table = 0;
  Columns room = {};
  std::size_t filled = 0;
};

Builder::Builder(const Location& to, const std::vector<TableSpec>& tables,
                 const SaveOptions& options, const std::optional<EmbeddingOptions>& embeddings,
                 const std::string& id)
    : work_(std::make_unique<Work>(to, skeleton(tables, options, embeddings, id),
                                   options.chunk_bytes)) {}

Builder::~Builder() = default;

void Builder::add(std::size_t table, const Columns& entries) {
  Work& work = *work_;
  const Layout layout = layout_of(work.manifest.tables.at(table));
  if (entries.size == 0) return;
  if (entries.keys == nullptr || entries.rows == nullptr ||
      (layout.has(Column::kState) && entries.state == nullptr)) {
    throw InvalidArgument("import: the entries lack keys, rows or state");
  }
  work.run([&] {
    if (table != work.table) work.flush();
    work.table = table;
    for (std::size_t done = 0; done < entries.size;) {
      if (work.filled == 0) {
        work.room = layout.carve(work.staging.slot(work.writer.free_slot()),
                                 layout.items_in(work.chunk_bytes));
      }
      const std::size_t count = std::min(entries.size - done, work.room.size - work.filled);
      layout.copy(layout.slice(entries, done, count), layout.slice(work.room, work.filled, count));
      done += count;
      work.filled += count;
      if (work.filled == work.room.size) work.flush();
    }
  });
}

void Builder::add_admission(std::size_t table, const std::vector<std::uint16_t>& counts) {
  Work& work = *work_;
  const Layout layout(work.manifest.tables.at(table), Section::kAdmission, false);
  const std::size_t blocks = counts.size() / kBlockCounters;
  const std::size_t most = layout.items_in(kLeastSlotBytes / 2);
  work.run([&] {
    work.flush();
    for (std::size_t first = 0; first < blocks; first += most) {
      const Columns room =
          layout.carve(work.staging.slot(work.writer.free_slot()), std::min(most, blocks - first));
      std::iota(room.numbers, room.numbers + room.size, first);
      std::memcpy(room.rows, &counts[first * kBlockCounters],
                  room.size * layout.bytes(Column::kRows));
      work.writer.write(table, Section::kAdmission, room);
    }
  });
}

void Builder::set_counters(std::size_t table, const TableCounters& counters) {
  work_->manifest.tables.at(table).parts[0].counters = counters;
}

CheckpointInfo Builder::commit() {
  Work& work = *work_;
  work.run([&] {
    work.flush();
    work.writer.finish();
  });
  work.closed = true;
  for (SavedTable& table : work.manifest.tables) {
    fit_capacity(table.parts[0], table.settings.options);
  }
  return work.pending_save.commit(work.manifest);
}

}  // namespace emberkv::detail::checkpoint
