// The training step.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>

#include <memory>
#include <vector>

#include "python/binding/matrices.h"
#include "src/checkpoint/snapshot/snapshot.h"

namespace emberkv::python {
namespace {

using detail::EmbeddingCore;
using detail::TapeContents;
using Offsets = Dense<const std::int64_t>;
using Floats = Dense<const float>;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)

void make_feature(Feature* feature, std::size_t table, Pooling pooling, std::size_t bags,
                  const Keys& ids, const Offsets& offsets, const Floats& weights,
                  const ScoresIn& scores) {
  const Batch batch = batch_of(ids, scores);
  const bool include_end = offsets.is_valid() && offsets.size() > bags;
  new (feature) Feature{table, batch.keys,  batch.size,     pooling,     offsets.data(),
                        bags,  include_end, weights.data(), batch.scores};
}

InputViews flat_input(const Layout& layout, std::size_t features, std::size_t bags, const Keys& ids,
                      const Offsets& offsets, const Floats& weights, const ScoresIn& scores) {
  const Batch batch = batch_of(ids, scores);
  return {{},
          layout,
          {batch.keys, batch.size, features, bags, offsets.data(), weights.data(), batch.scores}};
}

void make_scaling(detail::Scaling* scaling, float factor, const Floats& times, const Floats& over,
                  const Floats& overflow) {
  new (scaling) detail::Scaling{factor, times.data(), over.data(), overflow.data()};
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
      .def("__init__", make_feature, "table"_a, "pooling"_a, "bags"_a, "ids"_a, "offsets"_a.none(),
           "weights"_a.none(), "scores"_a.none());
  nb::class_<Column>(module, "Column").def(nb::init<std::size_t, std::size_t, Pooling>());
  const nb::class_<Layout> layout(module, "Layout");
  nb::enum_<detail::Renewal>(module, "Renewal")
      .value("none", detail::Renewal::kNone)
      .value("frozen", detail::Renewal::kFrozen)
      .value("all", detail::Renewal::kAll);
  nb::class_<InputViews>(module, "Input")
      .def_rw("renewal", &InputViews::renewal)
      .def_static("listed", [](std::vector<Feature> all) { return InputViews{std::move(all)}; })
      .def_static("flat", flat_input, "layout"_a, "features"_a, "bags"_a, "ids"_a,
                  "offsets"_a.none(), "weights"_a.none(), "scores"_a.none());
  nb::class_<detail::Scaling>(module, "Scaling")
      .def("__init__", make_scaling, "factor"_a, "times"_a.none() = nb::none(),
           "over"_a.none() = nb::none(), "overflow"_a.none() = nb::none());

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

/// For the calls that take an input, its matrices, a tape and a stream.
template <auto kCall>
auto call_with_tape(EmbeddingCore& core, const InputViews& input, const Arrays& matrices,
                    const Bytes& tape, StreamHandle stream) {
  return (core.*kCall)(input, MatrixViews(matrices), tape_of(tape), stream_of(stream));
}

/// For the calls that take plain arguments, and then a stream.
template <auto kCall, class... Arguments>
auto call_on_stream(EmbeddingCore& core, const Arguments&... arguments, StreamHandle stream) {
  return (core.*kCall)(arguments..., stream_of(stream));
}

void bind_calls_on_features(nb::class_<EmbeddingCore>& embeddings) {
  embeddings.def("layout", &EmbeddingCore::layout, WithoutGil())
      .def("read", call_with_tape<&EmbeddingCore::read>, WithoutGil())
      .def("forward", call_with_tape<&EmbeddingCore::forward>, WithoutGil())
      .def("backward", call_with_tape<&EmbeddingCore::backward>, WithoutGil())
      .def("prefetch", &call_on_stream<&EmbeddingCore::prefetch, InputViews>, WithoutGil())
      .def(
          "lookup",
          [](EmbeddingCore& core, const InputViews& input, const Arrays& outputs,
             StreamHandle stream) { core.lookup(input, MatrixViews(outputs), stream_of(stream)); },
          WithoutGil())
      .def(
          "keep",
          [](EmbeddingCore& core, const InputViews& input, const Arrays& gradients,
             const Bytes& tape, bool uses, detail::Receipt receipt, StreamHandle stream) {
            core.keep(input, MatrixViews(gradients), tape_of(tape), uses, receipt,
                      stream_of(stream));
          },
          WithoutGil())
      .def(
          "weight_gradients",
          [](EmbeddingCore& core, const InputViews& input, const Arrays& gradients,
             const Bytes& tape, const Dense<float>& out, StreamHandle stream) {
            core.weight_gradients(input, MatrixViews(gradients), tape_of(tape), out.data(),
                                  stream_of(stream));
          },
          WithoutGil());
}

void bind_calls_on_backlog(nb::class_<EmbeddingCore>& embeddings) {
  using detail::Scaling;
  embeddings.def("drop_gradients", &call_on_stream<&EmbeddingCore::drop_gradients>, WithoutGil())
      .def("swap_backlog", &call_on_stream<&EmbeddingCore::swap_backlog>, WithoutGil())
      .def(
          "apply",
          [](EmbeddingCore& core, const Scaling& scaling, float lr, const Floats& lr_on_device,
             StreamHandle stream) {
            core.apply(scaling, {lr, lr_on_device.data()}, stream_of(stream));
          },
          "scaling"_a, "lr"_a, "lr_on_device"_a.none(), "stream"_a, WithoutGil())
      .def(
          "gradient_norms",
          [](EmbeddingCore& core, const Scaling& scaling, const Dense<float>& norms,
             StreamHandle stream) {
            core.gradient_norms(scaling, norms.data(), norms.size(), stream_of(stream));
          },
          WithoutGil())
      .def(
          "count_kept",
          [](EmbeddingCore& core, StreamHandle stream) {
            std::vector<std::pair<std::size_t, std::size_t>> counts;
            for (const auto [table, count] : core.count_kept(stream_of(stream))) {
              counts.emplace_back(table, count);
            }
            return counts;
          },
          WithoutGil())
      .def(
          "fold",
          [](EmbeddingCore& core, const Scaling& scaling, const Dense<Key>& ids, const Arrays& sums,
             const Bytes& tape, StreamHandle stream) {
            core.fold(scaling, ids.data(), MatrixViews(sums), tape_of(tape), stream_of(stream));
          },
          WithoutGil());
}

void bind_calls_on_tables(nb::class_<EmbeddingCore>& embeddings) {
  using Core = EmbeddingCore;
  using Table = std::size_t;
  embeddings.def("check", &call_on_stream<&Core::check>, WithoutGil())
      .def("set_lr", &call_on_stream<&Core::set_lr, Table, float>, WithoutGil())
      .def("set_optimizer", &call_on_stream<&Core::set_optimizer, Table, Optimizer>, WithoutGil())
      .def("reset_optimizer", &call_on_stream<&Core::reset_optimizer, Table, Optimizer>,
           WithoutGil())
      .def("progress", &call_on_stream<&Core::progress, Table>, WithoutGil())
      .def("restore_progress", &call_on_stream<&Core::restore_progress, Table, Progress>,
           WithoutGil())
      .def("set_table_seed", &call_on_stream<&Core::set_table_seed, Table, std::uint64_t>,
           WithoutGil())
      .def("check_when_idle", &Core::check_when_idle, WithoutGil())
      .def("state_dim", &Core::state_dim, WithoutGil())
      .def(
          "set_role",
          [](Core& core, Table table, bool follows_rate, bool frozen, StreamHandle stream) {
            core.set_role(table, {follows_rate, frozen}, stream_of(stream));
          },
          WithoutGil())
      .def(
          "admission_counters",
          [](const Core& core, Table table) { return core.training(table).admission_counters; },
          WithoutGil())
      .def(
          "restore_state",
          [](Core& core, Table table, const Keys& keys, const ScoresIn& scores, const Floats& state,
             StreamHandle stream) {
            core.restore_state(table, batch_of(keys, scores), state.data(), stream_of(stream));
          },
          WithoutGil())
      .def(
          "table",
          [](const Core& core, Table table, ElementType type) {
            return freed_without_gil(core.table(table, type));
          },
          WithoutGil());
}

}  // namespace

void bind_embeddings(nb::module_& module) {
  bind_arguments(module);
  module.def(
      "tape_bytes",
      [](std::size_t ids, bool factors, bool scores, bool uses, bool runs) {
        return EmbeddingCore::tape_bytes(ids, 1, TapeContents{factors, scores, uses, runs});
      },
      "ids"_a, "factors"_a, "scores"_a, "uses"_a, "runs"_a);
  module.def("state_dim", EmbeddingCore::state_dim_of);
  module.def("make_embeddings", make_embeddings, WithoutGil());

  nb::class_<EmbeddingCore> embeddings(module, "Embeddings");
  bind_calls_on_features(embeddings);
  bind_calls_on_backlog(embeddings);
  bind_calls_on_tables(embeddings);
}

}  // namespace emberkv::python
