// The native table under the layer, with the scratch that the layer's own passes use.
#pragma once

#include <memory>

#include "merlin/core.hpp"
#include "src/merlin/sizing.h"
#include "src/table/table_base.h"

namespace emberkv::detail {

/// The layer's passes run in turns of their own, before and after a native call. Those that use the
/// scratch are turns to write, so that the next call follows them on any stream.
template <class Backend>
class NativeTable {
 public:
  using Turn = typename TableBase<Backend>::Turn;

  NativeTable(const MerlinSetup& setup, const Sizing& sizing)
      : core_(TableCore::make(options_for(setup, sizing), setup.element)),
        scratch_(base().memory()),
        row_bytes_(setup.options.dim * setup.element.bytes) {}

  ~NativeTable() {
    base().when_idle([&](Stream stream) { scratch_.release(stream); });
  }

  TableCore& core() const { return *core_; }
  TableBase<Backend>& base() const { return static_cast<TableBase<Backend>&>(*core_); }
  State* state() const { return core_->state(); }
  size_t row_bytes() const { return row_bytes_; }

  Turn turn(Stream stream) const { return Turn(base(), stream, Access::kWrite); }

  /// Runs lay_out(arena) on the scratch.
  template <class LayOut>
  void borrow(const Turn& turn, const LayOut& lay_out) {
    const size_t bytes = measure(lay_out);
    if (bytes == 0) return;
    Arena arena(base().borrow(scratch_, turn, bytes));
    lay_out(arena);
  }

 private:
  static Options options_for(const MerlinSetup& setup, const Sizing& sizing) {
    Options options;
    options.capacity = sizing.capacity;
    options.max_capacity = sizing.last_capacity();
    options.dim = setup.options.dim;
    options.policy = Policy::kCustom;
    options.device = setup.device;
    options.gpu = std::max(setup.options.device_id, -1);
    options.allocator = setup.allocator;
    options.hbm_budget = budget_for(setup, options.max_capacity);
    return options;
  }

  /// Callers count no padding when they choose a budget that is to hold all their rows.
  static size_t budget_for(const MerlinSetup& setup, size_t capacity) {
    const RowLayout layout(setup.options.dim * setup.element.bytes, 0);
    const size_t budget = setup.options.max_hbm_for_vectors;
    return budget / capacity >= layout.row_bytes ? capacity * layout.stride : budget;
  }

  std::unique_ptr<TableCore> core_;
  Scratch scratch_;
  size_t row_bytes_;
};

}  // namespace emberkv::detail
