// Fills a replica's tables from checkpoints, and knows where in their chain it stands.
#include <atomic>
#include <mutex>
#include <utility>

#include "emberkv/detail/backend/thread_pool.h"
#include "emberkv/serving.h"
#include "src/checkpoint/job/publication.h"
#include "src/checkpoint/load/extract.h"
#include "src/embedding/input/checks.h"
#include "src/serving/serving_core.h"

namespace emberkv::detail::checkpoint {

using Check = std::function<void(const CheckpointInfo&)>;

class Replica {
 public:
  Replica(const std::string& path, ServingOptions options) : options_(std::move(options)) {
    update(path, nullptr, {});
  }

  size_t update(const std::string& path, Stream stream, const Check& check) {
    const std::scoped_lock lock(updating_);
    const std::vector<Location> news = checkpoints_after(link_.id, {path});
    for (const Location& each : news) apply(Opened(each), stream, check);
    return news.size();
  }

  CheckpointInfo info() const {
    const std::scoped_lock lock(describing_);
    return info_;
  }

  ServingCore& core() const { return *core_; }

 private:
  void apply(const Opened& opened, Stream stream, const Check& check) {
    const Manifest& manifest = opened.manifest();
    const bool is_delta = manifest.link.is_delta();
    if (is_delta && core_ == nullptr) {
      opened.fail("it is a delta. Load its feed, or its chain's full checkpoint first");
    }
    if (is_delta) check_follows(opened, link_);
    const std::vector<size_t> chosen = choose(opened);
    CheckpointInfo info = info_of(manifest);
    std::vector<TableInfo> all = std::exchange(info.tables, {});
    for (const size_t saved : chosen) info.tables.push_back(all[saved]);
    if (core_ == nullptr) make_core(info);
    check_same_tables(opened, info);
    if (check) check(info);

    const std::unique_ptr<ServingUpdate> update = core_->begin_update();
    for (size_t t = 0; t < chosen.size(); ++t) {
      const Extract extract(manifest, {chosen[t]});
      if (is_delta) {
        stage_delta(opened, extract, t, *update);
      } else {
        stage_whole(opened, extract, t, *update);
      }
      const uint64_t shared = manifest.embeddings ? manifest.embeddings->seed : 0;
      const auto seed = extract.table().seed.value_or(EmbeddingCore::seed_of(shared, chosen[t]));
      update->set_unseen(t, settings_for(info, t), seed);
    }
    update->commit(stream);
    link_ = manifest.link;
    const std::scoped_lock lock(describing_);
    info_ = std::move(info);
  }

  std::vector<size_t> choose(const Opened& opened) const {
    const Manifest& manifest = opened.manifest();
    std::vector<size_t> chosen;
    for (size_t t = 0; !options_.table && t < manifest.tables.size(); ++t) chosen.push_back(t);
    if (options_.table) chosen = {find_table(manifest, options_.table, opened.manifest_path())};
    for (const size_t t : chosen) {
      const SavedTable& table = manifest.tables[t];
      const ElementType type = table.dtype.element.type;
      if (type == ElementType::kFloat32 || type == ElementType::kFloat16 ||
          type == ElementType::kBFloat16) {
        continue;
      }
      opened.fail("its table \"" + table.name + "\" has " + table.dtype.name +
                  ", and only float32, float16 and bfloat16 can be served");
    }
    return chosen;
  }

  EmbeddingTable settings_for(const CheckpointInfo& info, size_t t) const {
    EmbeddingTable settings = info.tables[t].settings;
    if (options_.zeros_for_unseen || !info.embeddings) settings.initializer = Constant{0};
    check_table(settings, t);
    return settings;
  }

  void make_core(const CheckpointInfo& info) {
    std::vector<EmbeddingTable> tables;
    tables.reserve(info.tables.size());
    for (size_t t = 0; t < info.tables.size(); ++t) tables.push_back(settings_for(info, t));
    core_ = ServingCore::make(tables, options_);
    info_ = info;
  }

  void check_same_tables(const Opened& opened, const CheckpointInfo& info) const {
    const auto spelled = [](const CheckpointInfo& each) {
      std::string text;
      for (const TableInfo& table : each.tables) {
        text += (text.empty() ? "\"" : ", \"") + table.name + "\" of " +
                std::to_string(table.settings.options.dim) + " " + table.dtype;
      }
      return text;
    };
    if (spelled(info) == spelled(info_)) return;
    opened.fail("its tables are " + spelled(info) + ", but the replica's are " + spelled(info_));
  }

  /// Appends the entries' rows, as the table keeps them.
  void encode(const Opened& opened, const Fetch& fetch, size_t t, const Columns& entries,
              std::vector<std::byte>& rows) {
    const RowEncoding& encoding = core_->encoding(t);
    const size_t before = rows.size();
    const size_t saved_bytes = fetch.table->row_bytes();
    rows.resize(before + entries.size * encoding.bytes);
    std::atomic<bool> fits = true;
    // Once there are readers, they keep the other threads.
    ThreadPool threads(link_.id.empty() ? options_.threads : 1);
    threads.split(entries.size, threads.parts(entries.size, saved_bytes),
                  [&](size_t /*part*/, size_t begin, size_t end) {
                    if (!encoding.encode(entries.rows + begin * saved_bytes, end - begin,
                                         rows.data() + before + begin * encoding.bytes)) {
                      fits = false;
                    }
                  });
    if (fits) return;
    opened.fail("its table \"" + fetch.table->name +
                "\" has a value that is not finite, or is too large for the replica's type of "
                "rows. Serve it as float32 or bfloat16, or correct it and publish all rows anew");
  }

  void stage_whole(const Opened& opened, const Extract& extract, size_t t, ServingUpdate& update) {
    const Fetches fetches = extract.fetches(Section::kEntries);
    check_sizes(opened.data(), fetches);
    size_t keys = 0;
    for (const Fetch& fetch : fetches) keys += fetch.chunk->count;
    update.replace(t, std::max(keys, options_.capacity));
    std::vector<std::byte> rows;
    ProgressMeter silent;
    for_each_chunk(opened, fetches, silent, [&](const Fetch& fetch, const Columns& entries) {
      rows.clear();
      encode(opened, fetch, t, entries, rows);
      update.change(t, {entries.keys, entries.size, 0, rows.data()});
    });
  }

  void stage_delta(const Opened& opened, const Extract& extract, size_t t, ServingUpdate& update) {
    std::vector<Key> keys;
    std::vector<std::byte> rows;
    size_t erased = 0;
    ProgressMeter silent;
    for (const Section section : {Section::kErased, Section::kEntries}) {
      erased = keys.size();
      for_each_chunk(opened, extract.fetches(section), silent, [&](auto& fetch, auto& read) {
        keys.insert(keys.end(), read.keys, read.keys + read.size);
        if (section == Section::kEntries) encode(opened, fetch, t, read, rows);
      });
    }
    update.change(t, {keys.data(), keys.size(), erased, rows.data()});
  }

  const ServingOptions options_;
  std::unique_ptr<ServingCore> core_;
  std::mutex updating_;
  Link link_;
  mutable std::mutex describing_;  // Changing `info_` takes both.
  CheckpointInfo info_;
};

}  // namespace emberkv::detail::checkpoint

namespace emberkv {

ServingTables::ServingTables(const std::string& path, const ServingOptions& options)
    : replica_(std::make_unique<detail::checkpoint::Replica>(path, options)) {}

ServingTables::ServingTables(ServingTables&& other) noexcept = default;
ServingTables& ServingTables::operator=(ServingTables&& other) noexcept = default;
ServingTables::~ServingTables() = default;

void ServingTables::lookup(const std::vector<Feature>& features, const Outputs& outputs,
                           Stream stream) const {
  core().lookup(features, outputs, stream);
}

Layout ServingTables::layout(const std::vector<Column>& columns) const {
  return core().layout(columns);
}

void ServingTables::lookup(const Layout& layout, const FlatBatch& batch, Matrix<float> output,
                           Stream stream) const {
  core().lookup({layout, batch}, output, stream);
}

void ServingTables::check(Stream stream) const { core().check(stream); }

std::size_t ServingTables::update(const std::string& path, Stream stream,
                                  const detail::checkpoint::Check& check) {
  return replica_->update(path, stream, check);
}

CheckpointInfo ServingTables::info() const { return replica_->info(); }
std::size_t ServingTables::size(std::size_t table) const { return core().size(table); }
std::size_t ServingTables::memory_bytes() const { return core().memory_bytes(); }
detail::ServingCore& ServingTables::core() const { return replica_->core(); }

Publisher::Publisher(const Embeddings& embeddings, std::string feed)
    : feed_(std::move(feed)),
      publication_(std::make_unique<detail::checkpoint::Publication>(embeddings.core())) {}

Publisher::Publisher(Publisher&& other) noexcept = default;
Publisher& Publisher::operator=(Publisher&& other) noexcept = default;
Publisher::~Publisher() = default;

std::string Publisher::publish(const SaveOptions& options) {
  const auto [path, kind] = publication_->next_in(feed_);
  detail::checkpoint::save(publication_->subject(), {path}, kind, options);
  return path;
}

}  // namespace emberkv
