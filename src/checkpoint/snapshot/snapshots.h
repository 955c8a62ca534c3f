// Snapshots, written once for both backends.
#pragma once

#include "src/checkpoint/snapshot/store_reader.h"
#include "src/checkpoint/snapshot/writer.h"
#include "src/memory/available.h"

namespace emberkv::detail {

template <class Backend>
class SnapshotsOn final : public Snapshots {
 public:
  SnapshotsOn(TableCore* table, const Training& training, RowBaseline* rows)
      : table_(InternalTable<Backend>::of(*table)), training_(training), rows_(rows) {}

  Element element() const override { return table_.element(); }

  std::unique_ptr<SnapshotReader> read(const char* call, Stream stream) override {
    if (table_.backing() != nullptr) return open<StoreReader<Backend>>(call, stream, rows_);
    return open<Reader<Backend>>(call, stream, rows_);
  }

  std::unique_ptr<SnapshotWriter> write(const char* call, Stream stream) override {
    return open<Writer<Backend>>(call, stream);
  }

  std::shared_ptr<std::byte> take_staging(size_t bytes) override {
    return take_shared(table_, Backend::kSharedMemory, bytes, "a checkpoint's staging");
  }

  std::shared_ptr<std::byte> take_host_memory(size_t bytes) override {
    require_available_host_memory(bytes);
    const auto buffer = std::make_shared<Buffer>(table_.memory().of_kind(MemoryKind::kHost), bytes,
                                                 nullptr, "a snapshot");
    return {buffer, buffer->data()};
  }

 private:
  template <class Kind, class... More>
  std::unique_ptr<Kind> open(const char* call, Stream stream, More... more) {
    const typename Backend::Scope scope(table_.backend(), call);
    return std::make_unique<Kind>(table_, training_, call, stream, more...);
  }

  InternalTable<Backend>& table_;
  const Training training_;
  RowBaseline* rows_;
};

}  // namespace emberkv::detail
