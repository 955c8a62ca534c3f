#include <cstdio>
#include <cstdlib>
#include <exception>

#include "emberkv/checkpoint_options.h"
#include "emberkv/options.h"
#include "python/binding/binding.h"
#include "src/backend/cpu/thread_limit.h"

namespace emberkv::python {
namespace {

/// DeviceError is left to nanobind, which makes it a RuntimeError.
void translate(const std::exception_ptr& thrown, void* checkpoint_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CheckpointError& error) {
    if (error.error_number() == 0) {
      PyErr_SetObject(static_cast<PyObject*>(checkpoint_error), message_of(error).ptr());
    } else {  // OSError picks its subclass by the number.
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.error_number(), message_of(error)).ptr());
    }
  } catch (const InvalidArgument& error) {
    PyErr_SetObject(PyExc_ValueError, message_of(error).ptr());
  } catch (const OutOfMemory& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  }
}

/// An exception in one of Python's atexit handlers leaves the exit status at 0. This runs after all
/// of them, and after the interpreter has ended.
void fail_at_exit() {
  std::atexit([] {
    std::fflush(nullptr);
    std::_Exit(1);
  });
}

}  // namespace

NB_MODULE(_core, module) {
  // PyTorch's caches keep modules alive past the interpreter's end, which is no fault of the
  // user's.
  nb::set_leak_warnings(false);
  PyObject* checkpoint_error = PyErr_NewExceptionWithDoc(
      "emberkv.CheckpointError", "A file is damaged, or does not suit the table.", PyExc_OSError,
      nullptr);
  module.attr("CheckpointError") = nb::handle(checkpoint_error);
  nb::register_exception_translator(translate, checkpoint_error);
  module.def("gpu_count", gpu_count,
             "How many GPUs a table can use: zero without a driver, or in a build without CUDA.");
  module.def("check_gpus", check_gpus,
             "Raises RuntimeError, with the cause, if there are GPUs and a table can use none.");
  module.def("thread_limit", [] { return detail::thread_limit(); });
  module.attr("version") = EMBERKV_VERSION;
  module.attr("max_capacity") = kMaxCapacity;
  module.def("fail_at_exit", fail_at_exit);
  bind_allocator(module);
  bind_store(module);
  bind_options(module);
  bind_table(module);
  bind_embeddings(module);
  bind_checkpoint(module);
  bind_in_memory(module);
  bind_conversions(module);
  bind_parallel_save(module);
  bind_replay(module);
  bind_routing(module);
  bind_serving(module);
}

}  // namespace emberkv::python
