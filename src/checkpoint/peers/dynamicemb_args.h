// What a DynamicEmb dump's <table>_opt_args.json says, in our terms.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "emberkv/embedding_options.h"

namespace emberkv::detail::peers {

inline constexpr std::size_t kMaxArgsBytes = std::size_t{1} << 16;

struct DynamicEmbArgs {
  Optimizer optimizer;
  std::uint64_t steps = 0;
  Policy policy = Policy::kLru;
};

/// Errors name the `path`.
DynamicEmbArgs parse_dynamicemb_args(std::string_view text, const std::string& path);

}  // namespace emberkv::detail::peers
