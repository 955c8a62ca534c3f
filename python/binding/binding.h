// What the parts of the extension module emberkv._core share.
//
// Arrays arrive through DLPack, and are used in place. The Python package has checked their devices
// and lengths, which a table cannot do.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "emberkv/arguments.h"
#include "emberkv/errors.h"

namespace emberkv::python {

namespace nb = nanobind;

template <class... Constraints>
using Dense = nb::ndarray<nb::c_contig, Constraints...>;

using Keys = Dense<const Key>;

/// Scores travel as int64, because PyTorch can do little with uint64.
using ScoresIn = Dense<const std::int64_t>;
using ScoresOut = Dense<std::int64_t>;

inline Batch batch_of(const Keys& keys, const ScoresIn& scores = {}) {
  return {keys.data(), keys.size(), reinterpret_cast<const Score*>(scores.data())};
}

/// PyTorch gives out a stream as an integer.
using StreamHandle = std::uintptr_t;

inline Stream stream_of(StreamHandle handle) {
  return reinterpret_cast<Stream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

/// For every call that takes a table's lock. The holder of that lock may need the GIL to allocate,
/// so a thread that waited for the lock with the GIL in hand would deadlock.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// A destructor may wait too: for those locks, or for a background save.
template <class Object>
std::shared_ptr<Object> freed_without_gil(std::shared_ptr<Object> owner) {
  Object* object = owner.get();
  return {object, [owner = std::move(owner)](Object* /*object*/) mutable {
            const nb::gil_scoped_release released;
            owner.reset();
          }};
}

/// A path in a message need not be UTF-8.
inline nb::object message_of(const Error& error) {
  return nb::steal(PyUnicode_DecodeFSDefault(error.what()));
}

void bind_allocator(nb::module_& module);
void bind_options(nb::module_& module);
void bind_table(nb::module_& module);
void bind_embeddings(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_in_memory(nb::module_& module);
void bind_conversions(nb::module_& module);
void bind_parallel_save(nb::module_& module);
void bind_replay(nb::module_& module);
void bind_routing(nb::module_& module);
void bind_serving(nb::module_& module);
void bind_store(nb::module_& module);

}  // namespace emberkv::python
