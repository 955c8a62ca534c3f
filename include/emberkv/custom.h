// Calls that run your own functions. Depend on //:custom; for a GPU table, compile with nvcc.
//
// Your function is copied, and called from many threads at once. Mark it EMBERKV_SHARED, which
// under nvcc is `__host__ __device__`. It must not call the table. On a CPU table, an exception
// that it throws reaches the caller: erase_if() has then erased nothing, and for_each() and
// scatter() may have changed some rows.
//
// These calls wait and throw as HashTable's do. They also throw InvalidArgument if the table is on
// a GPU and nvcc did not compile the calling file. Only scatter() serves a table with a store.
#pragma once

#include "emberkv/detail/table/hooks.h"
#include "emberkv/device_view.h"
#include "emberkv/hash_table.h"

namespace emberkv {
inline namespace EMBERKV_COMPILER {

// A predicate is `bool(Key, Score, const Value* row)`, where `row` has table.dim() elements.

/// Writes to `count` how many keys satisfy `predicate`.
template <class Value, class Predicate>
void count_if(const HashTable<Value>& table, const Predicate& predicate, std::size_t* count,
              Stream stream = nullptr) {
  const auto test = detail::AskPredicate<Value, Predicate>{predicate};
  const detail::SweepHook hook = detail::sweep_hook("count_if", table.device(), test);
  table.core().count_if({{}, &hook}, count, stream);
}

/// Removes the unpinned keys that satisfy `predicate`. If `count` is set, it receives how many.
template <class Value, class Predicate>
void erase_if(HashTable<Value>& table, const Predicate& predicate, std::size_t* count = nullptr,
              Stream stream = nullptr) {
  const auto test = detail::AskPredicate<Value, Predicate>{predicate};
  const detail::SweepHook hook = detail::sweep_hook("erase_if", table.device(), test);
  table.core().erase_if({{}, &hook}, count, stream);
}

/// Writes to `out` the keys of `page` that satisfy `predicate`, as HashTable::export_batch() does
/// for a Filter. `out` needs room for page.size entries.
template <class Value, class Predicate>
void export_if(const HashTable<Value>& table, Page page, const Entries<Value>& out,
               const Predicate& predicate, const Context& context = {}) {
  const auto test = detail::AskPredicate<Value, Predicate>{predicate};
  const detail::SweepHook hook = detail::sweep_hook("export_if", table.device(), test);
  table.core().export_batch(page, {{}, &hook}, detail::untyped(out), context);
}

/// Calls `visit`, a `void(Key, Score, Value* row)`, once for each key, in no fixed order. It may
/// change the row's table.dim() elements. Scores stay as they are.
template <class Value, class Visit>
void for_each(HashTable<Value>& table, const Visit& visit, Stream stream = nullptr) {
  const auto test = detail::VisitEntry<Value, Visit>{visit};
  table.core().for_each(detail::sweep_hook("for_each", table.device(), test), stream);
}

/// Does the same as HashTable::scatter_add(), with `combine` in place of addition. `deltas` is a
/// dense [batch.size, dim] array. `combine` is a `Value(Value element, Value delta)` that returns
/// the new element; it is applied once for each occurrence of a key, in batch order.
template <class Value, class Combine>
void scatter(HashTable<Value>& table, const Batch& batch, const Value* deltas,
             const Combine& combine, const Results<Value>& results = {},
             const Context& context = {}) {
  const auto fold = detail::FoldRun<Value, Combine>{combine, deltas, table.dim()};
  const detail::ScatterHook hook = detail::scatter_hook("scatter", table.device(), fold);
  detail::Request request{detail::Call::kScatter, batch, deltas, nullptr, detail::untyped(results)};
  request.scatter = &hook;
  table.core().run(request, context);
}

}  // namespace EMBERKV_COMPILER
}  // namespace emberkv
