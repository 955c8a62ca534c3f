// Lookups from inside your own kernels. Depend on //:custom; for a GPU table, compile with nvcc.
#pragma once

#include "emberkv/hash_table.h"
#include "src/table/state.h"

namespace emberkv {

/// A handle to pass by value into a kernel or, for a CPU table, to use on any thread. It is valid
/// for as long as its table, through growth too.
///
/// The table does not see this use: it changes no score or statistic, and it is for you to keep it
/// from overlapping a call that writes, as by launching on that call's stream. With rows in host
/// memory, a prefetch and the call that commits it count as writes.
template <class Value>
class DeviceView {
 public:
  explicit DeviceView(HashTable<Value>& table) : state_(table.core().state()) {}

  /// Returns kNoRow if the key is absent.
  EMBERKV_SHARED RowNumber row_number(Key key) const { return state_->index.find(key); }

  /// Returns the key's row, or null if it is absent.
  EMBERKV_SHARED Value* find(Key key) const {
    const RowNumber number = row_number(key);
    return number != kNoRow ? row(number) : nullptr;
  }

  EMBERKV_SHARED Value* row(RowNumber number) const {
    return reinterpret_cast<Value*>(state_->rows.address(number));
  }
  EMBERKV_SHARED Score score(RowNumber number) const { return state_->pool.scores[number]; }

  EMBERKV_SHARED std::size_t size() const { return state_->pool.size; }
  EMBERKV_SHARED std::size_t dim() const { return state_->rows.row_bytes / sizeof(Value); }

 private:
  const detail::State* state_;
};

}  // namespace emberkv
