#include "src/checkpoint/format/feed.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <tuple>

namespace emberkv::detail::checkpoint {
namespace {

/// None if the checkpoint is still being written, and empty if its manifest is damaged.
std::optional<std::string> id_in(const Folder& folder) {
  try {
    return read_manifest(folder).link.id;
  } catch (const CheckpointError& error) {
    return is_gone(error) ? std::nullopt : std::optional("");
  }
}

}  // namespace

std::string FeedEntry::name() const {
  return padded_number(number) + (kind == Kind::kFull ? "-full" : "");
}

std::vector<FeedEntry> list_feed(const Folder& feed) {
  std::vector<FeedEntry> entries;
  if_there([&] {
    for (const auto& [name, is_folder] : feed.files->list(feed.path)) {
      FeedEntry entry{0, Kind::kDelta};
      const char* end = name.data() + name.size();
      if (std::from_chars(name.data(), end, entry.number).ptr != end) entry.kind = Kind::kFull;
      if (entry.name() == name) entries.push_back(entry);
    }
  });
  std::sort(entries.begin(), entries.end(), [](const FeedEntry& a, const FeedEntry& b) {
    return std::tie(a.number, b.kind) < std::tie(b.number, a.kind);
  });
  return entries;
}

std::vector<Location> checkpoints_after(const std::string& id, const Location& location) {
  const Folder feed(location);
  const std::vector<FeedEntry> entries = list_feed(feed);
  if (entries.empty()) {
    return !id.empty() && id_in(feed) == id ? std::vector<Location>{} : std::vector{location};
  }

  std::vector<Location> newest_first;
  std::vector<Location> from_newest_full;
  for (std::size_t i = entries.size(); i-- > 0;) {
    const Folder folder = feed.inner(entries[i].name());
    const std::optional<std::string> own = id_in(folder);
    if (!own) continue;
    if (!id.empty() && own == id) return {newest_first.rbegin(), newest_first.rend()};
    newest_first.push_back({folder.path, folder.files});
    if (entries[i].kind == Kind::kDelta) continue;
    if (from_newest_full.empty()) from_newest_full = newest_first;
    const bool sums_up_deltas = i > 0 && entries[i - 1].number == entries[i].number;
    if (id.empty() || !sums_up_deltas) break;
    newest_first.pop_back();
  }
  const std::vector<Location>& chain = from_newest_full.empty() ? newest_first : from_newest_full;
  if (chain.empty() && id.empty()) {
    throw CheckpointError(feed.path, "nothing has been published there yet", ENOENT);
  }
  return {chain.rbegin(), chain.rend()};
}

void check_follows(const Opened& opened, const Link& last) {
  using std::to_string;
  const Link& link = opened.manifest().link;
  if (link.parent == last.id) return;
  const std::string it = "it is delta " + to_string(link.sequence);
  if (link.base != last.base) opened.fail(it + " of another chain than the table's");
  if (link.sequence <= last.sequence) {
    opened.fail(it + ", but the table is already at delta " + to_string(last.sequence));
  }
  if (link.sequence - 1 != last.sequence) {
    opened.fail(it + ", but the table needs delta " + to_string(last.sequence + 1) + " first");
  }
  opened.fail(it + ", but it follows another delta " + to_string(last.sequence) +
              " than the table has");
}

}  // namespace emberkv::detail::checkpoint
