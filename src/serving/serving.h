// A replica's lookups, written once for both backends. They are the forward pass of training, with
// two more formats of rows.
#pragma once

#include "src/embedding/input/inputs.h"
#include "src/embedding/passes/pooling.h"
#include "src/serving/update.h"

namespace emberkv::detail {

template <class Backend>
class ServingOn final : public ServingCore {
  using Queue = typename Backend::Queue;
  using TableGuard = typename Executor<Backend>::TableGuard;

 public:
  ServingOn(const std::vector<EmbeddingTable>& tables, RowType row_type)
      : descriptions_(tables),
        served_(tables[0].options, tables.size()),
        inputs_(served_.executor.backend, descriptions_, trainers_) {
    for (size_t t = 0; t < tables.size(); ++t) {
      served_.tables.push_back({{row_type, tables[t].element_type, tables[t].options.dim}});
      trainers_.push_back(TableTrainer::for_reading(tables[t], nullptr, 0));
      trainers_[t].dim_group = dim_group_of(tables, t);
    }
    const typename Backend::InternalStream internal(served_.executor.backend);
    const Call call(*this, "ServingTables", internal.stream(), Access::kWrite);
    Buffer(served_.memory.of_kind(Backend::kSharedMemory), sizeof(Fault), internal.stream(),
           "reports of bad offsets")
        .swap(fault_);
    fill(call.queue(), fault(), 1, kNoFault);
    internal.wait();
  }

  ~ServingOn() override {
    served_.executor.when_idle([&](Stream stream) {
      inputs_.release(stream);
      fault_.release(stream);
      for (auto& table : served_.tables) table.storage.release(stream);
    });
  }

  Layout layout(const std::vector<Column>& columns) override {
    const typename Backend::InternalStream internal(served_.executor.backend);
    const Call call(*this, "layout", internal.stream(), Access::kReadAlone);
    return inputs_.layout(call, call, served_.memory, columns, false);
  }

  void lookup(const Input& input, const Matrices& outputs, Stream stream) override {
    Call call(*this, "lookup", stream, Access::kRead);
    thread_local CallFeatures features;
    inputs_.read(call, Purpose::kLookup, input, outputs, features, [](size_t) { return false; });
    // One request's bad offsets must not fail another's.
    Fault own_fault = kNoFault;
    const Forward forward{served_.on_device,
                          Backend::kDevice == Device::kCpu ? &own_fault : fault()};
    for (const DimGroup& dim_group : features.batch_layout().dim_groups()) {
      pool(call.queue(), features, forward, dim_group);
    }
    throw_fault(call, &own_fault, false);
  }

  void check(Stream stream) override {
    const typename Backend::Scope scope(served_.executor.backend, "check");
    typename Backend::Runner(served_.options, false).run(stream, nullptr, [](const Queue& queue) {
      queue.wait();
    });
    throw_fault(Checks("check", served_.options, kNoElement), fault(), true);
  }

  void check_when_idle() override {
    const typename Backend::InternalStream internal(served_.executor.backend);
    Call(*this, "check", internal.stream(), Access::kReadAlone).queue();
    check(internal.stream());
  }

  std::unique_ptr<ServingUpdate> begin_update() override {
    return std::make_unique<UpdateOn<Backend>>(served_);
  }

  const RowEncoding& encoding(size_t table) const override {
    return served_.tables[table].encoding;
  }

  size_t size(size_t table) override {
    Checks("size", served_.options, kNoElement)
        .at_most("table", table, "the last table's number", trainers_.size() - 1);
    const TableLock::Guard locked(served_.executor.lock, Access::kRead);
    return served_.tables[table].numbers.in_use();
  }

  size_t memory_bytes() const override { return served_.memory.allocator->held(Backend::kMemory); }

 private:
  static constexpr Element kNoElement{};

  /// Spans a public call.
  struct Call : Backend::Scope, Checks, TableGuard {
    Call(ServingOn& tables, const char* name, Stream stream, Access access)
        : Backend::Scope(tables.served_.executor.backend, name),
          Checks(name, tables.served_.options, kNoElement),
          TableGuard(tables.served_.executor, stream, access) {}
  };

  Fault* fault() const { return reinterpret_cast<Fault*>(fault_.data()); }

  void pool(const Queue& queue, const CallFeatures& call, const Forward& forward,
            const DimGroup& dim_group) const {
    const RowEncoding& rows = encoding(dim_group.first_table);
    const bool wide = call.is_wide(dim_group);
    const auto pool_as = [&](auto format) {
      using Format = decltype(format);
      pool_fields<Format>(queue, call, forward, dim_group.fields, rows.dim / Format::kWidth);
    };
    // Long bags are bound by their count of instructions, and short ones by their stores, which
    // coalesce only in pieces of 4.
    const bool long_bags =
        call.likely_ids(dim_group.fields) >= 4 * call.likely_output_rows(dim_group.fields);
    const auto pool_codes = [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      if (!wide) return pool_as(Quantized<kBits, 1>{});
      if (long_bags && rows.dim % 8 == 0) return pool_as(Quantized<kBits, 8>{});
      pool_as(Quantized<kBits, 4>{});
    };
    if (rows.bits == 8) return pool_codes(std::integral_constant<int, 8>{});
    if (rows.bits == 4) return pool_codes(std::integral_constant<int, 4>{});
    pool_dim_group(queue, call, forward, dim_group, rows.kept, wide);
  }

  const std::vector<EmbeddingTable> descriptions_;
  std::vector<TableTrainer> trainers_;  // For their dims alone.
  ServedTables<Backend> served_;
  Inputs<Backend> inputs_;
  Buffer fault_;
};

}  // namespace emberkv::detail
