// A checkpoint's folder: manifest.json, and the data-<id> folder that it names.
//
// docs/checkpoint-format.md says how saves and loads keep out of one another's way.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "src/checkpoint/format/file_system.h"
#include "src/checkpoint/format/manifest.h"

namespace emberkv::detail::checkpoint {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kDataPrefix = "data-";

inline Folder data_folder(const Folder& folder, const std::string& id) {
  return folder.inner(kDataPrefix + id);
}

/// For a name, so that a listing shows the numbers in order.
inline std::string padded_number(std::uint64_t number) {
  const std::string digits = std::to_string(number);
  return std::string(digits.size() < 6 ? 6 - digits.size() : 0, '0') + digits;
}

/// Reads no more than the first bytes of a file that lacks the marker.
std::string read_manifest_text(const Folder& folder);
Manifest read_manifest(const Folder& folder);

/// Whether the folder's manifest is still the one with that text. An empty text stands for none.
bool has_manifest(const Folder& folder, std::string_view text);

/// Opens a folder, and waits for its lock. On a network file system, only this host sees that.
std::unique_ptr<File> lock_folder(const Folder& folder, Lock lock);

/// A checkpoint that is being read. Its files stay, even if a save replaces it meanwhile.
class Opened {
 public:
  explicit Opened(const Location& location);

  const Manifest& manifest() const { return manifest_; }
  std::string manifest_path() const { return folder_ / kManifestName; }
  Folder data() const { return data_folder(folder_, manifest_.link.id); }

  /// Throws CheckpointError about the manifest.
  [[noreturn]] void fail(const std::string& cause) const;

 private:
  void lock_data();

  Folder folder_;
  Manifest manifest_;
  std::unique_ptr<File> in_use_;
  std::unique_ptr<File> first_file_;
};

}  // namespace emberkv::detail::checkpoint
