// The structs that describe a table. The Python package gives them their names and defaults.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>

#include "emberkv/embedding_options.h"
#include "python/binding/binding.h"
#include "src/store/stored_entries.h"

namespace emberkv::python {
namespace {

void bind_table_options(nb::module_& module) {
  nb::enum_<Policy>(module, "Policy")
      .value("lru", Policy::kLru)
      .value("lfu", Policy::kLfu)
      .value("epoch_lru", Policy::kEpochLru)
      .value("epoch_lfu", Policy::kEpochLfu)
      .value("custom", Policy::kCustom)
      .value("no_eviction", Policy::kNoEviction);
  nb::enum_<Device>(module, "Device").value("cpu", Device::kCpu).value("cuda", Device::kGpu);
  nb::enum_<ElementType>(module, "ElementType")
      .value("opaque", ElementType::kOpaque)
      .value("float16", ElementType::kFloat16)
      .value("bfloat16", ElementType::kBFloat16)
      .value("float32", ElementType::kFloat32)
      .value("float64", ElementType::kFloat64)
      .value("int8", ElementType::kInt8)
      .value("int32", ElementType::kInt32)
      .value("int64", ElementType::kInt64);
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("capacity", &Options::capacity)
      .def_rw("max_capacity", &Options::max_capacity)
      .def_rw("dim", &Options::dim)
      .def_rw("policy", &Options::policy)
      .def_rw("lfu_half_life", &Options::lfu_half_life)
      .def_rw("device", &Options::device)
      .def_rw("gpu", &Options::gpu)
      .def_rw("threads", &Options::threads)
      .def_rw("track_changes", &Options::track_changes)
      .def_rw("track_age", &Options::track_age)
      .def_rw("hbm_budget", &Options::hbm_budget)
      .def_rw("hash_seed", &Options::hash_seed)
      .def_rw("allocator", &Options::allocator)
      .def_rw("store", &Options::store)
      .def_rw("store_origin", &Options::store_origin)
      .def_prop_ro("has_store", [](const Options& options) { return options.store != nullptr; });
}

void bind_training_options(nb::module_& module) {
  nb::class_<Uniform>(module, "Uniform").def(nb::init<float, float>());
  nb::class_<Normal>(module, "Normal").def(nb::init<float, float>());
  nb::class_<TruncatedNormal>(module, "TruncatedNormal")
      .def(nb::init<float, float, float, float>());
  nb::class_<Constant>(module, "Constant").def(nb::init<float>());

  nb::class_<Sgd>(module, "Sgd").def(nb::init<float, float>());
  nb::class_<Adagrad>(module, "Adagrad").def(nb::init<float, float, float, float>());
  nb::class_<RowwiseAdagrad>(module, "RowwiseAdagrad").def(nb::init<Adagrad>());
  nb::class_<Adam>(module, "Adam").def(nb::init<float, double, double, float, float, bool>());
  nb::class_<AdamW>(module, "AdamW").def(nb::init<Adam>());
  nb::class_<Ftrl>(module, "Ftrl").def(nb::init<float, float, float, float, float>());

  nb::class_<EmbeddingTable>(module, "EmbeddingTable")
      .def(nb::init<Options, ElementType, Initializer, Optimizer, std::size_t, std::size_t,
                    std::optional<Key>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<EmbeddingOptions>(module, "EmbeddingOptions")
      .def(nb::init<std::uint64_t, bool, bool>());
}

}  // namespace

void bind_options(nb::module_& module) {
  bind_table_options(module);
  bind_training_options(module);
}

}  // namespace emberkv::python
