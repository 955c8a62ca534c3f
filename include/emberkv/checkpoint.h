// Saving and loading tables: see docs/checkpoints.md. Depend on //:checkpoint.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "emberkv/checkpoint_core.h"
#include "emberkv/checkpoint_options.h"
#include "emberkv/embeddings.h"
#include "emberkv/hash_table.h"

namespace emberkv {

/// Lets each call below take either a HashTable or an Embeddings.
class Tables {
 public:
  template <class Value>
  Tables(const HashTable<Value>& table)
      : subject_{&table.core(), detail::checkpoint::dtype_of<Value>().name} {}
  Tables(const Embeddings& embeddings) : subject_{nullptr, {}, &embeddings.core()} {}

  /// For the library itself.
  const detail::checkpoint::Subject& subject() const { return subject_; }

 private:
  detail::checkpoint::Subject subject_;
};

/// A save that is being written. Dropping the handle does not stop it: the table's destructor waits
/// for it, and the table's next save throws any failure that wait() has not.
class BackgroundSave {
 public:
  explicit BackgroundSave(std::shared_ptr<detail::checkpoint::Job> job) : job_(std::move(job)) {}

  bool done() const { return job_->done(); }

  /// Returns once the checkpoint is durable, or throws what went wrong.
  void wait() { job_->wait(); }

 private:
  std::shared_ptr<detail::checkpoint::Job> job_;
};

// Every call waits. Saves and loads of one table run one at a time.

/// Makes the folder `path` a checkpoint. Whatever happens, it holds the old checkpoint or the new
/// one, whole; a folder that holds anything else is refused. Writes to the table wait meanwhile.
void save(const Tables& tables, const std::string& path, const SaveOptions& options = {});

/// Saves what has changed since the last save or load. Needs Options::track_changes, and a path of
/// its own. After a failure, the next delta still has every change.
void save_delta(const Tables& tables, const std::string& path, const SaveOptions& options = {});

/// These return once they have copied what they save to host memory, or throw OutOfMemory. If the
/// writing then fails, the next save must be a full one.
BackgroundSave save_in_background(const Tables& tables, const std::string& path,
                                  const SaveOptions& options = {});
BackgroundSave save_delta_in_background(const Tables& tables, const std::string& path,
                                        const SaveOptions& options = {});

/// Makes a table with the saved options, which goes on exactly as the saved one would have.
template <class Value>
HashTable<Value> load_table(const std::string& path, const LoadOptions& options = {},
                            const Overrides& overrides = {}) {
  return HashTable<Value>(detail::checkpoint::load_table(
      {path}, detail::checkpoint::dtype_of<Value>(), options, overrides));
}

Embeddings load_embeddings(const std::string& path, const LoadOptions& options = {},
                           const Overrides& overrides = {});

/// Replaces the contents of `tables` with a full checkpoint, merges one in, or applies the next
/// delta. It verifies the files first, so a bad checkpoint changes nothing. Once it has begun to
/// change the table it cannot be cancelled: what the progress callback throws waits for the end.
CheckpointInfo load_into(const Tables& tables, const std::string& path,
                         const LoadOptions& options = {});

/// Reads the manifest alone.
CheckpointInfo inspect(const std::string& path);

/// Reads every file, and throws CheckpointError unless all are as they were saved.
CheckpointInfo verify(const std::string& path, const OnProgress& progress = nullptr);

/// The index of the Share that has the key, out of `count`.
std::uint32_t owner_of(Key key, std::uint32_t count, ShareBy by = ShareBy::kHash);

}  // namespace emberkv
