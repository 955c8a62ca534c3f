// What a checkpoint's manifest says. docs/checkpoint-format.md specifies its text.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "emberkv/checkpoint_core.h"
#include "src/checkpoint/share.h"
#include "src/snapshot/snapshot.h"

namespace emberkv::detail::checkpoint {

inline constexpr int kVersion = 1;
inline constexpr std::size_t kMaxManifestBytes = std::size_t{1} << 30;

/// In the order in which a load applies them.
inline constexpr std::array kSections = {Section::kErased, Section::kVacated, Section::kEntries,
                                         Section::kFreeRows, Section::kAdmission};
const char* name_of(Section section);

enum class Column { kKeys, kScores, kPins, kNumbers, kRows, kState };
inline constexpr std::array kColumns = {Column::kKeys,    Column::kScores, Column::kPins,
                                        Column::kNumbers, Column::kRows,   Column::kState};
const char* name_of(Column column);

/// A value for each of an enum's N members.
template <class Enum, class Value, std::size_t N>
struct Each {
  Value& operator[](Enum member) { return values[static_cast<std::size_t>(member)]; }
  const Value& operator[](Enum member) const { return values[static_cast<std::size_t>(member)]; }

  std::array<Value, N> values = {};
};

template <class Value>
using EachColumn = Each<Column, Value, kColumns.size()>;

struct ColumnFile {
  std::string name;
  std::uint64_t checksum = 0;
};

struct Chunk {
  std::size_t count = 0;
  HashRange hashes = {};  // Of its keys or, in a section without keys, of its part's share.
  EachColumn<std::optional<ColumnFile>> files = {};  // No file of pins means that all are 0.
};

/// What one rank saved of a table.
struct Part {
  std::uint64_t count(Section section) const;

  Share share = {};
  Vitals vitals = {};
  std::uint64_t max_capacity = 0;
  std::uint64_t admission_counters = 0;
  bool has_row_numbers = false;
  Each<Section, std::vector<Chunk>, kSections.size()> sections = {};
};

/// What all parts of a table have in common.
struct TableSpec {
  std::string name;
  Dtype dtype;
  EmbeddingTable settings;  // In a Manifest, the parts have the capacities and admission counters.
  std::size_t state_dim = 0;
};

struct SavedTable : TableSpec {
  std::vector<Part> parts = {};
};

/// A checkpoint's place in its chain.
struct Link {
  bool is_delta() const { return !parent.empty(); }

  std::string id;
  std::string parent;
  std::string base;
  std::uint64_t sequence = 0;
};

struct Manifest {
  Link link;
  std::string metadata;
  std::optional<EmbeddingOptions> embeddings;
  std::vector<SavedTable> tables;
};

/// Whether a file that begins so is a manifest of some version, sound or not.
bool has_marker(std::string_view text);

/// Throws InvalidArgument if some text in it is not UTF-8.
std::string encode(const Manifest& manifest);

/// A fragment is the manifest of one rank's part alone.
enum class Extent { kWhole, kFragment };

/// Checks all that can be checked without the other files. Errors name the `path`.
Manifest decode(std::string_view text, const std::string& path, Extent extent = Extent::kWhole);

CheckpointInfo info_of(const Manifest& manifest);

/// The position of the table with that name or, without a name, of the only table.
std::size_t find_table(const Manifest& manifest, const std::optional<std::string>& name,
                       const std::string& path);

}  // namespace emberkv::detail::checkpoint
