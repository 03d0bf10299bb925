// The vector type of one instruction set. The build compiles each CPU kernel once per set, into
// the namespace DISEN_BACKEND, with DISEN_LANES floats a vector.
//
// Nothing here or in a CPU kernel may use the standard library's inline functions: the linker
// keeps one copy of those, and it could be the AVX-512 one.
#pragma once

#include "common/context.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define DISEN_INLINE inline __attribute__((always_inline))
#define DISEN_LAMBDA __attribute__((always_inline))
#define DISEN_UNROLL _Pragma("GCC unroll 16")
#define DISEN_AVX512 (DISEN_LANES == 16 && __AVX512F__)
#define DISEN_AVX2 (DISEN_LANES == 8 && __AVX2__)

namespace disen::DISEN_BACKEND {

constexpr int kLanes = DISEN_LANES;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float Quad __attribute__((vector_size(16)));
typedef Vec UnalignedVec __attribute__((aligned(4)));
typedef Quad UnalignedQuad __attribute__((aligned(4)));

DISEN_INLINE Vec splat(float value) { return value - Vec{}; }
DISEN_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
DISEN_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// The first `count` lanes of a vector, for the end of a row whose width is no multiple of kLanes.
class Prefix {
 public:
  DISEN_INLINE explicit Prefix(int64_t count) : count_(smaller(count, kLanes)) {
    DISEN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) mask_[lane] = lane;
    mask_ = mask_ < count_;
  }

  // Lanes past the prefix are zero, and their memory is not touched.
  DISEN_INLINE Vec load(const float* from) const {
#if DISEN_AVX512
    return _mm512_maskz_loadu_ps((1u << count_) - 1, from);
#elif DISEN_AVX2
    return _mm256_maskload_ps(from, (__m256i)mask_);
#else
    if (count_ == kLanes) return DISEN_BACKEND::load(from);
    Vec value{};
    DISEN_UNROLL
    for (int lane = 0; lane < kLanes - 1; ++lane) {
      if (lane < count_) value[lane] = from[lane];
    }
    return value;
#endif
  }

  DISEN_INLINE void store(float* to, Vec value) const {
#if DISEN_AVX512
    _mm512_mask_storeu_ps(to, (1u << count_) - 1, value);
#elif DISEN_AVX2
    count_ == kLanes ? DISEN_BACKEND::store(to, value)
                     : _mm256_maskstore_ps(to, (__m256i)mask_, value);
#else
    if (count_ == kLanes) return DISEN_BACKEND::store(to, value);
    DISEN_UNROLL
    for (int lane = 0; lane < kLanes - 1; ++lane) {
      if (lane < count_) to[lane] = value[lane];
    }
#endif
  }

  DISEN_INLINE Vec keep(Vec value) const { return (Vec)((Ints)value & mask_); }

 private:
  int count_;
  Ints mask_{};
};

// A whole vector, with Prefix's interface.
struct Whole {
  DISEN_INLINE Vec load(const float* from) const { return DISEN_BACKEND::load(from); }
  DISEN_INLINE void store(float* to, Vec value) const { DISEN_BACKEND::store(to, value); }
  DISEN_INLINE Vec keep(Vec value) const { return value; }
};

// Calls body(start, part) for each vector of a row; `part` loads and stores it.
template <class Body>
DISEN_INLINE void for_vectors(int64_t width, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) body(at, Whole{});
  if (at < width) body(at, Prefix(width - at));
}

// The larger of the two; `value` if it is NaN.
DISEN_INLINE Vec at_least(Vec floor, Vec value) {
#if DISEN_AVX512
  return _mm512_max_ps(floor, value);
#elif DISEN_AVX2
  return _mm256_max_ps(floor, value);
#else
  return floor > value ? floor : value;
#endif
}

// Bit i is set unless value[i] <= bound[i], so also for a NaN.
DISEN_INLINE uint32_t lanes_above(Vec value, Vec bound) {
#if DISEN_AVX512
  return _mm512_cmp_ps_mask(value, bound, _CMP_NLE_UQ);
#elif DISEN_AVX2
  return _mm256_movemask_ps(_mm256_cmp_ps(value, bound, _CMP_NLE_UQ));
#elif DISEN_LANES == 4 && __SSE2__
  return _mm_movemask_ps(_mm_cmpnle_ps(value, bound));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint32_t{!(value[lane] <= bound[lane])} << lane;
  return bits;
#endif
}

// Whether a comparison held in every lane.
DISEN_INLINE bool all_lanes(Ints holds) {
#if DISEN_AVX2
  return _mm256_movemask_ps((Vec)holds) == 0xff;
#else
  return lanes_above((Vec)holds, Vec{}) == (1u << kLanes) - 1;  // true is all ones, a NaN
#endif
}

// Lanes 0 to 3 are a's, and 4 to 7 are b's.
template <int... kPicks>
DISEN_INLINE Quad shuffle(Quad a, Quad b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPicks...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kPicks...});
#endif
}

DISEN_INLINE float sum_lanes(Vec value) {
  auto part = [&](int at) { return Quad{value[at], value[at + 1], value[at + 2], value[at + 3]}; };
  Quad quad = part(0);
  if constexpr (kLanes >= 8) quad += part(4);
  if constexpr (kLanes == 16) quad += part(8) + part(12);
  quad += shuffle<2, 3, 2, 3>(quad, quad);
  return quad[0] + quad[1];
}

DISEN_INLINE void transpose(Quad (&rows)[4]) {
  const Quad a = shuffle<0, 4, 1, 5>(rows[0], rows[1]), b = shuffle<0, 4, 1, 5>(rows[2], rows[3]);
  const Quad c = shuffle<2, 6, 3, 7>(rows[0], rows[1]), d = shuffle<2, 6, 3, 7>(rows[2], rows[3]);
  rows[0] = shuffle<0, 1, 4, 5>(a, b), rows[1] = shuffle<2, 3, 6, 7>(a, b);
  rows[2] = shuffle<0, 1, 4, 5>(c, d), rows[3] = shuffle<2, 3, 6, 7>(c, d);
}

DISEN_INLINE float dot(const float* a, const float* b, int64_t width) {
  Vec sum{};
  if (width >= 4 * kLanes) {  // one chain of additions would wait on itself
    Vec sums[4] = {};
    for (; width >= 4 * kLanes; width -= 4 * kLanes, a += 4 * kLanes, b += 4 * kLanes) {
      DISEN_UNROLL
      for (int v = 0; v < 4; ++v) sums[v] += load(a + v * kLanes) * load(b + v * kLanes);
    }
    sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for_vectors(width, [&](int64_t at, auto part) { sum += part.load(a + at) * part.load(b + at); });
  return sum_lanes(sum);
}

// to = scale * from
DISEN_INLINE void scale_row(float* to, const float* from, float scale, int64_t width) {
  for_vectors(width,
              [&](int64_t at, auto part) { part.store(to + at, part.load(from + at) * scale); });
}

// to += scale * from
DISEN_INLINE void add_row(float* to, const float* from, float scale, int64_t width) {
  for_vectors(width, [&](int64_t at, auto part) {
    part.store(to + at, part.load(to + at) + part.load(from + at) * scale);
  });
}

DISEN_INLINE void prefetch(const float* from, int64_t count) {
  for (int64_t at = 0; at < count; at += 16) __builtin_prefetch(from + at);
}

DISEN_INLINE void clear(float* to, int64_t count) {
  __builtin_memset(to, 0, count * sizeof(float));
}

}  // namespace disen::DISEN_BACKEND
