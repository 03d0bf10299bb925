// The CUDA features that the kernels use. The tests put a host emulation of the same few names in
// their place (tests/emulation), so that this source and its launch code run without a GPU.
#pragma once

#include <assert.h>
#include <math.h>

#include <stdexcept>
#include <string>

#include "common/context.h"

#ifdef __CUDACC__
namespace disen::gpu {

template <class... Parameters, class... Arguments>
void start(Context& context, void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
           const Arguments&... arguments) {
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(context.stream())>>>(arguments...);
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(std::string("a disen_ops kernel failed to launch: ") +
                             cudaGetErrorString(error));
  }
}

// The block's one T in shared memory.
template <class T>
__device__ __forceinline__ T& shared() {
  __shared__ T value;
  return value;
}

}  // namespace disen::gpu
#else
#include "emulation.h"
#endif

namespace disen::gpu {

constexpr int kThreads = 256;
constexpr int kWarp = 32;

template <class... Parameters, class... Arguments>
void launch(Context& context, void (*kernel)(Parameters...), int64_t blocks,
            const Arguments&... arguments) {
  if (blocks > INT32_MAX)
    throw std::invalid_argument("the input needs more blocks than a CUDA grid has");
  if (blocks > 0) start(context, kernel, blocks, kThreads, arguments...);
}

__device__ __forceinline__ int64_t thread_index() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

template <class Body>
__global__ void each_kernel(int64_t count, Body body) {
  if (thread_index() < count) body(thread_index());
}

// body(i) for each i below count, a thread each.
template <class Body>
void for_each(Context& context, int64_t count, Body body) {
  launch(context, each_kernel<Body>, ceil_div(count, kThreads), count, body);
}

// Neighbouring lanes of a warp that work on one row. Their number is a power of two.
struct Group {
  int lanes;

  static Group covering(int64_t values) {
    int lanes = 1;
    while (lanes < kWarp && lanes < values) lanes *= 2;
    return {lanes};
  }
  __device__ int lane() const { return threadIdx.x & (lanes - 1); }

  // Combines the lanes' values in a fixed order. Every lane must call it, and gets the result.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) const {
    const unsigned mask = (~0u >> (kWarp - lanes)) << (threadIdx.x % kWarp - lane());
    for (int offset = lanes / 2; offset > 0; offset /= 2) {
      value = combine(value, __shfl_xor_sync(mask, value, offset));
    }
    return value;
  }
  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  __device__ float dot(const float* a, const float* b, int64_t width) const {
    float total = 0;
    for (int64_t at = lane(); at < width; at += lanes) total += a[at] * b[at];
    return sum(total);
  }
};

template <class Body>
__global__ void group_kernel(int64_t count, Group group, Body body) {
  const int64_t item = thread_index() >> (__ffs(group.lanes) - 1);
  if (item < count) body(item, group);
}

// body(i, group) for each i below count, on every lane of a group.
template <class Body>
void for_groups(Context& context, int64_t count, Group group, Body body) {
  launch(context, group_kernel<Body>, ceil_div(count * group.lanes, kThreads), count, group, body);
}

// V floats that move in one load.
template <int V>
struct alignas(4 * V) Pack {
  float at[V];
};

template <int V>
__device__ __forceinline__ Pack<V> load(const float* from) {
  return *reinterpret_cast<const Pack<V>*>(from);
}

}  // namespace disen::gpu
