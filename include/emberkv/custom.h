// Calls that run your own functions. Depend on //:custom; for a GPU table, compile with nvcc.
//
// A function is copied, and called from many threads at once. Mark it EMBERKV_SHARED, which under
// nvcc is `__host__ __device__`. It must not throw, nor call the table. In all else these calls
// keep the table's contract.
#pragma once

#include "emberkv/device_view.h"
#include "emberkv/hash_table.h"
#include "src/table/hooks.h"

namespace emberkv {
inline namespace EMBERKV_COMPILER {

// A predicate is `bool(Key, Score, const Value* row)`.

template <class Value, class Predicate>
void count_if(const HashTable<Value>& table, const Predicate& predicate, std::size_t* count,
              Stream stream = nullptr) {
  const auto test = detail::AskPredicate<Value, Predicate>{predicate};
  const detail::SweepHook hook = detail::sweep_hook("count_if", table.device(), test);
  table.core().count_if({{}, &hook}, count, stream);
}

/// Leaves pinned keys in place.
template <class Value, class Predicate>
void erase_if(HashTable<Value>& table, const Predicate& predicate, std::size_t* count = nullptr,
              Stream stream = nullptr) {
  const auto test = detail::AskPredicate<Value, Predicate>{predicate};
  const detail::SweepHook hook = detail::sweep_hook("erase_if", table.device(), test);
  table.core().erase_if({{}, &hook}, count, stream);
}

/// As HashTable::export_batch.
template <class Value, class Predicate>
void export_if(const HashTable<Value>& table, Page page, const Entries<Value>& out,
               const Predicate& predicate, const Context& context = {}) {
  const auto test = detail::AskPredicate<Value, Predicate>{predicate};
  const detail::SweepHook hook = detail::sweep_hook("export_if", table.device(), test);
  table.core().export_batch(page, {{}, &hook}, detail::untyped(out), context);
}

/// Calls `void(Key, Score, Value* row)` once for each key. It may change the row.
template <class Value, class Visit>
void for_each(HashTable<Value>& table, const Visit& visit, Stream stream = nullptr) {
  const auto test = detail::VisitEntry<Value, Visit>{visit};
  table.core().for_each(detail::sweep_hook("for_each", table.device(), test), stream);
}

/// As HashTable::scatter_add, with `Value(Value element, Value delta)` in place of addition. It is
/// applied once for each occurrence of a key, one after another in batch order.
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
