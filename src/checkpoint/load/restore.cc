#include "src/checkpoint/load/restore.h"

#include <exception>
#include <vector>

#include "src/checkpoint/load/match.h"
#include "src/checkpoint/load/target.h"

namespace emberkv::detail::checkpoint {
namespace {

class Restore {
 public:
  Restore(const Opened& opened, const Subject& subject, const LoadOptions& options, Age age)
      : opened_(opened),
        embeddings_(subject.embeddings),
        only_table_(subject.only_table),
        options_(options),
        age_(age),
        tables_(lock_tables(subject)),
        fetches_(choose_chunks()),
        meter_{options.progress, bytes_of(fetches_) * (age == Age::kExisting ? 2 : 1)},
        staging_(staging_for(fetches_, tables_[0].snapshots.get())) {}

  void run(const std::function<void()>& before_change) {
    meter_.add(0);
    for (Target& target : targets_) target.plan(staging_, meter_);
    if (age_ == Age::kExisting) verify_chunks(opened_.data(), fetches_, staging_, meter_);
    for (Target& target : targets_) target.hold(staging_, meter_);
    for (Target& target : targets_) target.reserve();
    if (before_change) before_change();
    if (age_ == Age::kExisting) {
      change_to_the_end();
    } else {
      change(Retry::kNone);
    }
  }

 private:
  Fetches choose_chunks() {
    choices_ = match(opened_, tables_, embeddings_ != nullptr, options_);
    Fetches fetches;
    for (std::size_t t = 0; t < tables_.size(); ++t) {
      const Fetches& own =
          targets_.emplace_back(opened_, tables_[t], choices_[t], options_).fetches();
      fetches.insert(fetches.end(), own.begin(), own.end());
    }
    check_sizes(opened_.data(), fetches);
    return fetches;
  }

  /// Stopping now would leave a part, so it tries hard to finish, and a cancellation has to wait.
  void change_to_the_end() {
    std::exception_ptr cancelled;
    meter_.report = [&](std::uint64_t done, std::uint64_t total) {
      try {
        if (options_.progress && !cancelled) options_.progress(done, total);
      } catch (...) {
        cancelled = std::current_exception();
      }
    };
    const auto fail = [&](const std::exception& cause, int error_number) {
      for (LockedTable& locked : tables_) locked.lineage.forget("a load failed halfway");
      throw CheckpointError(opened_.manifest_path(),
                            std::string("the load failed halfway, and the table now holds only a "
                                        "part. Load a full checkpoint into it. The cause: ") +
                                cause.what(),
                            error_number);
    };
    try {
      change(Retry::kForAWhile);
    } catch (const CheckpointError& error) {
      fail(error, error.error_number());
    } catch (const std::exception& error) {
      fail(error, 0);
    }
    if (cancelled) std::rethrow_exception(cancelled);
  }

  void change(Retry retry) {
    const Manifest& manifest = opened_.manifest();
    const bool trains = embeddings_ != nullptr;
    const bool whole = trains == manifest.embeddings.has_value() &&
                       tables_.size() == manifest.tables.size() && !only_table_;
    ChunkReader reader(opened_.data(), fetches_, staging_, retry);
    for (Target& target : targets_) {
      target.begin();
      for (const Fetch& fetch : target.fetches()) {
        target.apply(fetch, reader.next(), staging_);
        meter_.add(fetch.bytes());
      }
      target.finish(whole, trains);
    }
    targets_.clear();  // The calls below take the tables' locks themselves.

    if (!trains) return;
    embeddings_->drop_gradients(options_.stream);
    if (manifest.embeddings && !options_.merge) take_seeds(manifest, manifest.embeddings->seed);
  }

  /// Ids without a row read what they did in the saved table, wherever that stood among its own.
  void take_seeds(const Manifest& manifest, std::uint64_t shared) const {
    if (!only_table_) embeddings_->set_seed(shared, options_.stream);
    for (std::size_t t = 0; t < choices_.size(); ++t) {
      const std::size_t saved = choices_[t].table;
      const std::uint64_t seed =
          manifest.tables[saved].seed.value_or(EmbeddingCore::seed_of(shared, saved));
      embeddings_->set_table_seed(only_table_.value_or(t), seed, options_.stream);
    }
  }

  const Opened& opened_;
  EmbeddingCore* embeddings_;
  std::optional<std::size_t> only_table_;
  const LoadOptions& options_;
  Age age_;
  std::vector<LockedTable> tables_;
  std::vector<Choice> choices_;
  std::vector<Target> targets_;
  Fetches fetches_;
  ProgressMeter meter_;
  Staging staging_;
};

}  // namespace

void restore(const Opened& opened, const Subject& subject, const LoadOptions& options, Age age,
             const std::function<void()>& before_change) {
  Restore(opened, subject, options, age).run(before_change);
}

}  // namespace emberkv::detail::checkpoint
