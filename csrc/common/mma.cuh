// The instructions under the dense kernels. Like device.cuh, this has a host emulation.
//
// A word holds two float16 values. All 32 lanes of a warp must call mma and transpose together.
#pragma once

#include "common/device.cuh"

#ifdef __CUDACC__
#include <cuda_fp16.h>

namespace disen::gpu {

__device__ __forceinline__ uint32_t to_halves(float first, float second) {
  const __half2 pair = __floats2half2_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ float half_at(uint32_t word, int place) {
  const __half2 pair = reinterpret_cast<const __half2&>(word);
  return place ? __high2float(pair) : __low2float(pair);
}

// Within two units in the last place, and 0 below 2^-126.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within one unit in the last place, and with no branch.
__device__ __forceinline__ float quick_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// c [16, 8] += a [16, 16] @ b [8, 16].T, in the register layout of PTX's m16n8k16.
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
}

// Comes between a run of mma and the use of its sums. It is free on a GPU; the emulation runs them
// all here, which spares it a switch of fibres for each.
__device__ __forceinline__ void finish_mma() {}

// Transposes an [8, 8] matrix of which each lane holds one word.
__device__ __forceinline__ uint32_t transpose(uint32_t word) {
  uint32_t moved;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(moved) : "r"(word));
  return moved;
}

}  // namespace disen::gpu
#else
#include "tensor_cores.h"
#endif
