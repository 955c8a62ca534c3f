#include "src/checkpoint/draft.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "src/checkpoint/chunk_reader.h"

namespace emberkv::detail::checkpoint {
namespace {

/// In the data folder, so that a killed save leaves nothing else behind.
constexpr const char* kUncommittedName = "manifest.tmp";

bool is_data_folder(const Listed& listed) {
  return listed.is_folder && listed.name.rfind(kDataPrefix, 0) == 0 &&
         is_id(listed.name.substr(std::strlen(kDataPrefix)));
}

bool is_our_file(const Listed& listed) {
  return !listed.is_folder && (is_column_file(listed.name) || listed.name == kUncommittedName);
}

/// For tidying up, which the next save will try again.
template <class Work>
void ignoring_failure(const Work& work) noexcept {
  try {
    work();
  } catch (const std::exception&) {
    return;
  }
}

/// A file that someone else has put there stays, and so does the folder then.
void delete_data(const Folder& data) {
  for (const Listed& listed : data.files->list(data.path)) {
    if (is_our_file(listed)) data.files->remove(data / listed.name);
  }
  data.files->remove(data.path);
}

[[noreturn]] void refuse(const Folder& folder, const std::string& cause) {
  throw CheckpointError(folder.path, "it will not be replaced, because " + cause);
}

}  // namespace

Draft::Draft(const Location& to, Link link, std::vector<std::string> failed)
    : folder_(to), link_(std::move(link)), failed_(std::move(failed)) {
  try {
    made_folder_ = folder_.files->make_folder(folder_.path);
    const std::unique_ptr<File> locked = lock_folder(folder_, Lock::kExclusive);
    const Occupant old = check_occupant();
    // What killed saves have left must not fill the disk. One may have been killed between its
    // rename and its sync, and until that is made up for, the data before it is still needed.
    if (old.link ? old.data_folders.size() > 1 : !old.has_manifest && !old.data_folders.empty()) {
      locked->sync();
      delete_unused(old, old.link ? old.link->id : "");
    }
    folder_.files->make_folder(data().path);
    in_use_ = lock_folder(data(), Lock::kShared);
  } catch (...) {
    abort();
    throw;
  }
}

Draft::~Draft() { abort(); }

void Draft::abort() noexcept {
  if (may_be_live_) return;
  ignoring_failure([&] { delete_data(data()); });
  if (made_folder_) ignoring_failure([&] { folder_.files->remove(folder_.path); });
}

CheckpointInfo Draft::commit(const Manifest& manifest) {
  if (may_be_live_) throw InvalidArgument("commit: it has been called before");
  const std::string path = folder_ / kManifestName;
  const std::string text = encode(manifest);
  if (text.size() > kMaxManifestBytes) {
    throw CheckpointError(path, "it would be too long: raise chunk_bytes, or use fewer slices");
  }
  CheckpointInfo info = info_of(decode(text, path));

  const std::string uncommitted = data() / kUncommittedName;
  {
    const std::unique_ptr<File> file = folder_.files->create(uncommitted);
    write_all(*file, text.data(), text.size());
    file->sync();
  }
  in_use_->sync();

  const std::unique_ptr<File> locked = lock_folder(folder_, Lock::kExclusive);
  const Occupant old = check_occupant();
  // A rank may have written to a disk of its own. Without locks, another save may have tidied up.
  check_sizes(data(), all_chunks(manifest));
  if (!old.has_manifest) sync_ancestors();
  locked->sync();       // The data folder must be there before the manifest that names it.
  may_be_live_ = true;  // Over a network, even a rename that fails may have happened.
  folder_.files->rename(uncommitted, path);
  locked->sync();
  in_use_.reset();
  delete_unused(old, link_.id);
  return info;
}

Draft::Occupant Draft::check_occupant() const {
  Occupant old;
  std::optional<std::string> stranger;
  for (const Listed& listed : folder_.files->list(folder_.path)) {
    if (is_data_folder(listed)) {
      old.data_folders.push_back(listed.name);
    } else if (listed.name == kManifestName) {
      old.has_manifest = true;
    } else {
      stranger = listed.name;
    }
  }

  if (!old.has_manifest) {
    for (const std::string& name : old.data_folders) {
      const std::vector<Listed> files = folder_.files->list(folder_ / name);
      if (!std::all_of(files.begin(), files.end(), is_our_file)) stranger = name;
    }
    if (stranger) refuse(folder_, "it is not a checkpoint, and holds " + *stranger);
    return old;
  }

  const std::string text = read_manifest_text(folder_);
  if (!has_marker(text)) refuse(folder_, "it is not a checkpoint: its manifest is not EmberKV's");
  ignoring_failure([&] { old.link = decode(text, kManifestName).link; });
  if (link_.is_delta()) check_delta_may_replace(old.link);
  return old;
}

void Draft::check_delta_may_replace(const std::optional<Link>& old) const {
  const std::string remedy = ": give each delta a path of its own";
  if (!old) refuse(folder_, "it may be a checkpoint that this delta needs" + remedy);
  if (!old->is_delta()) refuse(folder_, "it is a full checkpoint" + remedy);
  if (old->base == link_.base && std::count(failed_.begin(), failed_.end(), old->id) == 0) {
    refuse(folder_, "it is delta " + std::to_string(old->sequence) + " of the same chain" + remedy);
  }
}

/// All of them, since a save that was killed may have made some and synced none.
void Draft::sync_ancestors() const {
  for (std::filesystem::path path = folder_.path; path.has_relative_path();) {
    path = path.parent_path();
    try {
      folder_.files->open_folder(path)->sync();
    } catch (const CheckpointError& error) {
      // Such a folder is not one that a save has changed.
      if (error.error_number() != EACCES && error.error_number() != EROFS) throw;
    }
  }
}

void Draft::delete_unused(const Occupant& occupant, const std::string& live_id) const {
  for (const std::string& name : occupant.data_folders) {
    ignoring_failure([&] {
      if (name == kDataPrefix + live_id) return;
      const std::unique_ptr<File> unused = folder_.files->open_folder(folder_ / name);
      if (unused->lock(Lock::kExclusiveIfFree)) delete_data(folder_.inner(name));
    });
  }
}

}  // namespace emberkv::detail::checkpoint
