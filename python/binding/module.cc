#include <exception>

#include "emberkv/errors.h"
#include "emberkv/options.h"
#include "python/binding/binding.h"

namespace emberkv::python {
namespace {

/// DeviceError is left to nanobind, which makes it a RuntimeError.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InvalidArgument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const OutOfMemory& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  // PyTorch's caches keep modules alive past the interpreter's end, which is no fault of the
  // user's.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("gpu_count", gpu_count,
             "How many GPUs a table can use: zero without a driver, or in a build without CUDA.");
  bind_allocator(module);
  bind_options(module);
  bind_table(module);
  bind_embeddings(module);
}

}  // namespace emberkv::python
