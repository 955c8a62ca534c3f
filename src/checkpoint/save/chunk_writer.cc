#include "src/checkpoint/save/chunk_writer.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "src/checkpoint/format/folder.h"
#include "src/checkpoint/format/npy.h"

namespace emberkv::detail::checkpoint {
namespace {

bool no_pins(const Columns& columns) {
  return std::all_of(columns.pins, columns.pins + columns.size, [](auto n) { return n == 0; });
}

}  // namespace

ChunkWriter::ChunkWriter(Folder data, Manifest& manifest, std::size_t slots, ProgressMeter meter)
    : data_(std::move(data)), manifest_(manifest), meter_(std::move(meter)), tasks_(slots) {
  meter_.add(0);
}

std::size_t ChunkWriter::free_slot() {
  if (tasks_.full()) list_oldest();
  return tasks_.free_slot();
}

void ChunkWriter::write(std::size_t table, Section section, const Columns& columns) {
  free_slot();
  const Part& part = manifest_.tables[table].parts[0];
  const Layout layout(manifest_.tables[table], section, part.has_row_numbers);
  const std::string stem = "t" + std::to_string(table) + "-p" + std::to_string(part.share.index) +
                           "-" + name_of(section) + "-" + padded_number(started_++) + "-";
  const Written written{table, section,
                        columns.size * Layout(manifest_.tables[table], section, true).item_bytes()};
  tasks_.start([this, written, share = part.share, layout, columns, stem] {
    return write_files(written, share, layout, columns, stem);
  });
}

void ChunkWriter::finish() {
  while (!tasks_.idle()) list_oldest();
}

ChunkWriter::Written ChunkWriter::write_files(Written written, const Share& share,
                                              const Layout& layout, const Columns& columns,
                                              const std::string& stem) const {
  Chunk& chunk = written.chunk;
  chunk.count = columns.size;
  if (layout.has(Column::kKeys)) {
    chunk.hashes = hashes_of(columns.keys, columns.size);
    written.only_its_share = has_all(share, columns.keys, columns.size);
  }

  std::vector<std::unique_ptr<File>> files;
  for (const Column column : kColumns) {
    if (!layout.has(column) || (column == Column::kPins && no_pins(columns))) continue;
    const std::string name = stem + name_of(column) + ".npy";
    const NpyArray array(manifest_.tables[written.table], written.section, column, columns.size);
    files.push_back(data_.files->create(data_ / name));
    chunk.files[column] = {name, array.write(*files.back(), data_of(columns, column))};
  }
  // Together, so that the file system can record them all in one commit of its journal.
  for (const std::unique_ptr<File>& file : files) file->sync();
  return written;
}

void ChunkWriter::list_oldest() {
  Written written = tasks_.take();
  Part& part = manifest_.tables[written.table].parts[0];
  part.only_its_share = part.only_its_share && written.only_its_share;
  part.sections[written.section].push_back(std::move(written.chunk));
  meter_.add(written.bytes);
}

}  // namespace emberkv::detail::checkpoint
