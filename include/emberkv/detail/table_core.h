// The compiled table, which treats rows as bytes. Use HashTable instead: nothing here is stable.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "emberkv/arguments.h"
#include "emberkv/element.h"
#include "emberkv/options.h"

namespace emberkv::detail {

struct Calendar;

struct Element {
  std::size_t bytes;
  std::size_t alignment;
  ElementType type;
};

/// The calls that take a batch of keys.
enum class Call {
  kContains,
  kFind,
  kLocate,  ///< find without rows
  kFindAndUpdate,
  kFindOrInsert,
  kLocateOrInsert,  ///< find_or_insert without rows
  kInsertOrAssign,
  kInsertAndEvict,
  kAssign,
  kAssignScores,
  kScatterAdd,
  kScatter,
  kAccumOrAssign,
  kErase,
  kPin,
  kUnpin,
};

// Code compiled by the caller joins a call through a hook, which launches one pass: see custom.h.
struct Launch;
struct Sweep;
struct ScatterTargets;
struct Root;
using SweepHook = std::function<void(const Launch&, const Sweep&)>;
using ScatterHook = std::function<void(const Launch&, const ScatterTargets&)>;

/// The arguments of a Call. Each call reads only its own.
struct Request {
  Call call;
  Batch batch;
  const void* rows_in = nullptr;
  void* rows_out = nullptr;
  Results<void> results = {};
  Entries<void> evicted = {};
  bool* found = nullptr;
  const bool* accumulate = nullptr;
  const ScatterHook* scatter = nullptr;
  bool few_repeats = false;  // A hint, which unlike Batch::distinct may be wrong.
};

/// Which keys a scan takes: those that the hook picks or, if there is none, that match the filter.
struct Selection {
  Filter filter = {};
  const SweepHook* hook = nullptr;
};

/// Writes up to n more entries to host memory, and returns how many. `out.count` is not used.
using EntryCursor = std::function<std::size_t(const Entries<void>& out, std::size_t n)>;

/// Which checkpoint a table last saved or loaded. Only src/checkpoint knows its members.
struct Lineage;

class TableCore;
class TableLock;

/// What sets a table of an Embeddings apart.
struct EmbeddingSetup {
  std::size_t state_bytes = 0;         ///< Each row has these, unseen by calls, for an optimizer.
  const TableCore* sibling = nullptr;  ///< It shares this table's locks.
};

class TableCore {
 public:
  static std::unique_ptr<TableCore> make(const Options& options, const Element& element,
                                         const EmbeddingSetup& setup = {});
  virtual ~TableCore() = default;

  virtual void run(const Request& request, const Context& context) = 0;

  virtual void export_batch(Page page, const Selection& selection, const Entries<void>& out,
                            const Context& context) = 0;
  virtual void count_if(const Selection& selection, std::size_t* count, Stream stream) = 0;
  virtual void erase_if(const Selection& selection, std::size_t* count, Stream stream) = 0;
  virtual void for_each(const SweepHook& hook, Stream stream) = 0;
  virtual void expire(std::uint64_t age, std::size_t* count, Stream stream) = 0;
  virtual void evict(std::size_t n, const Entries<void>& out, Stream stream) = 0;
  virtual void clear(Stream stream) = 0;

  virtual void prefetch(const Batch& batch, Stream stream) = 0;
  virtual void reserve(std::size_t capacity, Stream stream) = 0;
  virtual void set_epoch(std::uint32_t epoch, Stream stream) = 0;

  /// For an empty table that is about to get rows without their ages.
  virtual void forget_epoch(Stream stream) = 0;

  // A new table that is to take another's place gets its calendar first, and then its keys.
  virtual Calendar calendar(Stream stream) = 0;
  virtual void set_calendar(const Calendar& calendar, Stream stream) = 0;

  // These two are for a table with a store.

  /// The cursor throws Error once the table has been written to.
  virtual EntryCursor export_all(Stream stream) = 0;

  /// Lets another table take this one's store and all its keys. Only one may be used from then on.
  virtual std::shared_ptr<const StoreOrigin> hand_over(Stream stream) = 0;

  virtual Statistics statistics(Stream stream) = 0;
  virtual std::size_t capacity() const = 0;
  virtual std::size_t workspace_bytes(std::size_t n) const = 0;
  virtual const Options& options() const = 0;
  virtual Root* root() const = 0;

  // The tables of an Embeddings share both locks.

  /// The lock that every call takes.
  virtual TableLock& lock() const = 0;

  /// A save or load takes this one first. It guards `lineage`.
  std::shared_ptr<TableLock> checkpoint_lock;
  std::shared_ptr<Lineage> lineage;
};

template <class Value>
Results<void> untyped(const Results<Value>& typed) {
  return {typed.outcomes, typed.scores, typed.row_numbers,
          reinterpret_cast<void**>(typed.addresses), typed.missed};
}

template <class Value>
Entries<void> untyped(const Entries<Value>& typed) {
  return {typed.count, typed.keys, typed.rows, typed.scores};
}

}  // namespace emberkv::detail
