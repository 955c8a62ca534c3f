// Stores: those that C++ implements, and those that Python does.
#include "emberkv/store.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/shared_ptr.h>

#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <thread>

#include "emberkv/disk_store.h"
#include "python/binding/binding.h"
#include "src/store/stored_entries.h"

namespace emberkv::python {
namespace {

using HostKeys = Dense<const Key, nb::device::cpu>;

Store::Keys keys_of(const HostKeys& keys) { return {keys.data(), keys.data() + keys.size()}; }

nb::object array_of(const Store::Keys& keys) {
  return nb::ndarray<nb::numpy, Key>(const_cast<Key*>(keys.data()), {keys.size()})
      .cast(nb::rv_policy::copy);
}

/// None stands for an absent key's value.
Store::Values values_of(const nb::list& list) {
  Store::Values values;
  for (const nb::handle value : list) {
    const nb::bytes bytes = value.is_none() ? nb::bytes("") : nb::cast<nb::bytes>(value);
    values.emplace_back(bytes.c_str(), bytes.size());
  }
  return values;
}

nb::list list_of(const Store::Values& values) {
  nb::list list;
  for (const std::string& value : values) {
    list.append(value.empty() ? nb::none() : nb::object(nb::bytes(value.data(), value.size())));
  }
  return list;
}

/// Python kills a thread that asks for the GIL while the interpreter ends, and a table's threads
/// would take the process with them. So they come through this gate, which closes before that.
class Gate {
 public:
  /// Runs call() with the GIL, or else returns false.
  template <class Call>
  bool pass(const Call& call) {
    if (!enter()) return false;
    const std::shared_ptr<Gate> entered(this, [](Gate* gate) { gate->leave(); });
    const nb::gil_scoped_acquire gil;
    const nb::error_scope pending;  // A table may die while an exception unwinds the stack.
    call();
    return true;
  }

  /// From now on, only the calling thread may pass.
  void close() {
    std::unique_lock<std::mutex> lock(mutex_);
    closer_ = std::this_thread::get_id();
    left_.wait(lock, [&] { return inside_ == 0; });
  }

 private:
  bool enter() {
    const std::scoped_lock lock(mutex_);
    const bool is_open = closer_ == std::thread::id() || closer_ == std::this_thread::get_id();
    if (!is_open || Py_IsInitialized() == 0) return false;
    ++inside_;
    return true;
  }

  void leave() {
    const std::scoped_lock lock(mutex_);
    --inside_;
    left_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable left_;
  std::thread::id closer_;
  int inside_ = 0;
};

/// Never freed, since threads outlive the static objects. A forked child gets a new one.
Gate* gate = new Gate;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

/// Any thread may let go of it, with or without the GIL.
std::shared_ptr<PyObject> shared(nb::object object) {
  return {object.release().ptr(), [](PyObject* own) { gate->pass([&] { Py_DECREF(own); }); }};
}

/// Unlike nb::python_error, it can be raised more than once.
struct RaisedInStore : StoreError {
  explicit RaisedInStore(const nb::python_error& error)
      : StoreError(error.what()), exception(shared(nb::borrow(error.value()))) {}

  std::shared_ptr<PyObject> exception;
};

template <class Call>
void in_python(const Call& call) {
  const bool has_run = gate->pass([&] {
    try {
      call();
    } catch (const nb::python_error& error) {
      throw RaisedInStore(error);
    }
  });
  if (!has_run) throw StoreError("a store in Python cannot be used once Python is exiting");
}

/// Calls the methods of a _CheckedStore: see emberkv/_store.py.
class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::object store) : store_(shared(std::move(store))) {}

  Values get(const Keys& keys) override {
    Values values;
    in_python([&] { values = values_of(nb::list(method("get")(array_of(keys)))); });
    return values;
  }

  void put(const Keys& keys, const Values& values) override {
    in_python([&] { method("put")(array_of(keys), list_of(values)); });
  }

  void erase(const Keys& keys) override {
    in_python([&] { method("erase")(array_of(keys)); });
  }

  Cursor scan() override {
    std::shared_ptr<PyObject> pages;
    in_python([&] { pages = shared(method("scan")()); });
    return [pages] {
      Page page;
      in_python([&] {
        const nb::object next = nb::handle(pages.get()).attr("__next__")();
        page = {keys_of(nb::cast<HostKeys>(next[0])), values_of(nb::list(next[1]))};
      });
      return page;
    };
  }

  void clear() override {
    in_python([&] { method("clear")(); });
  }

  void open(std::uint64_t owner) override {
    in_python([&] { method("open")(owner); });
  }

  void close() noexcept override {
    gate->pass([&] {
      try {
        method("close")();
      } catch (nb::python_error& error) {
        error.discard_as_unraisable("closing the store of an EmberKV table");
      }
    });
  }

 private:
  nb::object method(const char* name) const { return nb::handle(store_.get()).attr(name); }

  std::shared_ptr<PyObject> store_;
};

void raise_in_python(const std::exception_ptr& thrown, void* store_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const RaisedInStore& error) {
    PyErr_SetObject(nb::handle(error.exception.get()).type().ptr(), error.exception.get());
  } catch (const StoreError& error) {
    PyErr_SetObject(static_cast<PyObject*>(store_error), message_of(error).ptr());
  }
}

std::shared_ptr<Store> disk_store([[maybe_unused]] const std::filesystem::path& path,
                                  [[maybe_unused]] std::size_t cache_bytes,
                                  [[maybe_unused]] bool overwrite) {
#ifdef EMBERKV_WITH_DISK_STORE
  return std::make_shared<DiskStore>(path, DiskStoreOptions{cache_bytes, overwrite});
#else
  throw Error(
      "emberkv was built without RocksDB, which DiskStore needs. Install emberkv again, with GCC "
      "12 or later and access to conda-forge, or after installing RocksDB 7.8 or later");
#endif
}

template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release released;
  return call();
}

struct Scan {
  Store::Cursor cursor;
};

void bind_methods(nb::module_& module) {
  nb::class_<Scan>(module, "StoreScan").def("next_page", [](Scan& scan) {
    const Store::Page page = without_gil(scan.cursor);
    return nb::make_tuple(array_of(page.keys), list_of(page.values));
  });
  nb::class_<Store>(module, "Store")
      .def("get",
           [](Store& store, const HostKeys& keys) {
             return list_of(without_gil([&] { return store.get(keys_of(keys)); }));
           })
      .def("put",
           [](Store& store, const HostKeys& keys, const nb::list& list) {
             const Store::Values values = values_of(list);
             without_gil([&] { store.put(keys_of(keys), values); });
           })
      .def(
          "erase", [](Store& store, const HostKeys& keys) { store.erase(keys_of(keys)); },
          WithoutGil())
      .def(
          "scan", [](Store& store) { return Scan{store.scan()}; }, WithoutGil())
      .def("clear", &Store::clear, WithoutGil())
      .def("open", &Store::open, WithoutGil())
      .def("close", &Store::close, WithoutGil());
}

}  // namespace

void bind_store(nb::module_& module) {
  PyObject* store_error = PyErr_NewExceptionWithDoc(
      "emberkv.StoreError", "A store has failed, is in use, or belongs to something else.",
      PyExc_OSError, nullptr);
  module.attr("StoreError") = nb::handle(store_error);
  nb::register_exception_translator(raise_in_python, store_error);

  bind_methods(module);
  nb::class_<detail::StoreOrigin>(module, "StoreOrigin").def(nb::init<std::uint64_t>());
  module.def("disk_store", disk_store);
  module.attr("default_cache_bytes") = DiskStoreOptions().cache_bytes;
  module.def("python_store", [](nb::object store) -> std::shared_ptr<Store> {
    return std::make_shared<PythonStore>(std::move(store));
  });
  module.def("close_gate", [] { gate->close(); }, WithoutGil());
  module.def("renew_gate", [] { gate = new Gate; });
}

}  // namespace emberkv::python
