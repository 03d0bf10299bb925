// A host stand-in for the CUDA features that csrc/common/device.cuh uses. For tests only.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <functional>
#include <type_traits>

#include "common/context.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __ffs __builtin_ffs
#define __popc __builtin_popcount

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

void __syncthreads();
void __syncwarp(unsigned mask);
unsigned __ballot_sync(unsigned mask, bool vote);
uint32_t shuffle(unsigned mask, uint32_t bits, unsigned source);

// Waits until all the lanes of `mask` have come for the same `serve`, which then runs once, with
// each lane's `own` at that lane's index.
using Serve = void (*)(void* const* lanes, unsigned mask);
void meet(unsigned mask, Serve serve, void* own);

void* shared_memory(const void* key, size_t bytes);
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t __float_as_uint(float value) { return same_bits<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return same_bits<float>(bits); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source) {
  return same_bits<T>(shuffle(mask, same_bits<uint32_t>(value), source));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int offset) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ offset);
}

namespace disen::gpu {

template <class... Parameters, class... Arguments>
void start(Context&, void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
           const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  run_grid(blocks, threads, [&] { kernel(arguments...); });
}

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(shared_memory(&key, sizeof(T)));
}

}  // namespace disen::gpu
