#include "src/checkpoint/format/manifest.h"

#include <random>

#include "src/checkpoint/format/checksum.h"
#include "src/checkpoint/format/npy.h"

namespace emberkv::detail::checkpoint {

const char* name_of(Section section) {
  constexpr Each<Section, const char*, kSections.size()> kNames = {
      {"entries", "erased", "vacated", "free_rows", "admission", "refusals"}};
  return kNames[section];
}

const char* name_of(Column column) {
  constexpr EachColumn<const char*> kNames = {
      {"keys", "scores", "pins", "numbers", "rows", "state", "epochs"}};
  return kNames[column];
}

std::uint64_t Part::count(Section section) const {
  std::uint64_t count = 0;
  for (const Chunk& chunk : sections[section]) count += chunk.count;
  return count;
}

std::string new_id() {
  std::random_device random;
  std::uniform_int_distribution<std::uint64_t> bits;
  return to_hex(bits(random)) + to_hex(bits(random));
}

bool is_id(std::string_view text) { return is_hex(text, 32); }

bool is_column_file(std::string_view name) {
  const std::size_t stem = name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-");
  return stem <= 100 && name.substr(stem) == ".npy" && name[0] == 't' && name[1] >= '0' &&
         name[1] <= '9';
}

CheckpointInfo info_of(const Manifest& manifest) {
  const Link& link = manifest.link;
  CheckpointInfo info{kVersion,      link.id,           link.parent,         link.base,
                      link.sequence, manifest.metadata, manifest.embeddings, {}};
  for (const SavedTable& table : manifest.tables) {
    TableInfo own{table.name, table.dtype.name, table.dtype.element.bytes, table.settings,
                  table.state_dim};
    for (const Part& part : table.parts) {
      own.size += part.counters.size;
      own.entries += part.count(Section::kEntries);
      own.erased += part.count(Section::kErased);
      own.had_store = part.counters.store_owner != 0;
    }
    info.tables.push_back(std::move(own));
    info.parts = table.parts.size();
  }
  manifest.for_each_chunk([&](auto& table, auto&, Section section, const Chunk& chunk) {
    for (const Column column : kColumns) {
      if (!chunk.files[column]) continue;
      ++info.files;
      info.bytes += NpyArray(table, section, column, chunk.count).file_bytes();
    }
  });
  return info;
}

std::size_t find_table(const Manifest& manifest, const std::optional<std::string>& name,
                       const std::string& path) {
  std::string names;
  for (std::size_t t = 0; t < manifest.tables.size(); ++t) {
    if (name ? manifest.tables[t].name == *name : manifest.tables.size() == 1) return t;
    names += (t > 0 ? ", \"" : "\"") + manifest.tables[t].name + "\"";
  }
  throw CheckpointError(path, name ? "it has no table \"" + *name + "\", only " + names
                                   : "it has several tables, so name one of " + names);
}

}  // namespace emberkv::detail::checkpoint
