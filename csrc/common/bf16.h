// Tile products in bfloat16, with float32 sums.
//
// Two values that are neighbours along a product's depth share one float's place, so tile.h moves
// them as it moves floats, at half the depth. Only AVX-512 has the instruction. The other sets
// imitate it, slowly, so that any machine can test the kernels' layouts and accuracy.
#pragma once

#include "common/simd.h"

namespace disen::DISEN_BACKEND {

constexpr uint32_t kHighHalf = 0xffff0000;

struct DotPairs {
  static bool runs_here() {
#if DISEN_AVX512
    return __builtin_cpu_supports("avx512bf16");
#else
    return true;
#endif
  }

  DISEN_INLINE Vec operator()(Vec sum, Vec a, Vec b) const {
#if DISEN_AVX512
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (Vec)((Bits)a & kHighHalf) * (Vec)((Bits)b & kHighHalf);
    return sum + (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
#endif
  }
};

// A value's high half is then the nearest bfloat16. A NaN must have an empty low half.
DISEN_INLINE Vec nudged(Vec value) { return (Vec)((Bits)value + 0x8000); }

DISEN_INLINE Vec high_halves(Vec low, Vec high) {
  return (Vec)((Bits)low >> 16 | ((Bits)high & kHighHalf));
}

// to[i] = (low[i], high[i]) for i below `count`. Past `high_count`, high is taken to be zero.
inline void pair_up(const float* low, const float* high, int64_t count, int64_t high_count,
                    float* to) {
  auto rounded = [](Vec value) {
    return value == value ? nudged(value) : splat(__builtin_nanf(""));
  };
  for_vectors(count, [&](int64_t at, auto part) {
    const Vec second = Prefix(larger(0, high_count - at)).load(high + at);
    part.store(to + at, high_halves(rounded(part.load(low + at)), rounded(second)));
  });
}

// Pairs the two halves of an array of `count` rows, of `width` values each.
inline void pair_halves(const float* from, int64_t count, int64_t width, float* to) {
  const int64_t half = ceil_div(count, 2) * width;
  pair_up(from, from + half, half, count * width - half, to);
}

}  // namespace disen::DISEN_BACKEND
