#include "src/memory/available.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "emberkv/errors.h"
#include "emberkv/types.h"

namespace emberkv::detail {
namespace {

/// The number that follows `label` at the start of a line. An empty label asks for the first word.
std::optional<std::size_t> number_in(const char* path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::size_t available_bytes() {
  const auto kibibytes = number_in("/proc/meminfo", "MemAvailable:");
  const std::size_t on_machine = kibibytes ? *kibibytes * 1024 : kUnlimited;
  const auto limit = number_in("/sys/fs/cgroup/memory.max");
  if (!limit) return on_machine;

  // Cached files count as used, but the kernel drops them on demand.
  const auto stat = [](const char* label) {
    return number_in("/sys/fs/cgroup/memory.stat", label).value_or(0);
  };
  const std::size_t room = *limit + stat("active_file") + stat("inactive_file");
  const std::size_t used = number_in("/sys/fs/cgroup/memory.current").value_or(0);
  return std::min(on_machine, room - std::min(room, used));
}

}  // namespace

void require_available_host_memory(std::size_t bytes) {
  constexpr std::size_t kWorthAsking = std::size_t{64} << 20;
  if (bytes < kWorthAsking) return;
  const std::size_t available = available_bytes();
  if (bytes <= available) return;
  throw OutOfMemory(std::to_string(bytes) + " bytes of host memory are needed, and only " +
                    std::to_string(available) + " are available");
}

}  // namespace emberkv::detail
