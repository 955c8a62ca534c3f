#include "src/checkpoint/load/key_counter.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace emberkv::detail::checkpoint {
namespace {

/// Calls visit(columns, i, present) for each item.
template <class Visit>
void scan(const KeyCounter& key_counter, Fetches fetches, bool with_ranks, const Visit& visit) {
  for (Fetch& fetch : fetches) {
    const bool with_keys = key_counter.table != nullptr || fetch.filters();
    for (const Column column : kColumns) {
      const bool ranks = column == Column::kScores || column == Column::kPins;
      if (!(column == Column::kKeys ? with_keys : ranks && with_ranks)) fetch.layout.drop(column);
    }
  }
  ChunkReader reader(key_counter.data, fetches, key_counter.staging);
  for (std::size_t chunk = 0; chunk < fetches.size(); ++chunk) {
    const Columns columns = reader.next();
    bool* present = key_counter.staging.flags();
    if (key_counter.table != nullptr) key_counter.table->contains(columns, present);
    for (std::size_t i = 0; i < columns.size; ++i) {
      const std::vector<Key>& gone = key_counter.taken_out;
      visit(columns, i,
            key_counter.table != nullptr && present[i] &&
                !std::binary_search(gone.begin(), gone.end(), columns.keys[i]));
    }
    key_counter.meter.add(0);
  }
}

}  // namespace

std::uint64_t items_in(const Fetches& fetches) {
  std::uint64_t items = 0;
  for (const Fetch& fetch : fetches) items += fetch.chunk->count;
  return items;
}

std::uint64_t KeyCounter::take_out(const Fetches& erased) {
  std::vector<Key> keys;
  scan(*this, erased, false, [&](const Columns& columns, std::size_t i, bool present) {
    if (present) keys.push_back(columns.keys[i]);
  });
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  taken_out = std::move(keys);
  return taken_out.size();
}

std::uint64_t KeyCounter::count_absent(const Fetches& entries) const {
  std::uint64_t absent = 0;
  scan(*this, entries, false,
       [&](const Columns&, std::size_t, bool present) { absent += present ? 0 : 1; });
  return absent;
}

/// A radix selection: each pass settles the next 16 bits of the lowest score that gets in.
RankCutoff KeyCounter::cutoff(const Fetches& entries, std::uint64_t room) const {
  constexpr int kBits = 16;
  RankCutoff cutoff{0, room};
  for (int shift = 64 - kBits; shift >= 0; shift -= kBits) {
    const int width = shift == 64 - kBits ? kBits + 1 : kBits;  // The first pass has the pin too.
    std::vector<std::uint64_t> counts(std::size_t{1} << width);
    scan(*this, entries, true, [&](const Columns& columns, std::size_t i, bool present) {
      const RankCutoff::Rank digit = (RankCutoff::rank_of(columns, i) ^ cutoff.lowest) >> shift;
      if (!present && digit < counts.size()) ++counts[static_cast<std::size_t>(digit)];
    });
    std::size_t digit = counts.size() - 1;
    while (digit > 0 && counts[digit] <= cutoff.ties) cutoff.ties -= counts[digit--];
    cutoff.lowest |= RankCutoff::Rank{digit} << shift;
  }
  return cutoff;
}

}  // namespace emberkv::detail::checkpoint
