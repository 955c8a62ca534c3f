#include "src/checkpoint/format/layout.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "emberkv/detail/backend/portable.h"

namespace emberkv::detail::checkpoint {
namespace {

constexpr std::size_t kColumnAlignment = 256;

std::size_t aligned(std::size_t bytes) {
  return divide_up(bytes, kColumnAlignment) * kColumnAlignment;
}

Columns columns_at(const EachColumn<std::byte*>& data, std::size_t count) {
  return {count,
          reinterpret_cast<Key*>(data[Column::kKeys]),
          reinterpret_cast<Score*>(data[Column::kScores]),
          reinterpret_cast<std::uint32_t*>(data[Column::kPins]),
          reinterpret_cast<std::uint32_t*>(data[Column::kNumbers]),
          data[Column::kRows],
          data[Column::kState],
          reinterpret_cast<std::uint32_t*>(data[Column::kEpochs])};
}

}  // namespace

std::byte* data_of(const Columns& columns, Column column) {
  const EachColumn<void*> data = {{columns.keys, columns.scores, columns.pins, columns.numbers,
                                   columns.rows, columns.state, columns.epochs}};
  return static_cast<std::byte*>(data[column]);
}

Layout::Layout(const TableSpec& table, Section section, bool has_row_numbers) {
  switch (section) {
    case Section::kEntries:
      bytes_ = {{sizeof(Key), sizeof(Score), sizeof(std::uint32_t),
                 has_row_numbers ? sizeof(RowNumber) : 0, table.row_bytes(), table.state_bytes(),
                 table.settings.options.track_age ? sizeof(std::uint32_t) : 0}};
      break;
    case Section::kErased:
      bytes_[Column::kKeys] = sizeof(Key);
      break;
    case Section::kVacated:
    case Section::kFreeRows:
      bytes_[Column::kNumbers] = sizeof(RowNumber);
      break;
    case Section::kAdmission:
      bytes_[Column::kNumbers] = sizeof(std::uint32_t);
      bytes_[Column::kRows] = kBlockCounters * sizeof(std::uint16_t);
      break;
    case Section::kRefusals:
      bytes_[Column::kNumbers] = sizeof(std::uint32_t);
      bytes_[Column::kScores] = sizeof(Score);
      break;
  }
}

std::size_t Layout::item_bytes() const {
  return std::accumulate(bytes_.values.begin(), bytes_.values.end(), std::size_t{0});
}

std::size_t Layout::items_in(std::size_t bytes) const {
  return std::clamp<std::size_t>(bytes / item_bytes(), 1, kMaxItems);
}

std::size_t Layout::room_for(std::size_t count) const {
  std::size_t room = 0;
  for (const Column column : kColumns) room += aligned(count * bytes_[column]);
  return room;
}

Columns Layout::carve(std::byte* memory, std::size_t count) const {
  EachColumn<std::byte*> data;
  for (const Column column : kColumns) {
    if (has(column)) data[column] = memory;
    memory += aligned(count * bytes_[column]);
  }
  return columns_at(data, count);
}

Columns Layout::slice(const Columns& columns, std::size_t first, std::size_t count) const {
  EachColumn<std::byte*> data;
  for (const Column column : kColumns) {
    std::byte* start = data_of(columns, column);
    if (has(column) && start != nullptr) data[column] = start + first * bytes_[column];
  }
  return columns_at(data, count);
}

void Layout::copy(const Columns& from, const Columns& to) const {
  for (const Column column : kColumns) {
    if (!has(column)) continue;
    const std::size_t size = from.size * bytes_[column];
    if (const std::byte* source = data_of(from, column)) {
      std::memmove(data_of(to, column), source, size);
    } else {
      std::memset(data_of(to, column), 0, size);
    }
  }
}

}  // namespace emberkv::detail::checkpoint
