// How a checkpoint gets at everything that a table holds. Nothing here knows of files, and no other
// folder of src/checkpoint knows of backends.
//
// A whole table is told as its difference from an empty one, and a delta as its difference from the
// table's *baseline*, so both have the same sections. Every call here waits for its work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "emberkv/detail/embedding_core.h"
#include "emberkv/detail/table/dates.h"
#include "src/store/columns.h"

namespace emberkv::detail {

struct StoreBaseline;

/// The numbers that a table has as a whole.
struct TableCounters {
  std::uint64_t capacity = 0;
  std::uint64_t size = 0;
  std::uint64_t inserts = 0;  // While this and the size stay the same, no key has come or gone.

  std::uint64_t clock = 1;
  std::uint64_t uses_since_decay = 0;
  std::uint64_t halvings = 0;  // Of Policy::kLfu's scores, ever.
  Dates dates = {};
  bool knows_time = false;        // As the Calendar does. It is not saved.
  std::uint64_t store_owner = 0;  // Only with a store. The size may then exceed the capacity.

  // Only with a Training.
  std::uint64_t steps = 0;
  std::uint64_t counted_since_halving = 0;
  float lr = 0;
};

enum class Section {
  kEntries,    ///< New or changed keys: keys, scores, pins, numbers, rows, state, epochs.
  kErased,     ///< keys: those that have left the table.
  kVacated,    ///< numbers: the rows whose key has left, or is now in another row.
  kFreeRows,   ///< numbers: the top of the stack of free rows. The rest of it has not changed.
  kAdmission,  ///< numbers and rows: the blocks that differ, each kBlockCounters of uint16.
  kRefusals,   ///< numbers and scores: the slots of Pool::refusals that are in use, changed or not.
};

/// A section's items travel as Columns in staging memory, at most this many at a time.
inline constexpr std::size_t kMaxItems = std::size_t{1} << 20;

enum class Since { kEmpty, kBaseline };

/// Which items to read. Only kEntries and kErased go by the range of share_hash(), ends included.
struct Query {
  Section section;
  Since since = Since::kEmpty;
  std::uint32_t first_hash = 0;
  std::uint32_t last_hash = ~std::uint32_t{0};
};

/// While it lives, the table can be read but not written. It must stay on one thread, and a table
/// must have only one at a time. Open those of an Embeddings in the tables' order.
class SnapshotReader {
 public:
  virtual ~SnapshotReader() = default;

  virtual TableCounters counters() = 0;
  virtual std::size_t count(const Query& query) = 0;

  /// Makes next() give the query's items, in the order of their row or block numbers, or in
  /// that of the table's store.
  virtual void start(const Query& query) = 0;

  /// Fills `room` unless the items run out, and returns how many it gave.
  virtual std::size_t next(const Columns& room) = 0;

  /// Makes the table as it is now the baseline. Does nothing without Options::track_changes.
  virtual void set_baseline() = 0;
};

/// While it lives, nothing else can use the table. The same rules for threads and order hold. Only
/// opening it and reserve() allocate, and no contents of a Columns can corrupt the table.
///
/// Restoring *by row* gives the saved row numbers and free stack, and so the same victims later:
///   clear or halve_scores; set_counters; vacate; place and set_free_rows; set_refusals; finish.
/// Restoring *by key* suits any table with room:
///   clear, halve_scores or neither; set_counters; erase; store; finish.
class SnapshotWriter {
 public:
  virtual ~SnapshotWriter() = default;

  // These change no key.
  virtual TableCounters counters() = 0;
  virtual void contains(const Columns& keys, bool* found) = 0;  // `found` is staging memory too.
  virtual void reserve(std::size_t capacity) = 0;               // At most max_capacity.

  /// Whether a delta would have any entry or admission count. It needs Options::track_changes.
  virtual bool was_written() = 0;

  /// Also zeroes the admission counts.
  virtual void clear() = 0;
  virtual void halve_scores(std::uint64_t times) = 0;

  /// Sets all but the capacity, size, inserts and owner, and forgets the refusals. Scores that are
  /// the clock's are kept below it.
  virtual void set_counters(const TableCounters& counters) = 0;

  virtual void vacate(const Columns& rows) = 0;
  virtual void place(const Columns& entries) = 0;

  /// The saved stack begins at the saved size, so that is the first chunk's `position`.
  virtual void set_free_rows(std::size_t position, const Columns& rows) = 0;

  virtual void set_refusals(const Columns& slots) = 0;

  /// Takes no notice of pins.
  virtual void erase(const Columns& keys) = 0;

  /// Never evicts. Of a repeated key the last counts. `pins` may be null, and `numbers` is unused.
  /// A key that is there keeps its own pins if it has more and `merges` is set.
  virtual void store(const Columns& entries, bool merges) = 0;

  /// If it `merges`, each counter keeps the greater of its two counts.
  virtual void set_admission(const Columns& blocks, bool merges) = 0;

  /// Returns false if an item was out of range or found no room, or if the rows in use and the free
  /// stack did not fit together. Either way the table is sound, as it is if the writer is destroyed
  /// without this call. Under Options::track_changes it also sets the baseline.
  virtual bool finish() = 0;
};

/// A second baseline for a table, to which only keys and rows matter. It grows with the table.
struct RowBaseline {
  std::shared_ptr<std::byte> memory;
  std::size_t capacity = 0;
  std::shared_ptr<StoreBaseline> of_store = nullptr;  // In place of those two, if it has a store.
};

/// A table, and what it takes to save or restore it.
class Snapshots {
 public:
  /// The table and the Training must outlive the result, and that its readers and writers. Readers
  /// compare with `rows`, if there is one, and leave the table's own baseline alone.
  static std::unique_ptr<Snapshots> of(TableCore& table, const Training& training = {},
                                       RowBaseline* rows = nullptr);
  virtual ~Snapshots() = default;

  virtual Element element() const = 0;

  /// These throw InvalidArgument, which names the `call`, if the stream is being captured.
  virtual std::unique_ptr<SnapshotReader> read(const char* call, Stream stream) = 0;
  virtual std::unique_ptr<SnapshotWriter> write(const char* call, Stream stream) = 0;

  /// Host memory that the table's device can address, aligned to 256. Free it before the table.
  virtual std::shared_ptr<std::byte> take_staging(std::size_t bytes) = 0;

  /// Ordinary host memory, which may outlive the table and be freed on any thread. Throws
  /// OutOfMemory, with the sizes, if the machine has less available.
  virtual std::shared_ptr<std::byte> take_host_memory(std::size_t bytes) = 0;
};

}  // namespace emberkv::detail
