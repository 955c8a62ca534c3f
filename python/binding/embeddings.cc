// The training step.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <vector>

#include "emberkv/embedding_core.h"
#include "python/binding/matrices.h"

namespace emberkv::python {
namespace {

using detail::EmbeddingCore;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)

/// The caller keeps the arrays alive for as long as the Feature.
void make_feature(Feature* feature, std::size_t table, Pooling pooling, bool offsets_include_end,
                  const Keys& ids, const Dense<const std::int64_t>& offsets,
                  const Dense<const float>& weights, const ScoresIn& scores) {
  const Batch batch = batch_of(ids, scores);
  const std::size_t bags = offsets.is_valid() ? offsets.size() - (offsets_include_end ? 1 : 0) : 0;
  new (feature) Feature{table, batch.keys,          batch.size,     pooling,     offsets.data(),
                        bags,  offsets_include_end, weights.data(), batch.scores};
}

std::shared_ptr<EmbeddingCore> make_embeddings(const std::vector<EmbeddingTable>& tables,
                                               const EmbeddingOptions& options) {
  return freed_without_gil<EmbeddingCore>(EmbeddingCore::make(tables, options));
}

void bind_arguments(nb::module_& module) {
  nb::enum_<Pooling>(module, "Pooling")
      .value("none", Pooling::kNone)
      .value("sum", Pooling::kSum)
      .value("mean", Pooling::kMean);

  nb::class_<Feature>(module, "Feature")
      .def("__init__", make_feature, "table"_a, "pooling"_a, "offsets_include_end"_a, "ids"_a,
           "offsets"_a.none(), "weights"_a.none(), "scores"_a.none());

  using Counts = Dense<const std::uint16_t, nb::device::cpu>;
  nb::class_<Progress>(module, "Progress")
      .def(nb::init<>())
      .def_rw("steps", &Progress::steps)
      .def_rw("clock", &Progress::clock)
      .def_rw("uses_since_decay", &Progress::uses_since_decay)
      .def_rw("epoch", &Progress::epoch)
      .def_rw("counted_since_halving", &Progress::counted_since_halving)
      .def_prop_rw(
          "admission_counts",
          [](Progress& progress) {
            auto& counts = progress.admission_counts;
            return nb::ndarray<nb::numpy, std::uint16_t>(counts.data(), {counts.size()});
          },
          [](Progress& progress, const Counts& counts) {
            progress.admission_counts.assign(counts.data(), counts.data() + counts.size());
          });
}

}  // namespace

void bind_embeddings(nb::module_& module) {
  bind_arguments(module);
  module.def("tape_bytes", EmbeddingCore::tape_bytes);
  module.def("make_embeddings", make_embeddings, WithoutGil());

  using Features = std::vector<Feature>;
  nb::class_<EmbeddingCore>(module, "Embeddings")
      .def(
          "lookup",
          [](EmbeddingCore& core, const Features& features, const Matrices<float>& outputs,
             StreamHandle stream) {
            core.lookup(features, matrices_of(outputs), stream_of(stream));
          },
          WithoutGil())
      .def(
          "forward",
          [](EmbeddingCore& core, const Features& features, const Matrices<float>& outputs,
             const Bytes& tape, StreamHandle stream) {
            core.forward(features, matrices_of(outputs), tape_of(tape), stream_of(stream));
          },
          WithoutGil())
      .def(
          "backward",
          [](EmbeddingCore& core, const Features& features, const Matrices<const float>& gradients,
             const Bytes& tape, StreamHandle stream) {
            core.backward(features, matrices_of(gradients), tape_of(tape), stream_of(stream));
          },
          WithoutGil())
      .def(
          "prefetch",
          [](EmbeddingCore& core, const Features& features, StreamHandle stream) {
            core.prefetch(features, stream_of(stream));
          },
          WithoutGil())
      .def(
          "step",
          [](EmbeddingCore& core, const Dense<const float>& scale, StreamHandle stream) {
            core.step(scale.data(), stream_of(stream));
          },
          WithoutGil())
      .def(
          "drop_gradients",
          [](EmbeddingCore& core, StreamHandle stream) { core.drop_gradients(stream_of(stream)); },
          WithoutGil())
      .def(
          "set_lr",
          [](EmbeddingCore& core, std::size_t table, float lr, StreamHandle stream) {
            core.set_lr(table, lr, stream_of(stream));
          },
          WithoutGil())
      .def(
          "set_seed",
          [](EmbeddingCore& core, std::uint64_t seed, StreamHandle stream) {
            core.set_seed(seed, stream_of(stream));
          },
          WithoutGil())
      .def(
          "find_state",
          [](EmbeddingCore& core, std::size_t table, const Keys& keys, const Dense<float>& state,
             StreamHandle stream) {
            core.find_state(table, batch_of(keys), state.data(), stream_of(stream));
          },
          WithoutGil())
      .def(
          "restore_state",
          [](EmbeddingCore& core, std::size_t table, const Keys& keys, const ScoresIn& scores,
             const Dense<const float>& state, StreamHandle stream) {
            core.restore_state(table, batch_of(keys, scores), state.data(), stream_of(stream));
          },
          WithoutGil())
      .def(
          "progress",
          [](EmbeddingCore& core, std::size_t table, StreamHandle stream) {
            return core.progress(table, stream_of(stream));
          },
          WithoutGil())
      .def(
          "restore_progress",
          [](EmbeddingCore& core, std::size_t table, const Progress& progress,
             StreamHandle stream) { core.restore_progress(table, progress, stream_of(stream)); },
          WithoutGil())
      .def("state_dim", &EmbeddingCore::state_dim, WithoutGil())
      .def(
          "table",
          [](const EmbeddingCore& core, std::size_t table, ElementType type) {
            return freed_without_gil(core.table(table, type));
          },
          WithoutGil());
}

}  // namespace emberkv::python
