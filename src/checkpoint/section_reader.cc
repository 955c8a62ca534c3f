#include "src/checkpoint/section_reader.h"

#include "src/checkpoint/extract.h"

namespace emberkv::detail::checkpoint {

struct SectionReader::Work {
  Work(const Location& from, const LoadOptions& options, Section section)
      : opened(from),
        extract(opened.manifest(), choice_of(opened, options)),
        fetches(extract.fetches(section)),
        meter{options.progress, bytes_of(fetches)},
        staging(staging_for(fetches)),
        reader(opened.data(), fetches, staging) {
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

SectionReader::SectionReader(const Location& from, const LoadOptions& options, Section section)
    : work_(std::make_unique<Work>(from, options, section)) {}

SectionReader::~SectionReader() = default;

const Manifest& SectionReader::manifest() const { return work_->opened.manifest(); }
const SavedTable& SectionReader::table() const { return work_->extract.table(); }

std::optional<Columns> SectionReader::next() {
  if (work_->given == work_->fetches.size()) return std::nullopt;
  const Fetch& fetch = work_->fetches[work_->given++];
  const Columns columns = work_->reader.next();
  work_->meter.add(fetch.bytes());
  return columns;
}

}  // namespace emberkv::detail::checkpoint
