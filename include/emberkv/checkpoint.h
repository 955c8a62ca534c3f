// Saving and loading tables: see docs/checkpoints.md. Depend on //:checkpoint.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "emberkv/checkpoint_options.h"
#include "emberkv/detail/checkpoint_core.h"
#include "emberkv/embeddings.h"
#include "emberkv/hash_table.h"

namespace emberkv {

/// Refers to what a call saves or loads into. Pass a HashTable or an Embeddings, and it converts.
class Tables {
 public:
  /// Refers to one table, which must outlive this object.
  template <class Value>
  Tables(const HashTable<Value>& table)
      : subject_{&table.core(), detail::checkpoint::dtype_of<Value>().name} {}

  /// Refers to all tables of `embeddings`, with their optimizer state. It must outlive this object.
  Tables(const Embeddings& embeddings) : subject_{nullptr, {}, &embeddings.core()} {}

  /// Internal: the tables, without their types.
  const detail::checkpoint::Subject& subject() const { return subject_; }

 private:
  detail::checkpoint::Subject subject_;
};

/// A handle to a save that another thread is writing. Dropping it does not stop the save: the
/// table's destructor waits for it, and the table's next save throws any failure that wait() has
/// not. A failure that no call throws is printed, and turns an exit status of 0 into 1.
///
/// load_into() and exit() wait for the save too, but _exit() and quick_exit() do not. A save that
/// throws an earlier failure writes nothing. A forked child answers only for the saves it started.
class BackgroundSave {
 public:
  /// Internal: get one from save_in_background() or save_delta_in_background().
  explicit BackgroundSave(std::shared_ptr<detail::checkpoint::Job> job) : job_(std::move(job)) {}

  /// Returns whether the save has ended, in success or failure. It does not wait or throw.
  bool done() const { return job_->done(); }

  /// Blocks until the checkpoint is durable, or throws what made the save fail. Throws Error if it
  /// is called from the save's own progress callback.
  void wait() { job_->wait(); }

 private:
  std::shared_ptr<detail::checkpoint::Job> job_;
};

// The calls below block until their work is done, and the saves and loads of one table run one at a
// time. `path` is a local or mounted folder. They throw:
// - CheckpointError if a file cannot be read or written, is damaged, or does not suit the table;
// - InvalidArgument for a bad option, or for a path to write that is a URL or begins with "~/";
// - OutOfMemory and DeviceError, as a table's calls do;
// - Error if a save or load begins inside another of the same table, as from its callback;
// - whatever the progress callback throws.

/// Writes a full checkpoint to the folder `path`, which is durable when the call returns. After any
/// failure or crash, the folder holds the old checkpoint or the new one, whole. Meanwhile the table
/// can be read, and writes to it wait. Throws CheckpointError if `path` exists and is neither a
/// checkpoint nor an empty folder.
///
/// Files of yours beside the manifest survive later saves. Old files that a load is still reading
/// stay until the next save.
void save(const Tables& tables, const std::string& path, const SaveOptions& options = {});

/// Writes only what has changed since the last save or load, to a `path` of its own. After a
/// failure, the next delta still has every change. Throws InvalidArgument if the table was made
/// without Options::track_changes, or if it needs a full save first.
///
/// A delta never replaces a full checkpoint, or another delta of its chain. A table that has loaded
/// a whole chain can add deltas to it, unless its rows or scores changed between two of the loads.
void save_delta(const Tables& tables, const std::string& path, const SaveOptions& options = {});

/// Does the same as save(), but returns once it has copied the tables to host memory; another
/// thread then writes the files. Throws OutOfMemory if the copy does not fit. If the writing fails,
/// the next save must be a full one.
BackgroundSave save_in_background(const Tables& tables, const std::string& path,
                                  const SaveOptions& options = {});

/// Does the same for save_delta(), and copies only the changes.
BackgroundSave save_delta_in_background(const Tables& tables, const std::string& path,
                                        const SaveOptions& options = {});

/// Makes a table from a full checkpoint, with the saved options except for `overrides`. Optimizer
/// state is left out. Throws CheckpointError if `path` is a delta, if `Value` is not the saved
/// element type, or if the keys do not fit and options.keep_highest is not set.
template <class Value>
HashTable<Value> load_table(const std::string& path, const LoadOptions& options = {},
                            const Overrides& overrides = {}) {
  return HashTable<Value>(detail::checkpoint::load_table(
      {path}, detail::checkpoint::dtype_of<Value>(), options, overrides));
}

/// Makes an Embeddings from a full checkpoint of one, so that training goes on as if it had not
/// stopped. Throws CheckpointError if `path` is a delta or has no optimizer, or if the keys do not
/// fit and options.keep_highest is not set.
///
/// After any load, even later evictions are those that the saved table would have made, unless you
/// change the capacity, merge, or divide the keys into other shares.
Embeddings load_embeddings(const std::string& path, const LoadOptions& options = {},
                           const Overrides& overrides = {});

/// Replaces the contents of `tables` with a full checkpoint, merges one in, or applies the next
/// delta, and returns the checkpoint's description. Throws CheckpointError if the keys do not fit,
/// if a delta does not follow what the table last loaded, or if the saved dim, element type, policy
/// or optimizer does not suit the table.
///
/// The table keeps its own options. Those four must be the same as the saved ones, and so must
/// initial_accumulator, with these exceptions:
/// - kLru and kNoEviction tables load each other's checkpoints, and a kCustom table loads any.
/// - A HashTable loads a table of an Embeddings, and drops its optimizer state.
/// - An Embeddings loads a HashTable, and starts with fresh optimizer state. Without
///   LoadOptions::optimizer_state, it also loads rows that another optimizer trained.
/// If the table has another number of admission counters, its counts start from zero.
///
/// A delta is refused if keys have come or gone since the table's last load, or if that load merged
/// or left keys out. Writing to rows does no harm.
///
/// It verifies the files first, so a bad checkpoint changes nothing. Once it has begun to change
/// the table it cannot be cancelled: what the progress callback throws is thrown at the end. It
/// reads the files a second time to fill the table. If that keeps failing for some seconds, the
/// error says that the table is only partly loaded.
CheckpointInfo load_into(const Tables& tables, const std::string& path,
                         const LoadOptions& options = {});

/// Folds a full checkpoint and its deltas, given in order, into one full checkpoint at `path`. That
/// takes the id of the last delta, so later deltas follow it too. It needs no table, and memory
/// only for the deltas' keys. Its keys get new row numbers, so a table may later evict other ones.
CheckpointInfo compact(const std::vector<std::string>& chain, const std::string& path,
                       const OnProgress& progress = nullptr);

/// Returns a checkpoint's description. It reads only the manifest, and so does not notice damage to
/// the other files.
CheckpointInfo inspect(const std::string& path);

/// Reads every file and returns the checkpoint's description. Throws CheckpointError unless all
/// files are as they were saved.
CheckpointInfo verify(const std::string& path, const OnProgress& progress = nullptr);

/// Returns the Share::index, in [0, count), of the share that has `key`. It touches no file or GPU.
/// Throws InvalidArgument if `count` is 0.
std::uint32_t owner_of(Key key, std::uint32_t count, ShareBy by = ShareBy::kHash);

}  // namespace emberkv
