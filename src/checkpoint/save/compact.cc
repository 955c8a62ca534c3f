// Folds a chain into one checkpoint. It goes from the newest link to the oldest, and remembers only
// the keys of the deltas.
#include <algorithm>
#include <deque>
#include <unordered_set>

#include "emberkv/checkpoint.h"
#include "emberkv/detail/table/pool.h"
#include "src/checkpoint/format/feed.h"
#include "src/checkpoint/load/extract.h"
#include "src/checkpoint/save/builder.h"

namespace emberkv::detail::checkpoint {
namespace {

using Chain = std::deque<Opened>;

bool same_tables(const Manifest& a, const Manifest& b) {
  const auto alike = [](const SavedTable& x, const SavedTable& y) {
    return x.dtype.name == y.dtype.name && x.row_bytes() == y.row_bytes() &&
           x.state_dim == y.state_dim &&
           x.settings.options.track_age == y.settings.options.track_age;
  };
  return std::equal(a.tables.begin(), a.tables.end(), b.tables.begin(), b.tables.end(), alike);
}

Chain open_chain(const std::vector<Location>& links) {
  Chain chain;
  for (const Location& link : links) {
    const Opened& opened = chain.emplace_back(link);
    if (opened.manifest().link.is_delta() == (chain.size() == 1)) {
      opened.fail("a chain is one full checkpoint and then its deltas, in order");
    }
    if (chain.size() == 1) continue;
    const Manifest& parent = chain[chain.size() - 2].manifest();
    check_follows(opened, parent.link);
    if (!same_tables(opened.manifest(), parent)) opened.fail("it has other tables than its parent");
  }
  return chain;
}

void add_entries(const Chain& chain, std::size_t t, Builder& builder, ProgressMeter& meter) {
  const Choice whole{t, {}, true};
  const std::uint64_t halvings = Extract(chain.back().manifest(), whole).counters().halvings;
  std::unordered_set<Key> settled;
  for (auto link = chain.rbegin(); link != chain.rend(); ++link) {
    const Extract extract(link->manifest(), whole);
    const bool is_delta = link->manifest().link.is_delta();
    const std::uint64_t since = halvings - std::min(halvings, extract.counters().halvings);
    std::vector<Key> met;
    for_each_chunk(*link, extract.fetches(Section::kEntries), meter,
                   [&](auto& fetch, Columns read) {
                     fetch.layout.keep_if(
                         read, [&](std::size_t i) { return settled.count(read.keys[i]) == 0; });
                     std::for_each(read.scores, read.scores + read.size,
                                   [&](Score& s) { s = halved(s, since); });
                     builder.add(t, read);
                     if (is_delta) met.insert(met.end(), read.keys, read.keys + read.size);
                   });
    for_each_chunk(
        *link, extract.fetches(Section::kErased), meter,
        [&](auto&, const Columns& read) { settled.insert(read.keys, read.keys + read.size); });
    settled.insert(met.begin(), met.end());
  }
}

/// As in a load, a counter takes the greatest count that any rank has for it.
void add_admission(const Chain& chain, std::size_t t, Builder& builder, ProgressMeter& meter) {
  const Part& newest = chain.back().manifest().tables[t].parts[0];
  std::vector<std::uint16_t> counts(newest.admission_blocks() * kBlockCounters);
  for (std::size_t rank = 0; rank < chain.back().manifest().tables[t].parts.size(); ++rank) {
    std::vector<std::uint16_t> own(counts.size());
    for (const Opened& link : chain) {
      Fetches fetches = Extract(link.manifest(), {t}).fetches(Section::kAdmission);
      const auto is_foreign = [&](const Fetch& fetch) {
        return fetch.part->share.index != rank ||
               fetch.part->admission_counters != newest.admission_counters;
      };
      fetches.erase(std::remove_if(fetches.begin(), fetches.end(), is_foreign), fetches.end());
      for_each_chunk(link, fetches, meter, [&](auto&, const Columns& read) {
        const auto* blocks = reinterpret_cast<const std::uint16_t*>(read.rows);
        for (std::size_t i = 0; i < read.size; ++i) {
          std::copy_n(blocks + i * kBlockCounters, kBlockCounters,
                      &own[read.numbers[i] * kBlockCounters]);
        }
      });
    }
    std::transform(own.begin(), own.end(), counts.begin(), counts.begin(),
                   [](auto a, auto b) { return std::max(a, b); });
  }
  builder.add_admission(t, counts);
}

}  // namespace
}  // namespace emberkv::detail::checkpoint

namespace emberkv {

CheckpointInfo compact(const std::vector<std::string>& chain, const std::string& path,
                       const OnProgress& progress) {
  using namespace detail::checkpoint;  // NOLINT(google-build-using-namespace)
  if (chain.empty()) throw InvalidArgument("compact: the chain is empty");
  std::vector<Location> locations;
  for (const std::string& link : chain) {
    if (Folder({link}).path == Folder({path}).path) {
      throw InvalidArgument("compact: " + path + " is in the chain. Give the result its own path");
    }
    locations.push_back({link});
  }
  const Chain opened = open_chain(locations);
  const Manifest& newest = opened.back().manifest();
  ProgressMeter meter{progress};
  for (const Opened& link : opened) meter.total += bytes_of(all_chunks(link.manifest()));

  Builder builder({path}, {newest.tables.begin(), newest.tables.end()}, {newest.metadata},
                  newest.embeddings, newest.link.id);
  for (std::size_t t = 0; t < newest.tables.size(); ++t) {
    add_entries(opened, t, builder, meter);
    add_admission(opened, t, builder, meter);
    builder.set_counters(t, Extract(newest, {t}).counters());
  }
  return builder.commit();
}

}  // namespace emberkv
