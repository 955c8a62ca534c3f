// Checkpoints of the compiled tables. Use checkpoint.h instead: nothing here is stable.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "emberkv/checkpoint_options.h"
#include "emberkv/detail/embedding_core.h"

namespace emberkv::detail::checkpoint {

/// An element, and its name if that says more than its ElementType: "uint8", say.
struct Dtype {
  Element element;
  std::string name = {};
};

template <class Value>
Dtype dtype_of() {
  Dtype dtype{{sizeof(Value), alignof(Value), kElementType<Value>}};
  if (std::is_same_v<Value, bool>) {
    dtype.name = "bool";
  } else if (std::is_integral_v<Value>) {
    dtype.name = (std::is_signed_v<Value> ? "int" : "uint") + std::to_string(8 * sizeof(Value));
  }
  return dtype;
}

class Publication;

/// What is saved or loaded: one of the two pointers is set.
struct Subject {
  TableCore* table = nullptr;
  std::string dtype = {};  // The table's Dtype::name.
  EmbeddingCore* embeddings = nullptr;
  std::optional<std::size_t> only_table = {};  // Of the embeddings.
  Publication* publication = nullptr;          // Of the embeddings, for a save.
};

class FileSystem;

struct Location {
  std::string path;
  FileSystem* files = nullptr;  // Null means the machine's own.
};

enum class Kind { kFull, kDelta };

/// The thread of a background save. The table shares it, and the last owner waits for it.
class Job {
 public:
  virtual ~Job() = default;
  virtual bool done() const = 0;
  virtual void wait() = 0;
};

void save(const Subject& subject, const Location& to, Kind kind, const SaveOptions& options);
std::shared_ptr<Job> start_save(const Subject& subject, const Location& to, Kind kind,
                                const SaveOptions& options);

/// `before_change` runs once all is verified and reserved. If it throws, no table has changed.
CheckpointInfo load_into(const Subject& subject, const Location& from, const LoadOptions& options,
                         const std::function<void()>& before_change = nullptr);

/// Without a `dtype`, the table gets the saved one.
std::unique_ptr<TableCore> load_table(const Location& from, const std::optional<Dtype>& dtype,
                                      const LoadOptions& options, const Overrides& overrides,
                                      CheckpointInfo* info = nullptr);

/// Called once. The caller owns the result, and must drop it if the load throws.
using MakeEmbeddings =
    std::function<EmbeddingCore&(const std::vector<EmbeddingTable>&, const EmbeddingOptions&)>;

CheckpointInfo load_embeddings(const Location& from, const MakeEmbeddings& make,
                               const LoadOptions& options, const Overrides& overrides);

CheckpointInfo inspect(const Location& location);
CheckpointInfo verify(const Location& location, const OnProgress& progress);

}  // namespace emberkv::detail::checkpoint
