// Tables whose keys are spread over several ranks. The caller moves the bytes between them:
//
//   requester   Route::plan, Route::pack     -> a message of ids for each owner
//   owner       Route::unpack, on tables     -> the rows
//   requester   Route::spread                   the outputs
//   requester   Route::collect               -> a gradient for each row
//   owner       on tables                       the update
//
// Every rank sends each other rank the same number of bytes, which a Room fixes, so no call waits
// for a count. If any rank's batch does not fit, all ranks *abandon* theirs: the outputs are NaN,
// and nothing is done to a table. They can then pack the same plan into more room.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "emberkv/detail/embedding_core.h"
#include "src/routing/message.h"

namespace emberkv::detail {

/// What a route is for, from least to most.
enum class RouteFor : std::uint8_t { kRows, kGradients, kUses };

/// One batch's way to its owners and back. All memory is aligned to 16.
class Route {
 public:
  virtual ~Route() = default;

  /// The batch's tables, in Router::order().
  virtual std::vector<std::size_t> tables() const = 0;

  /// Holds this batch whatever its ids, unless they were chosen to have one owner.
  virtual Room safe_room() const = 0;

  /// Finds the distinct ids and their owners. `memory` must last until the last call.
  virtual std::size_t plan_bytes() const = 0;
  virtual void plan(std::byte* memory, RouteFor purpose, Stream stream) = 0;

  /// Writes a message for each rank. The ranks abandon the batch unless they all give equal
  /// `terms`. The calls below are for this room.
  virtual void pack(Room room, Terms terms, std::int64_t* messages, Stream stream) = 0;

  /// Returns what the messages that have arrived ask of this rank's tables. `layout` has the tables
  /// of all ranks' batches, unpooled and in order. The input lies in `memory`, after a Summary.
  virtual std::size_t unpack_bytes(const Layout& layout) const = 0;
  virtual Input unpack(const std::int64_t* messages, const Layout& layout, std::byte* memory,
                       Stream stream) = 0;

  // `rows` and `sums` are one matrix each, with a row for each of the room's pieces on each rank.

  /// Reads the features' arrays again.
  virtual void spread(const Matrices& rows, const Matrices& outputs, Stream stream) = 0;

  /// Sums each row's gradients, in an order that the batch fixes.
  virtual void collect(const Matrices& gradients, float scale, const Matrices& sums,
                       Stream stream) = 0;

  /// As EmbeddingCore's. The rows that were spread must still be there.
  virtual void weight_gradients(const Matrices& gradients, float* out, Stream stream) = 0;
};

class Router {
 public:
  Router(const EmbeddingCore& core, std::uint32_t ranks);

  /// The router, and the input's layout and arrays, must outlive the route.
  std::unique_ptr<Route> route(const Input& input) const;

  const std::vector<EmbeddingTable>& tables() const { return tables_; }
  std::uint32_t ranks() const { return ranks_; }

  /// The tables as a batch layout has them, which is how their ids and rows travel.
  const std::vector<std::size_t>& order() const { return order_; }
  std::uint32_t dim_group(std::size_t table) const { return dim_groups_[table]; }

  /// For the search for repeated ids, so that outsiders cannot choose ones that collide.
  std::uint64_t salt() const { return salt_; }

  MessageFormat format(Room room) const;

 private:
  std::vector<EmbeddingTable> tables_;
  std::vector<std::uint32_t> dim_groups_;
  std::vector<std::size_t> order_;
  std::uint32_t ranks_;
  std::uint64_t salt_;
  MessageFormat format_;
};

}  // namespace emberkv::detail
