// Any bytes, as any column of a chunk and with the right checksum, are refused with a
// CheckpointError or give items within their bounds.
#include <cstdlib>

#include "src/checkpoint/format/checksum.h"
#include "src/checkpoint/format/dtype.h"
#include "src/checkpoint/format/npy.h"
#include "src/checkpoint/load/chunk_reader.h"
#include "tests/checkpoint/memory_file_system.h"

namespace emberkv::testing {
namespace {

using core::Column;
using detail::Section;

constexpr std::size_t kCapacity = 16;
constexpr Share kShare = {1, 2};

void check(const detail::Columns& items) {
  for (std::size_t i = 0; i < items.size; ++i) {
    if ((items.keys != nullptr && !core::has(kShare, items.keys[i])) ||
        (items.pins != nullptr && items.pins[i] > kMaxPins) ||
        (items.numbers != nullptr && items.numbers[i] >= kCapacity)) {
      std::abort();
    }
  }
}

void read_as(Column column, const std::string& bytes) {
  core::SavedTable table{{"t", core::named(core::dtype_of<std::int32_t>()), {}, 1}};
  table.settings.options.dim = 3;
  table.settings.options.track_age = true;  // So that it has every column.
  core::Part part;
  part.counters.capacity = kCapacity;
  part.has_row_numbers = true;

  const std::size_t item_bytes = core::Layout(table, Section::kEntries, true).bytes(column);
  const std::size_t payload = bytes.size() - std::min(bytes.size(), core::kNpyHeaderBytes);
  core::Chunk chunk{std::max<std::size_t>(payload / item_bytes, 1)};
  chunk.files[column] = {"t0.npy", core::checksum_of(bytes)};
  core::Fetch fetch(table, part, Section::kEntries, chunk);
  fetch.share = kShare;
  for (const Column other : core::kColumns) {
    if (other != column) fetch.layout.drop(other);
  }

  MemoryFileSystem files;
  files.make_folder("/data");
  files.create("/data/t0.npy");
  files.contents("/data/t0.npy") = bytes;
  const core::Staging staging = core::staging_for({fetch});
  core::ChunkReader reader(core::Folder({"/data", &files}), {fetch}, staging);
  try {
    check(reader.next());
  } catch (const CheckpointError&) {
    return;
  }
}

}  // namespace
}  // namespace emberkv::testing

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  for (const auto column : emberkv::testing::core::kColumns) {
    emberkv::testing::read_as(column, {data, data + size});
  }
  return 0;
}
