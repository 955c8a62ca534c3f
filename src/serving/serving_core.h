// A replica's tables on either backend. They know of no file.
#pragma once

#include <memory>
#include <vector>

#include "emberkv/detail/embedding_core.h"
#include "src/serving/quantized.h"

namespace emberkv::detail {

/// Keys on the host. The first `erased` leave the table, and the others each have an encoded row.
/// Of a repeated key, the last counts.
struct Changes {
  const Key* keys;
  std::size_t size;
  std::size_t erased;
  const std::byte* rows;
};

/// Nothing that it does shows before commit(). There must be only one at a time.
class ServingUpdate {
 public:
  virtual ~ServingUpdate() = default;

  /// Begins the table anew, without keys.
  virtual void replace(std::size_t table, std::size_t capacity) = 0;

  /// Call it at most once for a table that is not being replaced.
  virtual void change(std::size_t table, const Changes& changes) = 0;

  /// What ids without a row read. It takes the initializer, the padding and the element type.
  virtual void set_unseen(std::size_t table, const EmbeddingTable& settings,
                          std::uint64_t seed) = 0;

  /// Takes no memory, and waits.
  virtual void commit(Stream stream) = 0;
};

class ServingCore {
 public:
  /// The tables' element types are those that were saved. They have no keys, nor room for any.
  static std::unique_ptr<ServingCore> make(std::vector<EmbeddingTable> tables,
                                           const ServingOptions& options);
  virtual ~ServingCore() = default;

  virtual Layout layout(const std::vector<Column>& columns) = 0;
  virtual void lookup(const Input& input, const Matrices& outputs, Stream stream) = 0;
  virtual void check(Stream stream) = 0;
  virtual void check_when_idle() = 0;

  virtual std::unique_ptr<ServingUpdate> begin_update() = 0;

  virtual const RowEncoding& encoding(std::size_t table) const = 0;
  virtual std::size_t size(std::size_t table) = 0;
  virtual std::size_t memory_bytes() const = 0;
};

}  // namespace emberkv::detail
