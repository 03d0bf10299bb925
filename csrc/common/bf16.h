// Rows in bfloat16, which halve a gather's traffic. One vector holds two, in its lanes' halves.
#pragma once

#include "common/simd.h"

namespace disen::DISEN_BACKEND {

DISEN_INLINE Vec pack_halves(Vec low, Vec high) {
  auto rounded = [](Vec value) {  // rounding a NaN up could carry into its sign
    return (Bits)(value == value ? value : splat(__builtin_nanf(""))) + 0x8000;
  };
  return (Vec)(rounded(low) >> 16 | (rounded(high) & 0xffff0000));
}

DISEN_INLINE Vec low_half(Vec both) { return (Vec)((Bits)both << 16); }
DISEN_INLINE Vec high_half(Vec both) { return (Vec)((Bits)both & 0xffff0000); }

}  // namespace disen::DISEN_BACKEND
