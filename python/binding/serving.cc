// Replicas, publishers, and what freezing a module needs to know.
#include "emberkv/serving.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "python/binding/matrices.h"
#include "src/checkpoint/job/publication.h"
#include "src/embedding/trainer/initializer.h"
#include "src/serving/serving_core.h"

namespace emberkv::python {
namespace {

using detail::checkpoint::Publication;
using Path = std::filesystem::path;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)

std::shared_ptr<ServingTables> load_replica(const Path& path, RowType row_type,
                                            bool zeros_for_unseen,
                                            const std::optional<std::string>& table,
                                            std::size_t capacity, const Overrides& place) {
  const ServingOptions options{
      row_type,  zeros_for_unseen, table,          capacity, place.device.value_or(Device::kCpu),
      place.gpu, place.threads,    place.allocator};
  return freed_without_gil(std::make_shared<ServingTables>(path, options));
}

void bind_replica(nb::module_& module) {
  module.def("load_replica", load_replica, "path"_a, "row_type"_a, "zeros_for_unseen"_a,
             "table"_a.none(), "capacity"_a, "place"_a, WithoutGil());
  nb::class_<ServingTables>(module, "Replica")
      .def("layout", &ServingTables::layout, WithoutGil())
      .def(
          "lookup",
          [](const ServingTables& tables, const InputViews& input, const Arrays& outputs,
             StreamHandle stream) {
            tables.core().lookup(input, MatrixViews(outputs), stream_of(stream));
          },
          WithoutGil())
      .def(
          "update",
          [](ServingTables& tables, const Path& path, StreamHandle stream,
             const std::function<void(CheckpointInfo)>& check) {
            return tables.update(path, stream_of(stream), std::cref(check));
          },
          WithoutGil())
      .def(
          "check_when_idle", [](const ServingTables& tables) { tables.core().check_when_idle(); },
          WithoutGil())
      .def("info", &ServingTables::info, WithoutGil())
      .def("size", &ServingTables::size, WithoutGil())
      .def("memory_bytes", &ServingTables::memory_bytes);
}

void bind_feeds(nb::module_& module) {
  nb::class_<Publication>(module, "Publication")
      .def(nb::init<detail::EmbeddingCore&>(), nb::keep_alive<1, 2>())
      .def("subject", &Publication::subject, nb::keep_alive<0, 1>())
      .def("next_in", [](Publication& publication, const Path& feed) {
        const auto [path, kind] = publication.next_in(feed);
        return std::pair(Path(path), kind);
      });
  module.def("list_feed", [](const Path& feed) {
    std::vector<std::string> names;
    for (const auto& entry : list_feed(detail::checkpoint::Folder({feed}))) {
      names.push_back(entry.name());
    }
    return names;
  });
  module.def("newest_chain", [](const Path& feed) {
    std::vector<Path> paths;
    for (const auto& link : detail::checkpoint::checkpoints_after("", {feed})) {
      paths.emplace_back(link.path);
    }
    return paths;
  });
  module.def(
      "compact",
      [](const std::vector<Path>& chain, const Path& path, const OnProgress& progress) {
        return compact({chain.begin(), chain.end()}, path, progress);
      },
      WithoutGil());
}

void bind_freezing(nb::module_& module) {
  module.def("table_seed", &detail::EmbeddingCore::table_seed);
  module.def("initial_values", [](const Initializer& initializer) {
    const auto v =
        std::visit([](const auto& own) { return detail::InitialValues(own); }, initializer);
    return std::array{v.from, v.to, v.low, v.high, v.mean, v.deviation};
  });
  module.def("encoded_bytes", [](RowType type, std::size_t dim) {
    return detail::RowEncoding(type, ElementType::kFloat32, dim).bytes;
  });
  module.def(
      "encode_rows",
      [](RowType type, const Dense<const float, nb::ndim<2>, nb::device::cpu>& rows,
         const Dense<std::uint8_t, nb::device::cpu>& encoded) {
        return detail::RowEncoding(type, ElementType::kFloat32, rows.shape(1))
            .encode(reinterpret_cast<const std::byte*>(rows.data()), rows.shape(0),
                    reinterpret_cast<std::byte*>(encoded.data()));
      },
      WithoutGil());
}

}  // namespace

void bind_serving(nb::module_& module) {
  nb::enum_<RowType>(module, "RowType")
      .value("saved", RowType::kSaved)
      .value("float32", RowType::kFloat32)
      .value("float16", RowType::kFloat16)
      .value("bfloat16", RowType::kBFloat16)
      .value("int8", RowType::kInt8)
      .value("int4", RowType::kInt4);
  bind_replica(module);
  bind_feeds(module);
  bind_freezing(module);
}

}  // namespace emberkv::python
