// Saving, loading and describing checkpoints.
//
// Paths arrive as std::filesystem::path, which takes any name that the system does. Progress
// callbacks are Python functions, so they are also where Ctrl-C cancels a call.
#include "emberkv/checkpoint.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <utility>
#include <variant>

#include "python/binding/binding.h"
#include "src/checkpoint/format/schema.h"
#include "src/checkpoint/job/locked_table.h"
#include "src/store/stored_entries.h"

namespace emberkv::python {
namespace {

namespace core = detail::checkpoint;
using detail::EmbeddingCore;
using detail::TableCore;
using Path = std::filesystem::path;

/// A struct's members, under the names that they have in a manifest.
struct Members {
  template <class Value>
  Members& operator()(const char* name, const Value& value) {
    dict[name] = value;
    return *this;
  }

  /// As in a manifest, a flag that is not set is left out.
  Members& operator()(const char* name, std::optional<bool>& flag) {
    return flag ? (*this)(name, *flag) : *this;
  }

  template <class Variant>
  static nb::dict of(Variant variant) {
    Members found;
    found("kind", core::names_of(variant).at(variant.index()));
    std::visit([&](auto& kind) { core::members(found, kind); }, variant);
    return found.dict;
  }

  nb::dict dict;
};

Members describe(const EmbeddingTable& settings, bool trains) {
  const Options& options = settings.options;
  Members members;
  members("dim", options.dim)("capacity", options.capacity)("max_capacity", options.max_capacity);
  members("policy", core::names_of(options.policy).at(static_cast<std::size_t>(options.policy)));
  members("hbm_budget",
          options.hbm_budget == kUnlimited ? std::nullopt : std::optional(options.hbm_budget));
  members("track_changes", options.track_changes)("hash_seed", options.hash_seed);
  members("lfu_half_life", options.lfu_half_life)("track_age", options.track_age);
  if (trains) {
    members("optimizer", Members::of(settings.optimizer));
    members("initializer", Members::of(settings.initializer));
    members("admit_after", settings.admit_after)("admission_counters", settings.admission_counters);
    members("padding_idx", settings.padding_id);
  }
  return members;
}

nb::dict describe(const CheckpointInfo& info) {
  Members members;
  members("version", info.version)("id", info.id)("parent", info.parent)("base", info.base);
  members("sequence", info.sequence)("metadata", info.metadata)("parts", info.parts);
  members("files", info.files)("bytes", info.bytes)("embeddings", nb::none());
  if (auto options = info.embeddings) {
    Members inner;
    core::members(inner, *options);
    members("embeddings", inner.dict);
  }
  nb::list tables;
  for (const TableInfo& table : info.tables) {
    Members own = describe(table.settings, info.embeddings.has_value());
    own("name", table.name)("dtype", table.dtype)("state_dim", table.state_dim);
    own("size", table.size)("entries", table.entries)("erased", table.erased);
    own("had_store", table.had_store);
    tables.append(own.dict);
  }
  return members("tables", tables).dict;
}

void bind_checkpoint_arguments(nb::module_& module) {
  nb::enum_<ShareBy>(module, "ShareBy")
      .value("hash", ShareBy::kHash)
      .value("remainder", ShareBy::kRemainder);
  nb::class_<Share>(module, "Share")
      .def(nb::init<std::uint32_t, std::uint32_t, ShareBy>())
      .def("has", [](const Share& share, const Keys& keys, const Dense<bool>& owned) {
        for (std::size_t i = 0; i < keys.size(); ++i) {
          owned.data()[i] = core::has(share, keys.data()[i]);
        }
      });

  nb::class_<core::Subject>(module, "Subject")
      .def(
          "__init__",
          [](core::Subject* subject, TableCore& table, const std::string& dtype) {
            new (subject) core::Subject{&table, dtype};
          },
          nb::keep_alive<1, 2>())
      .def(
          "__init__",
          [](core::Subject* subject, EmbeddingCore& tables, std::optional<std::size_t> only_table) {
            new (subject) core::Subject{nullptr, {}, &tables, only_table};
          },
          nb::arg("embeddings"), nb::arg("only_table") = nb::none(), nb::keep_alive<1, 2>());
  nb::class_<core::Location>(module, "Location").def(nb::new_([](const Path& path) {
    return core::Location{path};
  }));

  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(nb::new_([](const std::string& metadata, const std::vector<std::string>& names,
                       StreamHandle stream) {
        SaveOptions options{metadata, names};
        options.stream = stream_of(stream);
        return options;
      }))
      .def_rw("slices", &SaveOptions::slices);

  using namespace nb::literals;  // NOLINT(google-build-using-namespace)
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::new_([](Share share, bool merge, bool keep_highest, bool optimizer_state,
                       const std::optional<std::string>& table, const OnProgress& progress,
                       StreamHandle stream) {
             return LoadOptions{share, merge,    keep_highest,     optimizer_state,
                                table, progress, stream_of(stream)};
           }),
           "share"_a, "merge"_a, "keep_highest"_a, "optimizer_state"_a, "table"_a.none(),
           "progress"_a, "stream"_a)
      .def_ro("merge", &LoadOptions::merge)
      .def_ro("optimizer_state", &LoadOptions::optimizer_state)
      .def_ro("table", &LoadOptions::table);

  nb::class_<Overrides>(module, "Overrides")
      .def(nb::init<>())
      .def_rw("device", &Overrides::device)
      .def_rw("capacity", &Overrides::capacity)
      .def_rw("max_capacity", &Overrides::max_capacity)
      .def_rw("hbm_budget", &Overrides::hbm_budget)
      .def_rw("track_changes", &Overrides::track_changes)
      .def_rw("track_age", &Overrides::track_age)
      .def_rw("gpu", &Overrides::gpu)
      .def_rw("threads", &Overrides::threads)
      .def_rw("allocator", &Overrides::allocator)
      .def(
          "add_store",
          [](Overrides& overrides, std::shared_ptr<Store> store) {
            overrides.stores.push_back(std::move(store));
          },
          nb::arg().none());

  nb::class_<CheckpointInfo>(module, "CheckpointInfo")
      .def("as_dict", nb::overload_cast<const CheckpointInfo&>(describe));
}

void bind_saving(nb::module_& module) {
  nb::enum_<core::Kind>(module, "Kind")
      .value("full", core::Kind::kFull)
      .value("delta", core::Kind::kDelta);
  nb::class_<core::Job>(module, "Job")
      .def("done", &core::Job::done, WithoutGil())
      .def("wait", &core::Job::wait, WithoutGil());
  module.def("report_unheard_failures", &core::report_unheard_failures, WithoutGil());
  module.def(
      "save",
      [](const core::Subject& subject, const Path& path, core::Kind kind, SaveOptions options,
         const OnProgress& progress) {
        options.progress = progress;
        core::save(subject, {path}, kind, options);
      },
      WithoutGil());
  module.def(
      "start_save",
      [](const core::Subject& subject, const Path& path, core::Kind kind,
         const SaveOptions& options) {
        return freed_without_gil(core::start_save(subject, {path}, kind, options));
      },
      WithoutGil());
}

/// `make` takes the tables' settings, and returns Embeddings that the caller keeps alive.
CheckpointInfo load_embeddings(const Path& path, const nb::callable& make,
                               const LoadOptions& options, const Overrides& overrides) {
  const auto make_in_python = [&](const auto& tables, const auto& /*options*/) -> EmbeddingCore& {
    const nb::gil_scoped_acquire gil;
    nb::list settings;
    for (const EmbeddingTable& table : tables) {
      settings.append(describe(table, true)("store_origin", table.options.store_origin).dict);
    }
    return nb::cast<EmbeddingCore&>(make(settings));
  };
  const nb::gil_scoped_release released;
  return core::load_embeddings({path}, make_in_python, options, overrides);
}

/// The seed and the learning rates, of which Python keeps copies.
std::pair<std::uint64_t, std::vector<float>> seed_and_rates(EmbeddingCore& tables,
                                                            StreamHandle stream) {
  std::vector<float> rates;
  for (const core::LockedTable& table : core::lock_tables({nullptr, {}, &tables})) {
    rates.push_back(table.snapshots->read("load", stream_of(stream))->counters().lr);
  }
  return {tables.options().seed, rates};
}

/// For a change that a delta cannot tell.
void end_chain(EmbeddingCore& tables) {
  for (const core::LockedTable& table : core::lock_tables({nullptr, {}, &tables})) {
    table.lineage.forget("it has loaded a state_dict, or its optimizer's state was reset");
  }
}

void bind_loading(nb::module_& module) {
  module.def(
      "load_table",
      [](const Path& path, const LoadOptions& options, const Overrides& overrides) {
        CheckpointInfo info;
        auto table = core::load_table({path}, std::nullopt, options, overrides, &info);
        return std::pair(freed_without_gil<TableCore>(std::move(table)), info);
      },
      WithoutGil());
  module.def("load_embeddings", load_embeddings);
  module.def("end_chain", end_chain, WithoutGil());
  module.def("seed_and_rates", seed_and_rates, WithoutGil());
  module.def("load_into", &core::load_into, nb::arg("subject"), nb::arg("location"),
             nb::arg("options"), nb::arg("before_change") = nb::none(), WithoutGil());
  module.def("inspect", [](const Path& path) { return inspect(path); }, WithoutGil());
  module.def("inspect", &core::inspect, WithoutGil());
  module.def(
      "verify", [](const Path& path, const OnProgress& progress) { return verify(path, progress); },
      WithoutGil());
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  bind_checkpoint_arguments(module);
  bind_saving(module);
  bind_loading(module);
}

}  // namespace emberkv::python
