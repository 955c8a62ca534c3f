// What per-key logic needs from the hardware. With float16.h, this is the only place where code
// that both backends compile asks which one it is on.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
/// Marks a function that runs on both backends.
#define EMBERKV_SHARED __host__ __device__
#else
#define EMBERKV_SHARED
#endif

/// Keeps a function that is seldom called from crowding the loop around it.
#define EMBERKV_RARE __attribute__((noinline))

/// States an invariant. The CPU backend checks it in debug and sanitizer builds.
#ifdef __CUDA_ARCH__
#define EMBERKV_ASSERT(condition)
#else
#define EMBERKV_ASSERT(condition) assert(condition)
#endif

#define EMBERKV_PRAGMA(text) _Pragma(#text)
#ifdef __CUDA_ARCH__
#define EMBERKV_UNROLL(n) EMBERKV_PRAGMA(unroll n)
#elif defined(__CUDACC__)
#define EMBERKV_UNROLL(n)
#else
#define EMBERKV_UNROLL(n) EMBERKV_PRAGMA(GCC unroll n)
#endif

namespace emberkv::detail {

using std::int64_t;
using std::size_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

#ifdef __CUDA_ARCH__
inline constexpr bool kOnGpu = true;
#else
inline constexpr bool kOnGpu = false;
#endif

template <class T>
EMBERKV_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EMBERKV_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

/// `condition ? a : b` without a branch. A CPU that guesses wrong drops the loads it had begun.
EMBERKV_SHARED constexpr uint32_t choose(bool condition, uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return condition ? a : b;
#else
  return b ^ ((a ^ b) & (0U - static_cast<uint32_t>(condition)));
#endif
}

EMBERKV_SHARED constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/// The last i below `count` whose rising value_at(i) is at most `limit`; 0 if there is none.
template <class T, class ValueAt>
EMBERKV_SHARED uint32_t last_not_above(uint32_t count, T limit, const ValueAt& value_at) {
  uint32_t low = 0;
  for (uint32_t high = count; high - low > 1;) {
    const uint32_t middle = low + (high - low) / 2;
    (limit < value_at(middle) ? high : low) = middle;
  }
  return low;
}

/// Makes every bit of the result depend on every bit of `x`. The constants are MurmurHash3's.
EMBERKV_SHARED constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 33)) * 0xff51afd7ed558ccd;
  x = (x ^ (x >> 33)) * 0xc4ceb9fe1a85ec53;
  return x ^ (x >> 33);
}

/// Maps a hash evenly onto [0, range), without dividing.
EMBERKV_SHARED inline uint32_t scale_hash(uint64_t hash, uint32_t range) {
  return static_cast<uint32_t>(((hash >> 32) * range + (((hash & 0xffffffff) * range) >> 32)) >>
                               32);
}

/// The number of bits that `x` needs: 0 for 0.
EMBERKV_SHARED inline int bit_width(uint64_t x) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(x));
#else
  return x == 0 ? 0 : 64 - __builtin_clzll(x);
#endif
}

EMBERKV_SHARED inline int bits_set(uint32_t x) {
#ifdef __CUDA_ARCH__
  return __popc(x);
#else
  return __builtin_popcount(x);
#endif
}

/// The index of the lowest bit that is set. There must be one.
EMBERKV_SHARED inline int lowest_bit(uint32_t x) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(x)) - 1;
#else
  return __builtin_ctz(x);
#endif
}

/// On a GPU these two take a tenth of the time. They may be off by a few units in the last place,
/// and take subnormal numbers for 0.
EMBERKV_SHARED inline float quick_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
#else
  return a / b;
#endif
}

EMBERKV_SHARED inline float quick_root(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_sqrtf(x);
#endif
}

/// Tells a GPU's compiler that a pointer that it has loaded is not into shared or local memory.
template <class T>
EMBERKV_SHARED T* in_global(T* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

/// Starts fetching a cache line that will be needed soon. A GPU hides the wait by other means.
EMBERKV_SHARED inline void prefetch_line([[maybe_unused]] const void* address) {
#ifndef __CUDA_ARCH__
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops calls to a function that does nothing but prefetch.
#endif
}

/// The same for a GPU, whose threads can be too few to hide it.
EMBERKV_SHARED inline void prefetch_on_gpu([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// Atomics are relaxed, because only the end of a pass orders anything. Each returns the old value.

/// Reads a word that other threads of this pass may be changing. The value may be stale.
template <class Word>
EMBERKV_SHARED Word peek(const Word* word) {
#ifdef __CUDA_ARCH__
  return *word;
#else
  return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

/// Writes a word that others may peek at.
template <class Word>
EMBERKV_SHARED void poke(Word* word, std::remove_cv_t<Word> value) {
#ifdef __CUDA_ARCH__
  *word = value;
#else
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

#ifdef __CUDA_ARCH__
/// Loads words 0 and 2 of a lane's own line. A request for both its halves costs no more than one
/// for either, so two neighbours that are here together ask for each line at once, and then trade.
__device__ inline void load_both_halves(const uint4* own, uint4 (&words)[4]) {
  uint32_t lane = 0;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  const uint32_t here = __activemask();
  const uint32_t pairs = (here & (here >> 1) & 0x55555555) * 3;
  const bool paired = (pairs >> lane & 1) != 0;
  const bool odd = lane % 2 != 0;

  const auto neighbours = [&](auto x) { return __shfl_xor_sync(here, x, 1); };
  const auto* other = reinterpret_cast<const uint4*>(neighbours(reinterpret_cast<uintptr_t>(own)));
  const uint4 first = *(!paired || !odd ? own : other + 2);
  const uint4 second = *(!paired || odd ? own + 2 : other);
  const uint4 given = odd ? first : second;
  const uint4 taken{neighbours(given.x), neighbours(given.y), neighbours(given.z),
                    neighbours(given.w)};
  words[0] = paired && odd ? taken : first;
  words[2] = paired && !odd ? taken : second;
}
#endif

/// A GPU's lanes read a line from memory faster in pairs, but not one that is likely in a cache.
/// They then also write to it more slowly.
enum class Intent { kRead, kReadAgain, kWrite };

/// Peeks at a whole cache line, which a GPU fetches with four loads, all in flight at once.
template <Intent kIntent, class Line>
EMBERKV_SHARED Line peek_line(const Line* line) {
  static_assert(sizeof(Line) == 64 && alignof(Line) == 64);
#ifdef __CUDA_ARCH__
  const auto* own = reinterpret_cast<const uint4*>(line);
  uint4 words[4];
  if constexpr (kIntent == Intent::kRead) {
    load_both_halves(own, words);
  } else {
    words[0] = own[0];
    words[2] = own[2];
  }
  words[1] = own[1];
  words[3] = own[3];
#else
  using AnyWord [[gnu::may_alias]] = uint64_t;
  uint64_t words[8];
  EMBERKV_UNROLL(8)
  for (int i = 0; i < 8; ++i) {
    words[i] = __atomic_load_n(reinterpret_cast<const AnyWord*>(line) + i, __ATOMIC_RELAXED);
  }
#endif
  Line copy;
  memcpy(&copy, words, sizeof(Line));
  return copy;
}

EMBERKV_SHARED inline uint32_t atomic_add(uint32_t* word, uint32_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(word, amount);
#else
  return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
#endif
}

EMBERKV_SHARED inline uint64_t atomic_add(uint64_t* word, uint64_t amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(word), amount);
#else
  return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
#endif
}

EMBERKV_SHARED inline uint32_t atomic_subtract(uint32_t* word, uint32_t amount) {
  return atomic_add(word, 0U - amount);
}

EMBERKV_SHARED inline uint32_t atomic_or(uint32_t* word, uint32_t bits) {
#ifdef __CUDA_ARCH__
  return atomicOr(word, bits);
#else
  return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
#endif
}

EMBERKV_SHARED inline uint32_t atomic_compare_swap(uint32_t* word, uint32_t expected,
                                                   uint32_t desired) {
#ifdef __CUDA_ARCH__
  return atomicCAS(word, expected, desired);
#else
  __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
#endif
}

/// For a word that no other thread uses. A GPU does this faster than a load and then a store.
template <class Word>
EMBERKV_SHARED Word exchange(Word* word, Word value) {
  static_assert(sizeof(Word) == sizeof(unsigned long long));
#ifdef __CUDA_ARCH__
  return static_cast<Word>(atomicExch(reinterpret_cast<unsigned long long*>(word), value));
#else
  return std::exchange(*word, value);
#endif
}

/// The same, if the word is as expected. Returns whether it was.
EMBERKV_SHARED inline bool exchange_if(uint64_t* word, uint64_t expected, uint64_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), expected, value) == expected;
#else
  if (*word != expected) return false;
  *word = value;
  return true;
#endif
}

template <class Word>
EMBERKV_SHARED Word atomic_max(Word* word, std::remove_cv_t<Word> value) {
#ifdef __CUDA_ARCH__
  using Native = std::conditional_t<sizeof(Word) == sizeof(unsigned), unsigned, unsigned long long>;
  return atomicMax(reinterpret_cast<Native*>(word), value);
#else
  Word seen = peek(word);
  while (seen < value && !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
  return seen;
#endif
}

// Rows move in pieces of 1 to 16 bytes, aligned to their size.

/// Whether bytes are likely to be needed again. Those of the caller's buffers are not, and on a GPU
/// they would push the index and the hot rows out of the cache.
enum class Reuse { kLikely, kNever };

#ifdef __CUDA_ARCH__
template <size_t kBytes>
struct MachineWord;
// clang-format off
template <> struct MachineWord<1> { using Type = unsigned char; };
template <> struct MachineWord<2> { using Type = unsigned short; };
template <> struct MachineWord<4> { using Type = unsigned; };
template <> struct MachineWord<8> { using Type = uint2; };
template <> struct MachineWord<16> { using Type = uint4; };
// clang-format on
#endif

template <class Piece, Reuse kReuse = Reuse::kLikely>
EMBERKV_SHARED Piece load_piece(const std::byte* row, size_t index) {
  Piece piece;
#ifdef __CUDA_ARCH__
  const auto* source = reinterpret_cast<const typename MachineWord<sizeof(Piece)>::Type*>(row);
  const auto word = kReuse == Reuse::kNever ? __ldcs(source + index) : source[index];
  memcpy(&piece, &word, sizeof(Piece));
#else
  std::memcpy(&piece, row + index * sizeof(Piece), sizeof(Piece));
#endif
  return piece;
}

template <Reuse kReuse = Reuse::kLikely, class Piece>
EMBERKV_SHARED void store_piece(std::byte* row, size_t index, const Piece& piece) {
#ifdef __CUDA_ARCH__
  typename MachineWord<sizeof(Piece)>::Type word;
  memcpy(&word, &piece, sizeof(Piece));
  auto* target = reinterpret_cast<decltype(word)*>(row) + index;
  if (kReuse == Reuse::kNever) {
    __stcs(target, word);
  } else {
    *target = word;
  }
#else
  std::memcpy(row + index * sizeof(Piece), &piece, sizeof(Piece));
#endif
}

}  // namespace emberkv::detail
