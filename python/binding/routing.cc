// A sharded step: the requester's side and the owner's. See src/routing/router.h.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "python/binding/matrices.h"
#include "src/batch/share_hash.h"
#include "src/routing/router.h"

namespace emberkv::python {
namespace {

using detail::Route;
using detail::RouteFor;
using detail::Router;
using Pair = std::pair<std::int64_t, std::int64_t>;

std::byte* block_of(const Bytes& memory) { return reinterpret_cast<std::byte*>(memory.data()); }

void bind_ids(nb::class_<Route>& routes) {
  routes.def("tables", &Route::tables)
      .def("safe_room",
           [](const Route& route) { return Pair{route.safe_room().ids, route.safe_room().pieces}; })
      .def("plan_bytes", &Route::plan_bytes)
      .def("unpack_bytes", &Route::unpack_bytes)
      .def(
          "plan",
          [](Route& route, const Bytes& memory, RouteFor purpose, StreamHandle stream) {
            route.plan(block_of(memory), purpose, stream_of(stream));
          },
          WithoutGil())
      .def(
          "pack",
          [](Route& route, Pair room, Pair terms, const Dense<std::int64_t>& messages,
             StreamHandle stream) {
            route.pack({room.first, room.second}, {terms.first, terms.second}, messages.data(),
                       stream_of(stream));
          },
          WithoutGil())
      .def(
          "unpack",
          [](Route& route, const Dense<const std::int64_t>& messages, const Layout& layout,
             const Dense<std::int64_t>& memory, StreamHandle stream) {
            auto* block = reinterpret_cast<std::byte*>(memory.data());
            const detail::Input input =
                route.unpack(messages.data(), layout, block, stream_of(stream));
            return InputViews{{}, input.layout, input.batch, input.scatter};
          },
          WithoutGil());
}

void bind_rows(nb::class_<Route>& routes) {
  routes
      .def(
          "spread",
          [](Route& route, const Arrays& rows, const Arrays& outputs, StreamHandle stream) {
            route.spread(MatrixViews(rows), MatrixViews(outputs), stream_of(stream));
          },
          WithoutGil())
      .def(
          "collect",
          [](Route& route, const Arrays& gradients, float scale, const Arrays& sums,
             StreamHandle stream) {
            route.collect(MatrixViews(gradients), scale, MatrixViews(sums), stream_of(stream));
          },
          WithoutGil())
      .def(
          "weight_gradients",
          [](Route& route, const Arrays& gradients, const Dense<float>& out, StreamHandle stream) {
            route.weight_gradients(MatrixViews(gradients), out.data(), stream_of(stream));
          },
          WithoutGil());
}

}  // namespace

void bind_routing(nb::module_& module) {
  module.def("capacity_of_share", detail::capacity_of_share);
  nb::enum_<RouteFor>(module, "RouteFor")
      .value("rows", RouteFor::kRows)
      .value("gradients", RouteFor::kGradients)
      .value("uses", RouteFor::kUses);
  nb::class_<Route> routes(module, "Route");
  bind_ids(routes);
  bind_rows(routes);
  nb::class_<Router>(module, "Router")
      .def(nb::init<const detail::EmbeddingCore&, std::uint32_t>(), nb::keep_alive<1, 2>())
      .def_ro_static("HEADER_WORDS", &detail::MessageFormat::kHeaderWords)
      .def("order", &Router::order)
      .def("message_words",
           [](const Router& router, Pair room) {
             return router.format({room.first, room.second}).words();
           })
      .def(
          "route",
          [](const Router& router, const InputViews& input) { return router.route(input); },
          nb::keep_alive<0, 1>());
}

}  // namespace emberkv::python
