// What must hold in a manifest before any of its numbers or names is trusted.
#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "src/checkpoint/format/dtype.h"
#include "src/checkpoint/format/layout.h"
#include "src/checkpoint/format/manifest.h"

namespace emberkv::detail::checkpoint {
namespace {

using std::to_string;

class ManifestChecks {
 public:
  ManifestChecks(Manifest& manifest, const std::string& path, Extent extent)
      : manifest_(manifest), path_(path), extent_(extent) {}

  void run() {
    const Link& link = manifest_.link;
    require(is_id(link.id) && is_id(link.base), "its id or base is not 32 hexadecimal digits");
    require(link.is_delta() ? is_id(link.parent) && link.sequence > 0 && link.base != link.id
                            : link.sequence == 0 && link.base == link.id,
            "its parent, base and sequence do not go together");
    require(manifest_.metadata.size() <= kMaxMetadataBytes,
            "its metadata is longer than kMaxMetadataBytes");
    require(!manifest_.tables.empty(), "it has no table");

    std::unordered_set<std::string_view> names;
    for (std::size_t t = 0; t < manifest_.tables.size(); ++t) {
      SavedTable& table = manifest_.tables[t];
      const std::string in_table = "in tables[" + to_string(t) + "]";
      where_ = in_table + ", ";
      require(names.insert(table.name).second, "the name is that of an earlier table");
      check(table);
      for (std::size_t p = 0; p < table.parts.size(); ++p) {
        where_ = in_table + ".parts[" + to_string(p) + "], ";
        check(table, p);
      }
      complete(table);
    }
  }

 private:
  void check(SavedTable& table) const {
    const EmbeddingTable& settings = table.settings;
    require(resolve(table.dtype), "the dtype, element_bytes and element_alignment do not agree");
    const std::size_t dim = settings.options.dim;
    require(dim > 0 && dim <= kMaxRowBytes / table.dtype.element.bytes,
            "dim is 0, or makes a row longer than kMaxRowBytes");
    require(!table.parts.empty() && table.parts.size() == manifest_.tables[0].parts.size(),
            "there are no parts, or not as many as the first table has");
    if (!manifest_.embeddings) return;

    const ElementType type = table.dtype.element.type;
    require(type == ElementType::kFloat32 || type == ElementType::kFloat16 ||
                type == ElementType::kBFloat16,
            "the dtype is not one that trains");
    require(table.state_dim <= 2 * dim, "state_dim is more than any optimizer keeps");
    require(settings.admit_after >= 1 && settings.admit_after <= kMaxAdmitAfter,
            "admit_after is out of range");
  }

  void check(const SavedTable& table, std::size_t p) {
    const Part& part = table.parts[p];
    const TableCounters& counters = part.counters;
    const Share expected{static_cast<std::uint32_t>(p),
                         static_cast<std::uint32_t>(table.parts.size()), table.parts[0].share.by};
    require(is_valid(part.share) &&
                (extent_ == Extent::kFragment ? p == 0 : same(part.share, expected)),
            "the share is not the part's place among the parts");
    const bool has_store = counters.store_owner != 0;
    require(!has_store || !part.has_row_numbers, "a table with a store has row numbers");
    require((has_store || counters.size <= counters.capacity) && counters.capacity > 0 &&
                counters.capacity <= part.max_capacity && part.max_capacity <= kMaxCapacity,
            "size, capacity and max_capacity are out of order or out of range");
    require(counters.clock > 0, "the clock is 0");
    require(std::isfinite(counters.lr) && counters.lr >= 0, "lr is negative or not finite");
    require(part.admission_counters <= kMaxAdmissionCounters &&
                (part.admission_counters == 0 || table.settings.admit_after > 1),
            "admission_counters is out of range");

    const std::uint64_t entries = part.count(Section::kEntries);
    const std::uint64_t vacated = part.count(Section::kVacated);
    const std::uint64_t free_rows = part.count(Section::kFreeRows);
    if (manifest_.link.is_delta()) {
      require(entries <= counters.size, "there are more entries than the size");
    } else {
      require(entries == counters.size, "the entries do not add up to the size");
      require(vacated + part.count(Section::kErased) == 0, "a full checkpoint removes keys");
    }
    require(part.has_row_numbers || vacated + free_rows == 0, "rows are listed without numbers");
    require(vacated <= counters.capacity &&
                (has_store || free_rows <= counters.capacity - counters.size),
            "more rows are vacated or free than the capacity allows");
    require(part.count(Section::kAdmission) <= part.admission_blocks(),
            "there are more admission counts than counters");

    for (const Section section : kSections) {
      const Layout layout(table, section, part.has_row_numbers);
      for (const Chunk& chunk : part.sections[section]) check(chunk, layout);
    }
  }

  void check(const Chunk& chunk, const Layout& layout) {
    require(chunk.count > 0 && chunk.count <= layout.items_in(kMaxChunkBytes),
            "a chunk's count is 0, or more than a chunk may hold");
    require(chunk.hashes.first <= chunk.hashes.last, "a chunk's range of hashes is empty");
    for (const Column column : kColumns) {
      const auto& file = chunk.files[column];
      require(file ? layout.has(column) : !layout.has(column) || column == Column::kPins,
              "a chunk does not have the columns of its section");
      if (!file) continue;
      require(is_column_file(file->name), "a file's name is not of the form t0-....npy");
      require(files_.insert(file->name).second, "a file is named twice");
    }
  }

  static void complete(SavedTable& table) {
    EmbeddingTable& settings = table.settings;
    settings.element_type = table.dtype.element.type;
    settings.admission_counters = table.parts[0].admission_counters;
    for (const Part& part : table.parts) {
      settings.options.capacity += part.counters.capacity;
      settings.options.max_capacity += part.max_capacity;
    }
  }

  void require(bool holds, const char* otherwise) const {
    if (!holds) throw CheckpointError(path_, where_ + otherwise);
  }

  Manifest& manifest_;
  const std::string& path_;
  Extent extent_;
  std::string where_;
  std::unordered_set<std::string_view> files_;
};

}  // namespace

void check_and_complete(Manifest& manifest, const std::string& path, Extent extent) {
  ManifestChecks(manifest, path, extent).run();
}

}  // namespace emberkv::detail::checkpoint
