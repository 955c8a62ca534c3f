// HierarchicalKV's constants, its tags for GPU architectures, and its interface for files.
#pragma once

#include <cstddef>
#include <cstdint>

#include "merlin/debug.hpp"
#include "merlin/options.hpp"

namespace nv::merlin {

inline constexpr std::uint64_t MAX_SCORE = ~std::uint64_t{0};
inline constexpr std::uint64_t EMPTY_SCORE = 0;

/// For functors that skip empty slots. No key is reserved here, and no functor sees an empty slot.
template <class K>
__host__ __device__ constexpr bool IS_RESERVED_KEY(K /*key*/) {
  return false;
}

/// The tags change nothing: the library's build chooses the architectures.
template <int kCapability>
struct Sm {
  static constexpr int kComputeCapability = kCapability;
};
using Sm70 = Sm<70>;
using Sm72 = Sm<72>;
using Sm75 = Sm<75>;
using Sm80 = Sm<80>;
using Sm86 = Sm<86>;
using Sm90 = Sm<90>;

template <class K, class S>
using EraseIfPredict = bool (*)(const K& key, S& score, const K& pattern, const S& threshold);

/// Where a table is saved or loaded from. The arrays are on the host, with room for n entries.
template <class K, class V, class S>
class BaseKVFile {
 public:
  virtual ~BaseKVFile() = default;

  /// Returns how many entries it read: 0 at the end. Scores that it does not fill are 0.
  virtual std::size_t read(std::size_t n, std::size_t dim, K* keys, V* vectors, S* scores) = 0;

  /// Returns how many entries it wrote. Fewer than n makes the save throw.
  virtual std::size_t write(std::size_t n, std::size_t dim, const K* keys, const V* vectors,
                            const S* scores) = 0;
};

}  // namespace nv::merlin
