// A *feed* is a folder of checkpoints that are numbered in the order of their publication.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "src/checkpoint/format/folder.h"

namespace emberkv::detail::checkpoint {

struct FeedEntry {
  /// Such as "000012-delta" or "000012-full". A full one that shares its number with a delta is
  /// that delta's chain, compacted.
  std::string name() const;

  std::uint64_t number;
  Kind kind;
};

/// Oldest first, and none for a folder that is not there. Some may still lack their manifests.
std::vector<FeedEntry> list_feed(const Folder& feed);

/// The checkpoints that lead from the one with this id to the newest, oldest first. If the feed has
/// no such way, they begin with its newest full checkpoint. A folder that is no feed gives itself.
std::vector<Location> checkpoints_after(const std::string& id, const Location& location);

/// What a publisher writes after `last`, which is null at its start. That is a delta only if a new
/// replica could reach it. Throws CheckpointError if another publisher has taken over.
FeedEntry next_entry(const Folder& feed, const Link* last);

/// Throws CheckpointError unless the opened delta is the one that comes after `last`.
void check_follows(const Opened& opened, const Link& last);

}  // namespace emberkv::detail::checkpoint
