#include "src/checkpoint/format/feed.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <tuple>

namespace emberkv::detail::checkpoint {
namespace {

/// None if the checkpoint is still being written, and empty if its manifest is damaged.
std::optional<Link> link_in(const Folder& folder) {
  try {
    return read_manifest(folder).link;
  } catch (const CheckpointError& error) {
    return is_gone(error) ? std::nullopt : std::optional(Link{});
  }
}

CheckpointError nothing_in(const Folder& feed) {
  return {feed.path, "it is no checkpoint, and nothing has been published there yet", ENOENT};
}

}  // namespace

std::string FeedEntry::name() const {
  return padded_number(number) + (kind == Kind::kFull ? "-full" : "-delta");
}

std::vector<FeedEntry> list_feed(const Folder& feed) {
  std::vector<FeedEntry> entries;
  if_there([&] {
    for (const auto& [name, is_folder] : feed.files->list(feed.path)) {
      std::uint64_t number = 0;
      std::from_chars(name.data(), name.data() + name.size(), number);
      for (const FeedEntry entry : {FeedEntry{number, Kind::kFull}, {number, Kind::kDelta}}) {
        if (entry.name() == name) entries.push_back(entry);
      }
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
    const std::optional<Link> own = link_in(feed);
    if (!own) throw nothing_in(feed);
    return !id.empty() && own->id == id ? std::vector<Location>{} : std::vector{location};
  }

  std::vector<Location> newest_first;
  std::vector<Location> from_newest_full;
  for (std::size_t i = entries.size(); i-- > 0;) {
    const Folder folder = feed.inner(entries[i].name());
    const std::optional<Link> own = link_in(folder);
    if (!own) continue;
    if (!id.empty() && own->id == id) return {newest_first.rbegin(), newest_first.rend()};
    newest_first.push_back({folder.path, folder.files});
    if (entries[i].kind == Kind::kDelta) continue;
    if (from_newest_full.empty()) from_newest_full = newest_first;
    const bool sums_up_deltas = i > 0 && entries[i - 1].number == entries[i].number;
    if (id.empty() || !sums_up_deltas) break;
    newest_first.pop_back();
  }
  const std::vector<Location>& chain = from_newest_full.empty() ? newest_first : from_newest_full;
  if (chain.empty() && id.empty()) throw nothing_in(feed);
  return {chain.rbegin(), chain.rend()};
}

FeedEntry next_entry(const Folder& feed, const Link* last) {
  std::vector<FeedEntry> entries = list_feed(feed);
  const FeedEntry anew{entries.empty() ? 0 : entries.back().number + 1, Kind::kFull};
  if (last == nullptr) return anew;
  std::optional<Link> newest;
  for (; !entries.empty(); entries.pop_back()) {
    newest = link_in(feed.inner(entries.back().name()));
    if (newest) break;
  }
  if (!newest || newest->id.empty()) return anew;
  if (newest->id != last->id) {
    if (newest->base == last->base) return anew;
    throw CheckpointError(feed.path,
                          "another publisher has written there since. Give each its own feed, or "
                          "make a new one to take over");
  }
  std::size_t i = entries.size() - 1;
  for (; entries[i].kind == Kind::kDelta; --i) {
    if (i == 0 || entries[i - 1].number + 1 != entries[i].number) return anew;
  }
  return {entries.back().number + 1, Kind::kDelta};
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
