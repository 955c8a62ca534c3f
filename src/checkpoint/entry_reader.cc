#include "src/checkpoint/entry_reader.h"

#include "src/checkpoint/extract.h"

namespace emberkv::detail::checkpoint {

struct EntryReader::Work {
  Work(const Location& from, const LoadOptions& options)
      : opened(from),
        extract(opened.manifest(), choice_of(opened, options)),
        fetches(extract.fetches(Section::kEntries)),
        meter{options.progress, bytes_of(fetches)},
        staging(staging_for(fetches)),
        reader(opened.data(), fetches, staging) {
    if (opened.manifest().link.is_delta()) {
      throw CheckpointError(from.path, "it is a delta, and so has only part of the table");
    }
    check_sizes(opened.data(), fetches);
  }

  Opened opened;
  Extract extract;
  Fetches fetches;
  Meter meter;
  Staging staging;
  ChunkReader reader;
  std::size_t given = 0;
};

EntryReader::EntryReader(const Location& from, const LoadOptions& options)
    : work_(std::make_unique<Work>(from, options)) {}

EntryReader::~EntryReader() = default;

const Manifest& EntryReader::manifest() const { return work_->opened.manifest(); }
const SavedTable& EntryReader::table() const { return work_->extract.table(); }

std::optional<Columns> EntryReader::next() {
  if (work_->given == work_->fetches.size()) return std::nullopt;
  const Fetch& fetch = work_->fetches[work_->given++];
  const Columns columns = work_->reader.next();
  work_->meter.add(fetch.bytes());
  return columns;
}

}  // namespace emberkv::detail::checkpoint
