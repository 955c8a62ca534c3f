// The compiled embedding tables. Use Embeddings instead: nothing here is stable.
#pragma once

#include <memory>
#include <vector>

#include "emberkv/embedding_arguments.h"
#include "emberkv/embedding_options.h"
#include "emberkv/table_core.h"

namespace emberkv::detail {

struct Training;

class EmbeddingCore {
 public:
  static std::unique_ptr<EmbeddingCore> make(const std::vector<EmbeddingTable>& tables,
                                             const EmbeddingOptions& options);
  static std::size_t tape_bytes(std::size_t ids);
  virtual ~EmbeddingCore() = default;

  virtual void lookup(const std::vector<Feature>& features, const Outputs& outputs,
                      Stream stream) = 0;
  virtual void forward(const std::vector<Feature>& features, const Outputs& outputs, Tape tape,
                       Stream stream) = 0;
  virtual void backward(const std::vector<Feature>& features, const Gradients& gradients, Tape tape,
                        Stream stream) = 0;
  virtual void prefetch(const std::vector<Feature>& features, Stream stream) = 0;
  virtual void step(const float* scale, Stream stream) = 0;
  virtual void drop_gradients(Stream stream) = 0;
  virtual void set_lr(std::size_t table, float lr, Stream stream) = 0;

  virtual void set_seed(std::uint64_t seed, Stream stream) = 0;
  virtual std::size_t state_dim(std::size_t table) const = 0;
  virtual void find_state(std::size_t table, const Batch& batch, float* state, Stream stream) = 0;
  virtual void restore_state(std::size_t table, const Batch& batch, const float* state,
                             Stream stream) = 0;
  virtual Progress progress(std::size_t table, Stream stream) = 0;
  virtual void restore_progress(std::size_t table, const Progress& progress, Stream stream) = 0;

  /// As they were made, except that the seed follows set_seed().
  virtual const std::vector<EmbeddingTable>& tables() const = 0;
  virtual EmbeddingOptions options() const = 0;
  virtual Training training(std::size_t table) const = 0;

  /// Throws unless the table has elements of that type.
  virtual std::shared_ptr<TableCore> table(std::size_t table, ElementType type) const = 0;
};

}  // namespace emberkv::detail
