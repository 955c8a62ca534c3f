// Entries on their way into or out of a table, with all that it keeps for them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "emberkv/types.h"

namespace emberkv::detail {

/// Dense arrays, each aligned for its elements. A use that needs only some leaves the others null.
struct Columns {
  std::size_t size = 0;
  Key* keys = nullptr;
  Score* scores = nullptr;
  std::uint32_t* pins = nullptr;
  std::uint32_t* numbers = nullptr;
  std::byte* rows = nullptr;
  std::byte* state = nullptr;       // If null, a reader skips it and a writer makes it fresh.
  std::uint32_t* epochs = nullptr;  // The same.
};

}  // namespace emberkv::detail
