// Lookups from inside your own kernels. Depend on //:custom; for a GPU table, compile with nvcc.
#pragma once

#include "emberkv/detail/table/root.h"
#include "emberkv/hash_table.h"

namespace emberkv {

/// A handle for looking keys up inside a kernel, to which you pass it by value. For a CPU table,
/// any thread may use it. It is valid for as long as its table, even if the table grows. Its calls
/// never throw, and change no score or statistic.
///
/// The table cannot order a view's use against its own calls. You must keep that use from
/// overlapping a call that writes, most simply by launching your kernel on that call's stream. If
/// some rows are in host memory, a prefetch and the call that completes it count as writes.
template <class Value>
class DeviceView {
 public:
  /// Makes a view of `table`. Call it on the host; it does not wait or allocate. Throws
  /// InvalidArgument if the table has a store, whose keys a kernel cannot reach.
  explicit DeviceView(HashTable<Value>& table) : root_(table.core().root()) {
    if (table.core().options().store == nullptr) return;
    throw InvalidArgument("DeviceView: the table has a store. Use the addresses that find gives");
  }

  /// Returns the key's row number, or kNoRow if the key is absent.
  EMBERKV_SHARED RowNumber row_number(Key key) const { return root_->index.find(key); }

  /// Returns a pointer to the key's dim() elements, which you may change, or null if it is absent.
  EMBERKV_SHARED Value* find(Key key) const {
    const RowNumber number = row_number(key);
    return number != kNoRow ? row(number) : nullptr;
  }

  /// Returns a pointer to a row's dim() elements. `number` must be that of a key in the table, and
  /// is not checked.
  EMBERKV_SHARED Value* row(RowNumber number) const {
    return reinterpret_cast<Value*>(root_->rows.address(number));
  }

  /// Returns the score of the key that has this row. `number` is not checked.
  EMBERKV_SHARED Score score(RowNumber number) const { return root_->pool.scores[number]; }

  /// How many keys are in the table.
  EMBERKV_SHARED std::size_t size() const { return root_->pool.size; }

  /// How many elements each row has.
  EMBERKV_SHARED std::size_t dim() const { return root_->rows.row_bytes / sizeof(Value); }

 private:
  const detail::Root* root_;
};

}  // namespace emberkv
