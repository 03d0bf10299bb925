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
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;

void __syncthreads();
uint64_t exchange_bits(unsigned mask, uint64_t bits, int offset);
void* shared_memory(const void* key, size_t bytes);
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int offset) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = exchange_bits(mask, bits, offset);
  memcpy(&value, &bits, sizeof value);
  return value;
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
