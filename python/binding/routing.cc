// A sharded step: the asker's side and the owner's. See src/routing/router.h.
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "emberkv/embedding_core.h"
#include "python/binding/matrices.h"
#include "src/routing/router.h"

namespace emberkv::python {
namespace {

using detail::EmbeddingCore;
using detail::Outbox;
using detail::Requests;
using detail::Route;
using detail::RoutedTable;
using detail::Router;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)

void bind_route(nb::module_& module) {
  nb::class_<Route>(module, "Route")
      .def("bytes", &Route::bytes)
      .def(
          "plan",
          [](Route& route, const Bytes& memory, const Dense<std::int64_t>& counts,
             const Dense<Key>& ids, const ScoresOut& scores, std::int64_t note,
             StreamHandle stream) {
            route.plan(reinterpret_cast<std::byte*>(memory.data()),
                       {counts.data(), ids.data(), reinterpret_cast<Score*>(scores.data()), note},
                       stream_of(stream));
          },
          "memory"_a, "counts"_a, "ids"_a, "scores"_a.none(), "note"_a, "stream"_a, WithoutGil())
      .def(
          "spread",
          [](Route& route, const Dense<const float>& rows, const Matrices<float>& outputs,
             bool pools, StreamHandle stream) {
            route.spread(rows.data(), matrices_of(outputs), pools, stream_of(stream));
          },
          WithoutGil())
      .def(
          "collect",
          [](Route& route, const Matrices<const float>& gradients, float scale,
             const Dense<float>& sums, StreamHandle stream) {
            route.collect(matrices_of(gradients), scale, sums.data(), stream_of(stream));
          },
          WithoutGil());
}

void bind_requests(nb::module_& module) {
  nb::class_<Requests>(module, "Requests")
      .def_ro("features", &Requests::features)
      .def(
          "lookup",
          [](const Requests& requests, EmbeddingCore& core, const Dense<float>& rows,
             StreamHandle stream) {
            core.lookup(requests.features, requests.matrices(rows.data()), stream_of(stream));
          },
          WithoutGil())
      .def(
          "forward",
          [](const Requests& requests, EmbeddingCore& core, const Dense<float>& rows,
             const Bytes& tape, StreamHandle stream) {
            core.forward(requests.features, requests.matrices(rows.data()), tape_of(tape),
                         stream_of(stream));
          },
          WithoutGil())
      .def(
          "backward",
          [](const Requests& requests, EmbeddingCore& core, const Dense<const float>& gradients,
             const Bytes& tape, StreamHandle stream) {
            core.backward(requests.features, requests.matrices(gradients.data()), tape_of(tape),
                          stream_of(stream));
          },
          WithoutGil());
}

}  // namespace

void bind_routing(nb::module_& module) {
  bind_route(module);
  bind_requests(module);
  nb::class_<RoutedTable>(module, "RoutedTable").def(nb::init<std::uint32_t, bool, bool>());
  nb::class_<Router>(module, "Router")
      .def(nb::init<std::vector<RoutedTable>, std::uint32_t>())
      .def_ro_static("HEADER", &Outbox::kHeader)
      .def("route", &Router::route, nb::keep_alive<0, 1>())
      .def(
          "requests",
          [](const Router& router, const Dense<const std::int64_t, nb::device::cpu>& counts,
             const Keys& ids, const ScoresIn& scores) {
            const Batch batch = batch_of(ids, scores);
            return router.requests(counts.data(), batch.keys, batch.scores);
          },
          "counts"_a, "ids"_a, "scores"_a.none());
}

}  // namespace emberkv::python
