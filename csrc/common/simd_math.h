// Vector exp2, log2 and square root. The polynomials are minimax fits with errors below 1e-7.
#pragma once

#include "common/simd.h"

namespace disen::DISEN_BACKEND {

// 2^x for x from -127 to 127. Exactly 1 at 0, exactly 0 below -126.5, and NaN for NaN.
// The coarse one errs by 1e-4, as 16-bit products do.
template <bool kCoarse = false>
DISEN_INLINE Vec exp2_in_range(Vec x) {
  constexpr float kRound = 12582912.0f + 127.0f;  // leaves round(x) + 127 in the low bits
  const Vec rounded = x + kRound;
  const Vec fraction = x - (rounded - kRound);
  Vec power;
  if constexpr (kCoarse) {
    power = (fraction * 0.0550091019f + 0.24221098f) * fraction + 0.693282888f;
  } else {
    power = fraction * 0.00132647352f + 0.00967151754f;
    power = power * fraction + 0.0555073377f;
    power = power * fraction + 0.24022242f;
    power = power * fraction + 0.693146978f;
  }
  power = power * fraction + 1.0f;
  return power * (Vec)((Bits)rounded << 23);
}

// The same for any x up to 127.
DISEN_INLINE Vec exp2(Vec x) { return exp2_in_range(at_least(splat(-127.0f), x)); }

// log2(x) for a positive normal x, and NaN for NaN.
DISEN_INLINE Vec log2(Vec x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;  // centres the mantissa on 1
  const Ints exponent = (Ints)((Bits)x - kRootHalf) >> 23;
  const Vec offset = (Vec)((Bits)x - ((Bits)exponent << 23)) - 1.0f;
  Vec series = offset * -0.145745425f + 0.236892235f;
  series = series * offset - 0.250069478f;
  series = series * offset + 0.286707235f;
  series = series * offset - 0.360087161f;
  series = series * offset + 0.480939452f;
  series = series * offset - 0.72135715f;
  series = series * offset + 1.44269477f;
  return series * offset + __builtin_convertvector(exponent, Vec) + (x - x);
}

DISEN_INLINE Vec sqrt(Vec x) {
#if DISEN_AVX512
  return _mm512_maskz_sqrt_ps(0xffff, x);  // GCC 12 warns about the plain one
#elif DISEN_AVX2
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Flushes denormals to zero on this thread while in scope. Softmax tails produce many, and x86
// cores can take a hundred times longer over each.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
 public:
  FlushDenormals() {}
#endif
};

}  // namespace disen::DISEN_BACKEND
