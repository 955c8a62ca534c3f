#include "src/checkpoint/folder.h"

#include <algorithm>

namespace emberkv::detail::checkpoint {

std::string read_manifest_text(const Folder& folder) {
  const std::string path = folder / kManifestName;
  const std::uint64_t size = folder.files->size_of(path);
  const std::unique_ptr<File> file = folder.files->open(path);
  std::string text;
  const auto read_on = [&](std::size_t bytes) {
    const std::size_t before = text.size();
    text.resize(before + bytes);
    text.resize(before + read_all(*file, text.data() + before, bytes));
    return text.size() == before + bytes;
  };
  if (!read_on(kMarkerBytes) || !has_marker(text)) return text;
  if (size > kMaxManifestBytes) throw CheckpointError(path, "it is too long to be a manifest");
  // Without locks, a save may have put a longer manifest here since its size was taken.
  while (text.size() <= kMaxManifestBytes && read_on(std::max(size, kMarkerBytes))) continue;
  return text;
}

Manifest read_manifest(const Folder& folder) {
  return decode(read_manifest_text(folder), folder / kManifestName);
}

std::unique_ptr<File> lock_folder(const Folder& folder, Lock lock) {
  std::unique_ptr<File> opened = folder.files->open_folder(folder.path);
  opened->lock(lock);
  return opened;
}

Opened::Opened(const Location& location) : folder_(location) {
  const std::unique_ptr<File> no_commits = lock_folder(folder_, Lock::kShared);
  manifest_ = read_manifest(folder_);
  in_use_ = lock_folder(data(), Lock::kShared);
}

void Opened::fail(const std::string& cause) const { throw CheckpointError(manifest_path(), cause); }

}  // namespace emberkv::detail::checkpoint
