// What a kernel may ask of its caller: temporary memory, threads, and a little of torch.
#pragma once

#include <stdint.h>

// For maths shared by the back ends. Static, so that the linker cannot hand one instruction
// set's copy to another.
#ifdef __CUDACC__
#define DISEN_SHARED static __host__ __device__ __forceinline__
#else
#define DISEN_SHARED static inline __attribute__((always_inline))
#endif

namespace disen {

class Context {
 public:
  // Uninitialised memory on the op's device, 64-byte aligned, alive until the op returns.
  virtual void* allocate(int64_t bytes) = 0;
  virtual int threads() const = 0;
  // Calls body(closure, worker) once for each worker in [0, workers). The body must not throw.
  virtual void parallel(int workers, void (*body)(const void*, int), const void* closure) = 0;
  // Starts to replace some values by their sums over the ranks of a job, all of which must call it.
  // They must be left alone until await_sums.
  virtual void start_sum(float* values, int64_t count) = 0;
  virtual void await_sums() = 0;

  // The rest serves the CUDA kernels, and is queued on the stream with no wait.
  virtual void* stream() const = 0;
  // out = a @ b for [batch, size, size] matrices, by torch's own library.
  virtual void square_product(const float* a, const float* b, float* out, int64_t batch,
                              int64_t size) = 0;
  // Where each of the ids would come from in a stable sort.
  virtual const int64_t* sorting_order(const int64_t* ids, int64_t count) = 0;
};

template <class T>
static inline T* scratch(Context& context, int64_t count) {
  return static_cast<T*>(context.allocate(count * static_cast<int64_t>(sizeof(T))));
}

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.69314718055994531f;
constexpr float kLowest = -__FLT_MAX__;

// Up to this scale, 2^(scale * cosine) needs no maximum to stay far from float32's limits.
constexpr float kLargestBoundedScale = 40;

DISEN_SHARED int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
DISEN_SHARED int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
DISEN_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
DISEN_SHARED int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace disen
