// A host stand-in for the instructions of csrc/common/mma.cuh. For tests only.
#pragma once

#include <float.h>
#include <math.h>
#include <stdint.h>

namespace disen::gpu {

uint32_t to_halves(float first, float second);
float half_at(uint32_t word, int place);
void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
void finish_mma();
uint32_t transpose(uint32_t word);

inline float flushed(float x) { return fabsf(x) < FLT_MIN ? 0.0f : x; }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }
inline float quick_sqrt(float x) { return sqrtf(flushed(x)); }

}  // namespace disen::gpu
