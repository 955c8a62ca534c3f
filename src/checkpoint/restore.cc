#include "src/checkpoint/restore.h"

#include <exception>
#include <vector>

#include "src/checkpoint/match.h"
#include "src/checkpoint/target.h"

namespace emberkv::detail::checkpoint {
namespace {

class Restore {
 public:
  Restore(const Opened& opened, const Subject& subject, const LoadOptions& options, Age age)
      : opened_(opened),
        embeddings_(subject.embeddings),
        options_(options),
        age_(age),
        members_(members_of(subject)),
        fetches_(choose_chunks()),
        meter_{options.progress, bytes_of(fetches_) * (age == Age::kExisting ? 2 : 1)},
        staging_(staging_for(fetches_, members_[0].snapshots.get())) {}

  void run() {
    meter_.add(0);
    for (Target& target : targets_) target.plan(staging_, meter_);
    if (age_ == Age::kExisting) verify_chunks(opened_.data(), fetches_, staging_, meter_);
    for (Target& target : targets_) target.hold(staging_, meter_);
    for (Target& target : targets_) target.reserve();
    if (age_ == Age::kExisting) {
      change_to_the_end();
    } else {
      change(Patience::kNone);
    }
  }

 private:
  Fetches choose_chunks() {
    const std::vector<Choice> choices = match(opened_, members_, embeddings_ != nullptr, options_);
    Fetches fetches;
    for (std::size_t t = 0; t < members_.size(); ++t) {
      const Fetches& own =
          targets_.emplace_back(opened_, members_[t], choices[t], options_).fetches();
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
      for (Member& member : members_) member.lineage.forget("a load failed halfway");
      throw CheckpointError(opened_.manifest_path(),
                            std::string("the load failed halfway, and the table now holds only a "
                                        "part. Load a full checkpoint into it. The cause: ") +
                                cause.what(),
                            error_number);
    };
    try {
      change(Patience::kRetry);
    } catch (const CheckpointError& error) {
      fail(error, error.error_number());
    } catch (const std::exception& error) {
      fail(error, 0);
    }
    if (cancelled) std::rethrow_exception(cancelled);
  }

  void change(Patience patience) {
    const Manifest& manifest = opened_.manifest();
    const bool trains = embeddings_ != nullptr;
    const bool whole =
        trains == manifest.embeddings.has_value() && members_.size() == manifest.tables.size();
    ChunkReader reader(opened_.data(), fetches_, staging_, patience);
    for (Target& target : targets_) {
      target.begin();
      for (const Fetch& fetch : target.fetches()) {
        target.apply(fetch, reader.next(), staging_);
        meter_.add(fetch.bytes());
      }
      target.finish(whole, trains);
    }
    targets_.clear();  // The calls below take the tables' turns themselves.

    if (!trains) return;
    embeddings_->drop_gradients(options_.stream);
    if (manifest.embeddings && !options_.merge) {
      embeddings_->set_seed(manifest.embeddings->seed, options_.stream);
    }
  }

  const Opened& opened_;
  EmbeddingCore* embeddings_;
  const LoadOptions& options_;
  Age age_;
  std::vector<Member> members_;
  std::vector<Target> targets_;
  Fetches fetches_;
  Meter meter_;
  Staging staging_;
};

}  // namespace

void restore(const Opened& opened, const Subject& subject, const LoadOptions& options, Age age) {
  Restore(opened, subject, options, age).run();
}

}  // namespace emberkv::detail::checkpoint
