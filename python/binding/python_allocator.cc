// Lets Python supply a table's GPU memory, so that it can come from PyTorch without linking it.
#include <nanobind/stl/function.h>
#include <nanobind/stl/shared_ptr.h>

#include <functional>
#include <memory>
#include <utility>

#include "emberkv/allocator.h"
#include "emberkv/errors.h"
#include "python/binding/binding.h"

namespace emberkv::python {
namespace {

using Address = std::uintptr_t;
using Allocate = std::function<Address(std::size_t bytes, StreamHandle)>;
using Deallocate = std::function<void(Address, StreamHandle)>;

class PythonAllocator final : public Allocator {
 public:
  PythonAllocator(Allocate allocate, Deallocate deallocate)
      : allocate_(std::move(allocate)), deallocate_(std::move(deallocate)) {}

  void* allocate(MemoryKind kind, std::size_t bytes, Stream stream) override {
    if (kind != MemoryKind::kDevice) return host_->allocate(kind, bytes, stream);
    const nb::gil_scoped_acquire gil;
    try {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return reinterpret_cast<void*>(allocate_(bytes, reinterpret_cast<StreamHandle>(stream)));
    } catch (const nb::python_error& error) {
      throw OutOfMemory(nb::str(error.value()).c_str());
    }
  }

  void deallocate(MemoryKind kind, void* memory, std::size_t bytes,
                  Stream stream) noexcept override {
    if (kind != MemoryKind::kDevice) return host_->deallocate(kind, memory, bytes, stream);
    if (Py_IsInitialized() == 0) return;  // The process is ending, and PyTorch may be gone.
    const nb::gil_scoped_acquire gil;
    const nb::error_scope pending;  // A table may die while an exception unwinds the stack.
    try {
      deallocate_(reinterpret_cast<Address>(memory), reinterpret_cast<StreamHandle>(stream));
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("freeing the memory of an EmberKV table");
    }
  }

 private:
  Allocate allocate_;
  Deallocate deallocate_;
  std::shared_ptr<Allocator> host_ = default_allocator();
};

}  // namespace

void bind_allocator(nb::module_& module) {
  const nb::class_<Allocator> opaque(module, "Allocator");
  module.def("python_allocator", [](Allocate allocate, Deallocate deallocate) {
    return std::shared_ptr<Allocator>(
        std::make_shared<PythonAllocator>(std::move(allocate), std::move(deallocate)));
  });
}

}  // namespace emberkv::python
