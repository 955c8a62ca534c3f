// The untyped table, so that one class serves every dtype.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include <memory>
#include <optional>

#include "emberkv/detail/table/calendar.h"
#include "emberkv/detail/table/policy.h"
#include "emberkv/detail/table_core.h"
#include "python/binding/binding.h"
#include "src/store/stored_entries.h"
#include "src/sync/table_lock.h"

namespace emberkv::python {
namespace {

using detail::Call;
using detail::TableCore;
using namespace nb::literals;  // NOLINT(google-build-using-namespace)

/// Entries<void>, and the arrays that it points into.
struct EntryBuffers {
  Entries<void> entries() const {
    return {reinterpret_cast<std::size_t*>(count.data()), keys.data(), rows.data(),
            reinterpret_cast<Score*>(scores.data())};
  }

  Dense<std::int64_t> count;
  Dense<Key> keys;
  Dense<> rows;
  ScoresOut scores;
};

void run(TableCore& table, Call call, StreamHandle stream, const EntryBuffers* evicted,
         const Keys& keys, const ScoresIn& scores, const Dense<nb::ro>& rows_in,
         const Dense<>& rows_out, const Dense<std::uint8_t>& outcomes) {
  detail::Request request{call, batch_of(keys, scores), rows_in.data(), rows_out.data()};
  request.results.outcomes = reinterpret_cast<Outcome*>(outcomes.data());
  if (evicted != nullptr) request.evicted = evicted->entries();
  table.run(request, stream_of(stream));
}

/// Returns read(). Meanwhile the table can be read, and other threads' writes wait.
nb::object without_writes(const TableCore& table, const nb::callable& read) {
  std::optional<detail::TableLock::Guard> guard;
  {
    const nb::gil_scoped_release released;
    guard.emplace(table.lock(), detail::Access::kSave);
  }
  return read();
}

nb::tuple statistics(TableCore& table, StreamHandle stream) {
  const Statistics counts = [&] {
    const nb::gil_scoped_release released;
    return table.statistics(stream_of(stream));
  }();
  nb::dict fields;
  fields["size"] = counts.size;
  fields["capacity"] = counts.capacity;
  fields["hits"] = counts.hits;
  fields["misses"] = counts.misses;
  fields["inserts"] = counts.inserts;
  fields["evictions"] = counts.evictions;
  fields["refusals"] = counts.refusals;
  fields["skipped_updates"] = counts.skipped_updates;
  fields["victim_age"] = counts.victim_age;
  fields["device_bytes"] = counts.device_bytes;
  fields["pinned_bytes"] = counts.pinned_bytes;
  fields["host_bytes"] = counts.host_bytes;
  const auto of = [](const TierStatistics& tier) {
    return nb::make_tuple(tier.capacity, tier.hits, tier.bytes_moved_in);
  };
  const StoreStatistics& store = counts.store;
  return nb::make_tuple(fields, of(counts.hbm_tier), of(counts.host_tier),
                        nb::make_tuple(store.size, store.reads, store.hits, store.writes));
}

/// Goes through a table that has a store. It keeps the store open, whose threads may need the GIL.
struct Export {
  void next_page(const EntryBuffers& buffers) const {
    *buffers.count.data() =
        static_cast<std::int64_t>(cursor(buffers.entries(), buffers.keys.size()));
  }

  detail::EntryCursor cursor;
};

void bind_stored_keys(nb::module_& module, nb::class_<TableCore>& table) {
  nb::class_<Export>(module, "Export").def("next_page", &Export::next_page, WithoutGil());
  table.def(
      "export_all",
      [](TableCore& core, StreamHandle stream) {
        return freed_without_gil(
            std::make_shared<Export>(Export{core.export_all(stream_of(stream))}));
      },
      WithoutGil());
  table.def(
      "hand_over",
      [](TableCore& core, StreamHandle stream) {
        return freed_without_gil(core.hand_over(stream_of(stream)));
      },
      WithoutGil());
}

}  // namespace

void bind_table(nb::module_& module) {
  nb::enum_<Call>(module, "Call")
      .value("locate", Call::kLocate)
      .value("find", Call::kFind)
      .value("find_and_update", Call::kFindAndUpdate)
      .value("find_or_insert", Call::kFindOrInsert)
      .value("insert_or_assign", Call::kInsertOrAssign)
      .value("insert_and_evict", Call::kInsertAndEvict)
      .value("assign", Call::kAssign)
      .value("scatter_add", Call::kScatterAdd)
      .value("erase", Call::kErase)
      .value("pin", Call::kPin)
      .value("unpin", Call::kUnpin);

  nb::class_<Filter>(module, "Filter").def(nb::init<Score, Score, Key, Key, Key, Key>());
  nb::class_<EntryBuffers>(module, "EntryBuffers")
      .def(nb::init<Dense<std::int64_t>, Dense<Key>, Dense<>, ScoresOut>());

  module.def(
      "make_table",
      [](const Options& options, ElementType type, std::size_t element_bytes) {
        return freed_without_gil<TableCore>(
            TableCore::make(options, {element_bytes, element_bytes, type}));
      },
      WithoutGil());

  nb::class_<TableCore> table_class(module, "Table");
  bind_stored_keys(module, table_class);
  table_class
      .def("run", run, "call"_a, "stream"_a, "evicted"_a.none(), "keys"_a, "scores"_a.none(),
           "rows_in"_a.none(), "rows_out"_a.none(), "outcomes"_a, WithoutGil())
      .def(
          "export_page",
          [](TableCore& table, std::size_t first, const EntryBuffers& buffers,
             StreamHandle stream) {
            table.export_batch({first, buffers.keys.size()}, {}, buffers.entries(),
                               stream_of(stream));
          },
          WithoutGil())
      .def(
          "evict",
          [](TableCore& table, const EntryBuffers& buffers, StreamHandle stream) {
            table.evict(buffers.keys.size(), buffers.entries(), stream_of(stream));
          },
          WithoutGil())
      .def(
          "expire",
          [](TableCore& table, std::uint64_t age, const Dense<std::int64_t>& count,
             StreamHandle stream) {
            table.expire(age, reinterpret_cast<std::size_t*>(count.data()), stream_of(stream));
          },
          WithoutGil())
      .def(
          "erase_if",
          [](TableCore& table, const Filter& filter, const Dense<std::int64_t>& count,
             StreamHandle stream) {
            table.erase_if({filter}, reinterpret_cast<std::size_t*>(count.data()),
                           stream_of(stream));
          },
          WithoutGil())
      .def(
          "clear", [](TableCore& table, StreamHandle stream) { table.clear(stream_of(stream)); },
          WithoutGil())
      .def(
          "prefetch",
          [](TableCore& table, const Keys& keys, StreamHandle stream) {
            table.prefetch(batch_of(keys), stream_of(stream));
          },
          WithoutGil())
      .def(
          "reserve",
          [](TableCore& table, std::size_t capacity, StreamHandle stream) {
            table.reserve(capacity, stream_of(stream));
          },
          WithoutGil())
      .def(
          "set_epoch",
          [](TableCore& table, std::uint32_t epoch, StreamHandle stream) {
            table.set_epoch(epoch, stream_of(stream));
          },
          WithoutGil())
      .def(
          "forget_epoch",
          [](TableCore& table, StreamHandle stream) { table.forget_epoch(stream_of(stream)); },
          WithoutGil())
      .def(
          "take_calendar",
          [](TableCore& table, TableCore& from, StreamHandle from_stream, StreamHandle stream) {
            table.set_calendar(from.calendar(stream_of(from_stream)), stream_of(stream));
          },
          WithoutGil())
      .def("has_epochs", [](const TableCore& table) { return detail::has_epochs(table.options()); })
      .def("options", [](const TableCore& table) { return table.options(); })
      .def("without_writes", without_writes)
      .def("writes", [](const TableCore& table) { return table.lock().writes(); })
      .def("statistics", statistics)
      .def("capacity", &TableCore::capacity, WithoutGil());
}

}  // namespace emberkv::python
