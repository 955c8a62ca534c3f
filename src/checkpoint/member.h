// The tables of a Subject, alike whether they belong to an Embeddings or not.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "src/checkpoint/lineage.h"

namespace emberkv::detail::checkpoint {

/// While it lives, no other save or load of the table runs.
struct Member {
  TableCore& core;
  std::unique_ptr<Snapshots> snapshots;
  TableSpec spec;  // Without a name. A table of an Embeddings, taken alone, has no state.
  std::uint64_t admission_counters;
  Lineage& lineage;
  std::unique_lock<std::mutex> turn;
};

/// Waits for each table's turn, and for its background save.
std::vector<Member> members_of(const Subject& subject);

}  // namespace emberkv::detail::checkpoint
