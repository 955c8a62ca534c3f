#include "src/checkpoint/save/saver.h"

#include <algorithm>
#include <utility>

#include "src/checkpoint/save/chunk_writer.h"
#include "src/checkpoint/save/pending_save.h"

namespace emberkv::detail::checkpoint {
namespace {

// Ranks cut their parts into slices, so that another number of ranks can each read their own.
constexpr std::size_t kSlicesOverAllRanks = 64;
constexpr std::size_t kFewestSlicesOfARank = 4;
constexpr std::size_t kSmallestSliceBytes = std::size_t{256} << 10;

}  // namespace

std::uint64_t bytes_of(const std::vector<QueryResult>& results) {
  std::uint64_t bytes = 0;
  for (const QueryResult& result : results) bytes += result.count * result.layout.item_bytes();
  return bytes;
}

std::size_t slot_bytes_for(const std::vector<QueryResult>& results, std::size_t piece_bytes) {
  std::size_t bytes = 0;
  for (const QueryResult& result : results) {
    const std::size_t count = std::min(result.count, result.layout.items_in(piece_bytes));
    bytes = std::max(bytes, result.layout.room_for(count));
  }
  return bytes;
}

Saver::Saver(const Subject& subject, Kind kind, SaveOptions options, const Share& share,
             const std::string& id)
    : call_(kind == Kind::kFull ? "save" : "save_delta"),
      options_(std::move(options)),
      tables_(lock_tables(subject)) {
  for (LockedTable& locked : tables_) {
    if (const auto job = std::exchange(locked.lineage.failed, nullptr)) job->report_to(call_);
  }
  if (!options_.names.empty() && options_.names.size() != tables_.size()) {
    throw InvalidArgument(std::string(call_) + ": options.names has " +
                          std::to_string(options_.names.size()) + " names for " +
                          std::to_string(tables_.size()) + " tables");
  }
  manifest_.metadata = options_.metadata;
  if (subject.embeddings != nullptr) manifest_.embeddings = subject.embeddings->options();
  manifest_.link = kind == Kind::kFull ? Link{id, "", id} : link_after_parent(id);
  for (std::size_t t = 0; t < tables_.size(); ++t) manifest_.tables.push_back(skeleton(t, share));
  for (std::size_t t = 0; manifest_.embeddings && t < tables_.size(); ++t) {
    const std::uint64_t seed = subject.embeddings->table_seed(subject.only_table.value_or(t));
    if (seed != EmbeddingCore::seed_of(manifest_.embeddings->seed, t))
      manifest_.tables[t].seed = seed;
  }
  check_before_writing(manifest_, options_, call_);
}

Link Saver::link_after_parent(const std::string& id) const {
  const Position* first = tables_[0].lineage.position.get();
  for (const LockedTable& locked : tables_) {
    if (!locked.is_published && !locked.core.options().track_changes) {
      throw InvalidArgument("save_delta: the table was made without options.track_changes");
    }
    const Position* own = locked.lineage.position.get();
    const char* cause = locked.lineage.why_none;
    if (own != nullptr && own->strayed) {
      cause = "it was changed before a delta was loaded into it, and the chain lacks that change";
    } else if (own != nullptr) {
      const bool same_shape = own->may_extend && own->trains == manifest_.embeddings.has_value();
      if (same_shape && own->link.id == first->link.id) continue;
      cause = "its last checkpoint had other tables, state or settings";
    }
    throw InvalidArgument(std::string("save_delta: the table needs a full save first, because ") +
                          cause);
  }
  return {id, first->link.id, first->link.base, first->link.sequence + 1};
}

SavedTable Saver::skeleton(std::size_t t, const Share& share) const {
  const LockedTable& locked = tables_[t];
  const Position* parent = locked.lineage.position.get();
  const bool is_delta = manifest_.link.is_delta();
  SavedTable table{locked.spec, {Part{share}}};
  table.name = is_delta ? parent->name : std::to_string(t);
  if (!options_.names.empty()) table.name = options_.names[t];

  Part& part = table.parts[0];
  part.counters.capacity = part.max_capacity = locked.core.options().max_capacity;
  part.admission_counters = locked.admission_counters;
  part.has_row_numbers = !locked.is_published && !locked.has_store() &&
                         (!is_delta || (parent->rows_of && same(*parent->rows_of, share)));
  return table;
}

std::vector<std::string> Saver::failed_attempts() const {
  if (!manifest_.link.is_delta()) return {};
  return tables_[0].lineage.position->failed;
}

std::vector<QueryResult> Saver::hold() {
  for (LockedTable& locked : tables_)
    readers_.push_back(locked.snapshots->read(call_, options_.stream));
  std::vector<QueryResult> results;
  for (std::size_t t = 0; t < tables_.size(); ++t) {
    manifest_.tables[t].parts[0].counters = readers_[t]->counters();
    for (const Section section : kSections) add_results(t, section, results);
  }
  return results;
}

void Saver::add_results(std::size_t t, Section section, std::vector<QueryResult>& results) const {
  const Part& part = manifest_.tables[t].parts[0];
  const bool is_delta = manifest_.link.is_delta();
  if (!is_delta && (section == Section::kErased || section == Section::kVacated)) return;
  const bool repeats_evictions = section == Section::kVacated || section == Section::kFreeRows ||
                                 section == Section::kRefusals;
  if (repeats_evictions && !part.has_row_numbers) return;
  if (section == Section::kAdmission && part.admission_counters == 0) return;

  const Layout layout(manifest_.tables[t], section, true);  // A reader always gives row numbers.
  const auto result_of = [&](const Query& query) {
    return QueryResult{t, query, readers_[t]->count(query), layout};
  };
  const QueryResult all = result_of({section, is_delta ? Since::kBaseline : Since::kEmpty});
  if (all.count == 0) return;
  const std::size_t slices =
      section == Section::kEntries && !tables_[t].has_store() ? slices_for(all) : 1;
  if (slices == 1) return results.push_back(all);

  // The outer slices reach to the ends, for a table that has keys beyond its share.
  const HashRange range = hashes_of(part.share);
  const std::uint64_t width = std::uint64_t{range.last} - range.first + 1;
  const std::uint64_t cuts = std::min<std::uint64_t>(slices, width);
  Query slice = all.query;
  for (std::uint64_t i = 1; i <= cuts; ++i) {
    slice.last_hash = i < cuts ? static_cast<std::uint32_t>(range.first + width * i / cuts - 1)
                               : all.query.last_hash;
    results.push_back(result_of(slice));
    slice.first_hash = slice.last_hash + 1;
  }
}

std::size_t Saver::slices_for(const QueryResult& entries) const {
  const Share& share = manifest_.tables[0].parts[0].share;
  if (share.count == 1 || share.by != ShareBy::kHash) return options_.slices;
  const std::size_t wanted = std::max(kSlicesOverAllRanks / share.count, kFewestSlicesOfARank);
  const std::size_t worth_files = entries.count * entries.layout.item_bytes() /
                                  std::min(kSmallestSliceBytes, options_.chunk_bytes);
  return std::max(options_.slices, std::min(wanted, worth_files));
}

void Saver::fill(const QueryResult& result, const Columns& room) {
  if (readers_[result.table]->next(room) == room.size) return;
  throw Error(std::string(call_) +
              ": a kernel or graph changed the table while it was being saved");
}

void Saver::write(const Folder& data) {
  const std::vector<QueryResult> results = hold();
  const Staging staging(tables_[0].snapshots.get(), slot_bytes_for(results, options_.chunk_bytes),
                        bytes_of(results));
  ChunkWriter writer(data, manifest_, staging.slots(), {options_.progress, bytes_of(results)});
  for (const QueryResult& result : results) {
    read(result, options_.chunk_bytes, [&](std::size_t /*first*/, std::size_t count) {
      const Columns room = result.layout.carve(staging.slot(writer.free_slot()), count);
      fill(result, room);
      writer.write(result.table, result.query.section, room);
    });
  }
  writer.finish();
  if (manifest_.link.is_delta()) tables_[0].lineage.position->failed.push_back(manifest_.link.id);
}

void Saver::advance() {
  std::vector<std::unique_ptr<Position>> positions;
  for (std::size_t t = 0; t < tables_.size(); ++t) {
    const Part& part = manifest_.tables[t].parts[0];
    const bool trains = manifest_.embeddings.has_value();
    const bool keeps_share = manifest_.link.is_delta() && part.share.count == 1;
    const Share share = keeps_share ? tables_[t].lineage.position->choice.share : part.share;
    positions.push_back(std::make_unique<Position>(
        Position{manifest_.link, manifest_.tables[t].name, Choice{t, share, trains},
                 part.has_row_numbers ? std::optional(part.share) : std::nullopt, true, trains,
                 part.counters.size, part.counters.inserts}));
  }
  for (LockedTable& locked : tables_) locked.lineage.forget("its device failed during a save");
  for (const auto& reader : readers_) reader->set_baseline();
  for (std::size_t t = 0; t < tables_.size(); ++t) {
    tables_[t].lineage.position = std::move(positions[t]);
  }
}

void save(const Subject& subject, const Location& to, Kind kind, const SaveOptions& options) {
  Saver saver(subject, kind, options);
  PendingSave pending_save(to, saver.manifest().link, saver.failed_attempts());
  saver.write(pending_save.data());
  pending_save.commit(saver.manifest());
  saver.advance();
}

}  // namespace emberkv::detail::checkpoint
