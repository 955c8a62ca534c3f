// A Route, written once for both backends. It borrows the passes of the training step, with the
// rows that have come from their owners in the place of a table's.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "emberkv/errors.h"
#include "src/embedding/passes/gradients.h"
#include "src/embedding/passes/pooling.h"
#include "src/embedding/passes/weights.h"
#include "src/routing/requests.h"

namespace emberkv::detail {

template <class Backend>
class RouteOn final : public Route {
  using Queue = typename Backend::Queue;

 public:
  RouteOn(const Router& router, const Input& input)
      : router_(router), runner_(router.tables()[0].options, has_tiers(router)) {
    if (input.features == nullptr) {
      call_.set_flat(FlatLayout::of(input.layout), input.batch, {});
      return;
    }
    call_.begin_list();
    for (const Feature& feature : *input.features) {
      FeatureView view = view_of(feature);
      view.number = static_cast<uint32_t>(call_.listed().size());
      call_.add(view, router.dim_group(feature.table), dim_of(feature.table));
    }
    call_.end_list();
  }

  std::vector<size_t> tables() const override {
    std::vector<size_t> tables(call_.batch_layout().slice_count());
    for (size_t s = 0; s < tables.size(); ++s) tables[s] = call_.batch_layout().table_of(s);
    return tables;
  }

  Room safe_room() const override {
    double pieces = 0;
    double widest = 1;
    for (const DimGroup& dim_group : call_.batch_layout().dim_groups()) {
      const double each = pieces_in_row(dim_group.dim);
      pieces += each * static_cast<double>(call_.most_ids(dim_group.fields));
      widest = std::max(widest, each);
    }
    const auto ids = static_cast<double>(call_.size());
    const double rows = std::min(ids, pieces / widest);
    return {static_cast<int64_t>(most_in_share(ids, router_.ranks())),
            static_cast<int64_t>(std::ceil(most_in_share(rows, router_.ranks()) * widest))};
  }

  size_t plan_bytes() const override {
    return measure([&](Arena& arena) { return Memory(arena, *this); });
  }

  void plan(std::byte* block, RouteFor purpose, Stream stream) override {
    block_ = block;
    purpose_ =
        purpose == RouteFor::kUses && !router_.format({}).has_uses ? RouteFor::kGradients : purpose;
    run(stream, [&](const Queue& queue, const Memory& memory) {
      const Plan& plan = memory.plan;
      fill(queue, memory.zeros, memory.zero_count, 0U);
      upload_.send(queue);
      begin_record(queue, call_, plan.record);
      note_ids(queue, call_, forward_on(memory));
      constexpr size_t kIdsAThread = 2;
      queue.run_teams(call_.batch_layout().slice_count(), call_.size() / kIdsAThread,
                      routing::NumberIds{plan, purpose_, router_.salt()});
      queue.for_each(plan.ranks, routing::StartSegments{plan});
    });
  }

  void pack(Room room, Terms terms, int64_t* messages, Stream stream) override {
    format_ = router_.format(room);
    run(stream, [&](const Queue& queue, const Memory& memory) {
      queue.for_each(
          std::max<size_t>(call_.size(), router_.ranks()),
          routing::WriteMessages{memory.plan, format_, messages, terms, safe_room(), purpose_});
    });
  }

  size_t unpack_bytes(const Layout& layout) const override {
    return measure([&](Arena& arena) { return requests_in(arena, layout); });
  }

  Input unpack(const int64_t* messages, const Layout& layout, std::byte* block,
               Stream stream) override {
    Arena arena(block);
    Requests requests = requests_in(arena, layout);
    requests.messages = messages;
    if (purpose_ != RouteFor::kUses) requests.uses = nullptr;
    run(stream, [&](const Queue& queue, const Memory& memory) {
      requests.proceeds = memory.proceeds;
      run_team(queue, requests.size, requests);
    });
    Input input(layout, {requests.ids, requests.size, requests.field_count + size_t{1}, 1,
                         requests.offsets, nullptr, requests.scores});
    input.scatter = {requests.row_places, requests.uses, requests.proceeds};
    return input;
  }

  void spread(const Matrices& rows, const Matrices& outputs, Stream stream) override {
    row_type_ = rows.type();
    run_on(outputs, stream, [&](const Queue& queue, const Memory& memory) {
      queue.for_each(call_.size(), routing::FindSentRow{memory.plan, matrix_of(rows, 0, kWide),
                                                        memory.paddings, memory.addresses});
      Forward forward = forward_on(memory);
      forward.addresses = memory.addresses;
      forward.is_second = true;
      for (const DimGroup& dim_group : call_.batch_layout().dim_groups()) {
        pool_dim_group(queue, call_, forward, dim_group, row_type_, call_.is_wide(dim_group));
      }
    });
  }

  void collect(const Matrices& gradients, float scale, const Matrices& sums,
               Stream stream) override {
    run_on(gradients, stream, [&](const Queue& queue, Memory& memory) {
      upload_.send(queue);
      Plan& plan = memory.plan;
      plan.scaling.factor = scale;
      const routing::PlaceOfSum place{matrix_of(sums, 0, kWide), plan.row_places, plan.numbers,
                                      plan.record.runs.positions};
      const StoreSum<routing::PlaceOfSum> sink{{}, place, sums.type()};
      for (const DimGroup& dim_group : call_.batch_layout().dim_groups()) {
        with_width(call_.is_wide(dim_group), [&](auto width) {
          sum_gradients<decltype(width)::value, false>(queue, call_, plan, dim_group, sink,
                                                       {memory.temporary});
        });
      }
    });
  }

  void weight_gradients(const Matrices& gradients, float* out, Stream stream) override {
    run_on(gradients, stream, [&](const Queue& queue, const Memory& memory) {
      upload_.send(queue);
      weigh_rows(queue, call_, {memory.plan, memory.addresses, out, row_type_});
    });
  }

 private:
  struct Memory {
    Memory(Arena& arena, const RouteOn& route)
        : plan(arena, route.call_, route.router_.ranks()),
          zero_count(route.runner_.team_bytes() / sizeof(uint32_t) + 2),
          zeros(arena.take<uint32_t>(zero_count)),
          proceeds(arena.take<uint32_t>(1)),
          addresses(arena.take<const std::byte*>(route.call_.size())),
          upload(arena.take<std::byte>(Upload::bytes_for(route.call_) +
                                       route.router_.tables().size() * sizeof(Padding))),
          temporary(Temporary::take(arena, sum_gradients_bytes<Queue>(route.call_))) {}

    Plan plan;
    size_t zero_count;
    uint32_t* zeros;  // What the teams need, and then the plan's two counts.
    uint32_t* proceeds;
    const std::byte** addresses;  // By position.
    std::byte* upload;
    Temporary temporary;
    const Padding* paddings = nullptr;  // By table, unless none has any.
  };

  static bool has_tiers(const Router& router) {
    return std::any_of(router.tables().begin(), router.tables().end(),
                       [](const auto& table) { return table.options.hbm_budget != kUnlimited; });
  }

  uint32_t dim_of(size_t table) const {
    return static_cast<uint32_t>(router_.tables()[table].options.dim);
  }

  Requests requests_in(Arena& arena, const Layout& layout) const {
    return {arena, format_, router_.ranks(), FlatLayout::of(layout)};
  }

  static Forward forward_on(const Memory& memory) {
    Forward forward{nullptr, memory.plan.fault, memory.plan.record};
    forward.paddings = memory.paddings;
    return forward;
  }

  /// The batch layout has the same address in every call. Only its matrices need sending again.
  template <class Work>
  void run(Stream stream, const Work& work) {
    Arena arena(block_);
    Memory memory(arena, *this);
    memory.plan.needed_ids = &memory.zeros[memory.zero_count - 2];
    memory.plan.needed_pieces = &memory.zeros[memory.zero_count - 1];
    upload_.begin(memory.upload);
    memory.plan.batch_layout = upload_.put(call_, memory.plan.record);
    const std::vector<EmbeddingTable>& all = router_.tables();
    if (std::any_of(all.begin(), all.end(), [](const auto& table) { return table.padding_id; })) {
      memory.paddings =
          upload_.put(all.size(), [&](size_t t) { return Padding::of(all[t].padding_id); });
    }
    runner_.run(stream, reinterpret_cast<std::byte*>(memory.zeros),
                [&](const Queue& queue) { work(queue, memory); });
  }

  /// For the calls after unpack(), to which the record is valid only if the batch proceeds.
  template <class Work>
  void run_on(const Matrices& matrices, Stream stream, const Work& work) {
    if (matrices.size() != (call_.layout() != nullptr ? 1 : call_.listed().size())) {
      throw InvalidArgument("route: there must be a matrix for each feature");
    }
    if (call_.layout() != nullptr) {
      call_.flat().joined = matrix_of(matrices, 0, call_.layout()->width);
    }
    for (FeatureView& view : call_.listed()) {
      view.matrix = matrix_of(matrices, view.number, dim_of(view.table));
    }
    run(stream, [&](const Queue& queue, Memory& memory) {
      memory.plan.record.checksum = memory.proceeds;
      work(queue, memory);
    });
  }

  const Router& router_;
  typename Backend::Runner runner_;
  CallFeatures call_;
  Upload upload_;
  std::byte* block_ = nullptr;
  RouteFor purpose_ = RouteFor::kRows;
  MessageFormat format_{};
  ElementType row_type_ = ElementType::kFloat32;
};

}  // namespace emberkv::detail
