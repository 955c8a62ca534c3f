#include "src/checkpoint/load/chunk_reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "src/checkpoint/format/npy.h"

namespace emberkv::detail::checkpoint {
namespace {

/// Calls visit(column, array, file) for each file that the fetch reads.
template <class Visit>
void for_each_file(const Fetch& fetch, const Visit& visit) {
  for (const Column column : kColumns) {
    const std::optional<ColumnFile>& file = fetch.chunk->files[column];
    if (!file || !fetch.layout.has(column)) continue;
    visit(column, NpyArray(*fetch.table, fetch.section, column, fetch.chunk->count), *file);
  }
}

bool all_below(const std::uint32_t* values, std::size_t count, std::uint64_t limit) {
  return *std::max_element(values, values + count) < limit;
}

}  // namespace

std::uint64_t Fetch::bytes() const {
  std::uint64_t bytes = 0;
  for_each_file(*this, [&](Column, const NpyArray& array, auto&) { bytes += array.file_bytes(); });
  return bytes;
}

bool Fetch::filters() const {
  return layout.has(Column::kKeys) && !has_all(share, chunk->hashes) &&
         !(part->only_its_share && same(part->share, share));
}

Fetches all_chunks(const Manifest& manifest) {
  Fetches fetches;
  manifest.for_each_chunk([&](const auto&... chunk) { fetches.emplace_back(chunk...); });
  return fetches;
}

std::uint64_t bytes_of(const Fetches& fetches) {
  std::uint64_t bytes = 0;
  for (const Fetch& fetch : fetches) bytes += fetch.bytes();
  return bytes;
}

void check_sizes(const Folder& data, const Fetches& fetches) {
  for (const Fetch& fetch : fetches) {
    for_each_file(fetch, [&](Column, auto&& array, auto& file) { array.check_size(data, file); });
  }
}

Staging staging_for(const Fetches& fetches, Snapshots* table) {
  std::size_t slot_bytes = 0;
  std::size_t most_items = 0;
  for (const Fetch& fetch : fetches) {
    slot_bytes = std::max(slot_bytes, fetch.layout.room_for(fetch.chunk->count));
    most_items = std::max(most_items, fetch.chunk->count);
  }
  return {table, slot_bytes, bytes_of(fetches), most_items};
}

ChunkReader::ChunkReader(Folder data, Fetches fetches, const Staging& staging, Retry retry)
    : data_(std::move(data)),
      fetches_(std::move(fetches)),
      staging_(staging),
      retry_(retry),
      tasks_(staging.slots()) {}

Columns ChunkReader::next() {
  for (; started_ < fetches_.size() && !tasks_.full(); ++started_) {
    tasks_.start([this, &fetch = fetches_[started_], slot = staging_.slot(tasks_.free_slot())] {
      return read_with_retries(fetch, slot);
    });
  }
  return tasks_.take();
}

Columns ChunkReader::read_with_retries(const Fetch& fetch, std::byte* slot) const {
  if (retry_ == Retry::kForAWhile) {
    for (const int milliseconds : {100, 1000, 5000}) {
      try {
        return read(fetch, slot);
      } catch (const CheckpointError&) {
        data_.files->pause(std::chrono::milliseconds(milliseconds));
      }
    }
  }
  return read(fetch, slot);
}

Columns ChunkReader::read(const Fetch& fetch, std::byte* slot) const {
  Columns columns = fetch.layout.carve(slot, fetch.chunk->count);
  if (columns.pins != nullptr) std::fill_n(columns.pins, columns.size, 0);
  for_each_file(fetch, [&](Column column, const NpyArray& array, const ColumnFile& file) {
    array.read(data_, file, data_of(columns, column));
  });
  check_contents(fetch, columns);
  if (fetch.filters()) {
    fetch.layout.keep_if(columns, [&](std::size_t i) { return has(fetch.share, columns.keys[i]); });
  }
  return columns;
}

void ChunkReader::check_contents(const Fetch& fetch, const Columns& columns) const {
  const Part& part = *fetch.part;
  const std::size_t n = columns.size;
  for_each_file(fetch, [&](Column column, const NpyArray&, const ColumnFile& file) {
    const auto require = [&](bool holds, const char* otherwise) {
      if (!holds) throw CheckpointError(data_ / file.name, otherwise);
    };
    if (column == Column::kKeys) {
      require(fetch.chunk->hashes.covers(hashes_of(columns.keys, n)) &&
                  (!part.only_its_share || has_all(part.share, columns.keys, n)),
              "it has a key that the manifest puts elsewhere");
    } else if (column == Column::kPins) {
      require(all_below(columns.pins, n, kMaxPins + 1), "it has a count above kMaxPins");
    } else if (column == Column::kNumbers && fetch.section != Section::kRefusals) {
      const bool blocks = fetch.section == Section::kAdmission;
      require(
          all_below(columns.numbers, n, blocks ? part.admission_blocks() : part.counters.capacity),
          "it has a number beyond the end of the table");
    }
  });
}

void verify_chunks(const Folder& data, const Fetches& fetches, const Staging& staging,
                   ProgressMeter& meter) {
  ChunkReader reader(data, fetches, staging);
  for (const Fetch& fetch : fetches) {
    reader.next();
    meter.add(fetch.bytes());
  }
}

}  // namespace emberkv::detail::checkpoint
