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
constexpr int kWarps = 4;  // in a block of the kernels that work by warps
constexpr int kWarpThreads = kWarps * kWarp;
constexpr unsigned kAllLanes = ~0u;

template <class... Parameters, class... Arguments>
void launch_blocks(Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
                   const Arguments&... arguments) {
  if (blocks > INT32_MAX)
    throw std::invalid_argument("the input needs more blocks than a CUDA grid has");
  if (blocks > 0) start(context, kernel, blocks, threads, arguments...);
}

template <class Kernel, class... Arguments>
void launch(Context& context, Kernel kernel, int64_t blocks, const Arguments&... arguments) {
  launch_blocks(context, kernel, blocks, kThreads, arguments...);
}

template <class Kernel, class... Arguments>
void launch_warps(Context& context, Kernel kernel, int64_t warps, const Arguments&... arguments) {
  if (warps > INT32_MAX) throw std::invalid_argument("the input needs 2^31 warps or more");
  launch_blocks(context, kernel, ceil_div(warps, kWarps), kWarpThreads, arguments...);
}

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

// Under launch_warps. The shuffle tells the compiler that a branch on it cannot split a warp.
__device__ __forceinline__ unsigned warp_index() {
  return blockIdx.x * kWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
}

// Takes the next of `count` coordinates off a flat index.
__device__ __forceinline__ int next_index(unsigned& index, unsigned count) {
  const int taken = index % count;
  index /= count;
  return taken;
}

// body(i) for each i below N, so that the arrays which it indexes stay in registers.
template <int N, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i) body(i);
}

// V values that move in one load.
template <int V, class T = float>
struct alignas(sizeof(T) * V) Pack {
  T at[V];
};

template <int V>
__device__ __forceinline__ Pack<V> load(const float* from) {
  return *reinterpret_cast<const Pack<V>*>(from);
}

template <int V>
__device__ __forceinline__ void store(float* to, const Pack<V>& values) {
  *reinterpret_cast<Pack<V>*>(to) = values;
}

// A gathered row's address takes one instruction, given a stride that passed require_narrow.
__device__ __forceinline__ const float* row_of(const float* table, unsigned row, unsigned stride) {
  return reinterpret_cast<const float*>(reinterpret_cast<const char*>(table) +
                                        uint64_t{row} * (stride * 4u));
}

inline void require_narrow(int64_t stride) {
  if (stride >> 30) throw std::invalid_argument("on a GPU, a row must have fewer than 2^30 values");
}

// Whether rows this wide, in all of these tables, can move four floats at a time.
template <class... Pointers>
bool can_pack(int64_t width, Pointers... tables) {
  return width % 4 == 0 && (reinterpret_cast<uintptr_t>(tables) | ...) % 16 == 0;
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

template <class Body>
__global__ void __launch_bounds__(kWarpThreads) warp_kernel(unsigned count, Body body) {
  const unsigned index = warp_index();
  if (index < count) body(index);
}

// body(i) for each i below count, on every lane of a warp.
template <class Body>
void for_warps(Context& context, int64_t count, Body body) {
  launch_warps(context, warp_kernel<Body>, count, static_cast<unsigned>(count), body);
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
  __device__ unsigned mask() const {
    return (kAllLanes >> (kWarp - lanes)) << (gpu::lane() - lane());
  }
  // Makes what each lane has written visible to the others.
  __device__ void sync() const { __syncwarp(mask()); }

  // Combines the lanes' values in a fixed order. Every lane must call it, and gets the result.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) const {
    for (int offset = lanes / 2; offset > 0; offset /= 2) {
      value = combine(value, __shfl_xor_sync(mask(), value, offset));
    }
    return value;
  }
  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  __device__ float max(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }
  __device__ float dot(const float* a, const float* b, int64_t width) const {
    float total = 0;
#pragma unroll 1
    for (int64_t at = lane(); at < width; at += lanes) total += a[at] * b[at];
    return sum(total);
  }
  // own . table[row] for four rows, whose loads are all in flight at once. A negative row is not
  // read.
  template <int V>
  __device__ __forceinline__ Pack<4> dots(const float* own, const float* table,
                                          const int (&rows)[4], int stride, int width) const {
    Pack<4> sums{};
#pragma unroll 1
    for (int column = lane() * V; column < width; column += lanes * V) {
      const Pack<V> mine = load<V>(own + column);
      Pack<V> theirs[4];
      unrolled<4>([&](int i) {
        theirs[i] = rows[i] < 0 ? Pack<V>{} : load<V>(row_of(table + column, rows[i], stride));
      });
      unrolled<4 * V>(
          [&](int at) { sums.at[at / V] += mine.at[at % V] * theirs[at / V].at[at % V]; });
    }
    for (int offset = lanes / 2; offset > 0; offset /= 2) {
      unrolled<4>([&](int i) { sums.at[i] += __shfl_xor_sync(mask(), sums.at[i], offset); });
    }
    return sums;
  }
};

// With no bounds, the compiler saves registers by waiting for each gather before the next.
template <class Body>
__global__ void __launch_bounds__(kThreads, 4) group_kernel(int64_t count, Group group, Body body) {
  const int64_t item = thread_index() >> (__ffs(group.lanes) - 1);
  if (item < count) body(item, group);
}

// body(i, group) for each i below count, on every lane of a group.
template <class Body>
void for_groups(Context& context, int64_t count, Group group, Body body) {
  launch(context, group_kernel<Body>, ceil_div(count * group.lanes, kThreads), count, group, body);
}

}  // namespace disen::gpu
