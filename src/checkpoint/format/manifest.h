// What a checkpoint's manifest says. docs/checkpoint-format.md specifies its text.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "emberkv/detail/checkpoint_core.h"
#include "src/checkpoint/format/share.h"
#include "src/checkpoint/snapshot/snapshot.h"

namespace emberkv::detail::checkpoint {

inline constexpr int kVersion = 1;
inline constexpr std::size_t kMaxManifestBytes = std::size_t{1} << 30;

/// In the order in which a load applies them.
inline constexpr std::array kSections = {Section::kErased,    Section::kVacated,
                                         Section::kEntries,   Section::kFreeRows,
                                         Section::kAdmission, Section::kRefusals};
const char* name_of(Section section);

enum class Column { kKeys, kScores, kPins, kNumbers, kRows, kState, kEpochs };
inline constexpr std::array kColumns = {Column::kKeys,    Column::kScores, Column::kPins,
                                        Column::kNumbers, Column::kRows,   Column::kState,
                                        Column::kEpochs};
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
  HashRange hashes = {};                             // Of its keys, if its section has any.
  EachColumn<std::optional<ColumnFile>> files = {};  // No file of pins means that all are 0.
};

/// What one rank saved of a table.
struct Part {
  std::uint64_t count(Section section) const;
  std::uint64_t admission_blocks() const {
    return (admission_counters + kBlockCounters - 1) / kBlockCounters;
  }

  Share share = {};
  bool only_its_share = true;  // Whether each key in its files belongs to that share.
  TableCounters counters = {};
  std::uint64_t max_capacity = 0;
  std::uint64_t admission_counters = 0;
  bool has_row_numbers = false;
  Each<Section, std::vector<Chunk>, kSections.size()> sections = {};
};

/// What all parts of a table have in common.
struct TableSpec {
  std::size_t row_bytes() const { return settings.options.dim * dtype.element.bytes; }
  std::size_t state_bytes() const { return state_dim * sizeof(float); }

  std::string name;
  Dtype dtype;
  EmbeddingTable settings;  // decode() gives it the sum of the parts' capacities.
  std::size_t state_dim = 0;
  std::optional<std::uint64_t> seed = {};  // Unless it follows from the Embeddings' and its place.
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
  /// Calls visit(table, part, section, chunk).
  template <class Visit>
  void for_each_chunk(const Visit& visit) const {
    for (const SavedTable& table : tables) {
      for (const Part& part : table.parts) {
        for (const Section section : kSections) {
          for (const Chunk& chunk : part.sections[section]) visit(table, part, section, chunk);
        }
      }
    }
  }

  Link link;
  std::string metadata;
  std::optional<EmbeddingOptions> embeddings;
  std::vector<SavedTable> tables;
};

/// Ids are 32 hexadecimal digits, drawn at random.
std::string new_id();
bool is_id(std::string_view text);

/// Such a name cannot lead out of its folder.
bool is_column_file(std::string_view name);

/// Whether a file that begins so is a manifest of some version, sound or not.
bool has_marker(std::string_view text);
inline constexpr std::size_t kMarkerBytes = 64;

/// Throws InvalidArgument if some text in it is not UTF-8.
std::string encode(const Manifest& manifest);

/// The last step of encode(): puts the text's checksum into it.
void add_checksum(std::string& text);

/// A fragment is the manifest of one rank's part alone.
enum class Extent { kWhole, kFragment };

/// Checks all that can be checked without the other files. Errors name the `path`.
Manifest decode(std::string_view text, const std::string& path, Extent extent = Extent::kWhole);

/// The part of decode() that knows no JSON. It also fills in what the text only implies.
void check_and_complete(Manifest& manifest, const std::string& path, Extent extent);

CheckpointInfo info_of(const Manifest& manifest);

/// The position of the table with that name or, without a name, of the only table.
std::size_t find_table(const Manifest& manifest, const std::optional<std::string>& name,
                       const std::string& path);

/// Throws InvalidArgument unless a reader would accept this manifest, which has no chunks yet.
void check_before_writing(const Manifest& manifest, const SaveOptions& options, const char* call);

}  // namespace emberkv::detail::checkpoint
