// The shared-memory tile product under every dense CUDA kernel.
//
// A block computes 64 rows by 64 (or 32) columns, and each thread keeps 4 by 4 (or 2) in registers.
// Operands are functions of (row, k), so whatever forms them is fused into the load.
#pragma once

#include "common/device.cuh"

namespace disen::gpu {

constexpr int kTile = 64;
constexpr int kSide = 16;  // threads a side
constexpr int kEach = kTile / kSide;
constexpr int kDepthStep = 16;
constexpr int kPadded = kTile + 4;  // keeps 16-byte alignment, and spreads a column over the banks

// One thread's part of a tile.
template <int N = kEach>
struct Cells {
  float at[kEach][N];

  __device__ static int row(int i) { return threadIdx.x / kSide * kEach + i; }
  __device__ static int column(int j) { return threadIdx.x % kSide * N + j; }

  // body(i, j) for each of this thread's cells.
  template <class Body>
  __device__ __forceinline__ static void each(Body body) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int j = 0; j < N; ++j) body(i, j);
    }
  }
};

// Which index of an operand is contiguous in memory, and so goes to neighbouring threads.
enum class Along { kDepth, kRows };

struct MultiplyAdd {
  __device__ float operator()(float sum, float a, float b) const { return sum + a * b; }
};

struct alignas(16) Stage {
  float a[kDepthStep][kPadded], b[kDepthStep][kPadded];
};

template <Along kAlong, int kRows, class Operand>
__device__ __forceinline__ void stage(float (*to)[kPadded], int64_t rows, int64_t first,
                                      int64_t depth, Operand operand) {
#pragma unroll
  for (int pass = 0; pass < kRows * kDepthStep / kThreads; ++pass) {
    const int at = pass * kThreads + threadIdx.x;
    const int row = kAlong == Along::kDepth ? at / kDepthStep : at % kRows;
    const int k = kAlong == Along::kDepth ? at % kDepthStep : at / kRows;
    to[k][row] = row < rows && first + k < depth ? operand(row, first + k) : 0.0f;
  }
}

// cells(i, j) = the sum over k below depth of a(i, k) * b(j, k). Past a_rows and b_rows the
// operands are zero, and are not called. The whole block must call it.
template <Along kA, Along kB, int N = kEach, class Step = MultiplyAdd, class A, class B>
__device__ __forceinline__ Cells<N> tile_product(int64_t depth, int64_t a_rows, A a, int64_t b_rows,
                                                 B b) {
  Stage& staged = shared<Stage>();
  Cells<N> cells{};
  for (int64_t first = 0; first < depth; first += kDepthStep) {
    stage<kA, kTile>(staged.a, a_rows, first, depth, a);
    stage<kB, kSide * N>(staged.b, b_rows, first, depth, b);
    __syncthreads();  // staged
#pragma unroll
    for (int k = 0; k < kDepthStep; ++k) {
      const Pack<kEach> left = load<kEach>(&staged.a[k][cells.row(0)]);
      const Pack<N> right = load<N>(&staged.b[k][cells.column(0)]);
      cells.each(
          [&](int i, int j) { cells.at[i][j] = Step{}(cells.at[i][j], left.at[i], right.at[j]); });
    }
    __syncthreads();  // read
  }
  return cells;
}

// A long sum is cut among blocks until they fill a large GPU. Only the sizes decide where, so the
// order of the additions is the same on every run.
struct Splits {
  int64_t count, length;

  Splits(int64_t blocks, int64_t depth) {
    constexpr int64_t kEnoughBlocks = 512;
    length = round_up(
        larger(ceil_div(depth, ceil_div(kEnoughBlocks, larger(blocks, 1))), 2 * kTile), kTile);
    count = larger(1, ceil_div(depth, length));
  }
};

// Takes the next of `count` coordinates off a flat block index.
__device__ __forceinline__ int64_t next_index(unsigned& index, int64_t count) {
  const unsigned taken = index % static_cast<unsigned>(count);
  index /= static_cast<unsigned>(count);
  return taken;
}

// Where blocks write parts [splits, size] of a sum, and the step that adds them into `out`.
class Parts {
 public:
  Parts(Context& context, float* out, int64_t splits, int64_t size)
      : out_(out),
        data_(splits > 1 && out ? scratch<float>(context, splits * size) : out),
        splits_(splits),
        size_(size) {}

  __device__ float* operator[](int64_t split) const { return data_ + split * size_; }

  void add(Context& context) const {
    if (data_ == out_) return;
    const Parts parts = *this;
    for_each(context, size_, [=] __device__(int64_t at) {
      float sum = 0;
      for (int64_t split = 0; split < parts.splits_; ++split) sum += parts[split][at];
      parts.out_[at] = sum;
    });
  }

 private:
  float *out_, *data_;
  int64_t splits_, size_;
};

template <Along kA, Along kB, class A, class B>
__global__ void __launch_bounds__(kThreads)
    multiply_kernel(int64_t rows, int64_t columns, int64_t depth, Splits splits, A a, B b,
                    Parts out) {
  unsigned index = blockIdx.x;
  const int64_t left = next_index(index, ceil_div(columns, kTile)) * kTile;
  const int64_t top = next_index(index, ceil_div(rows, kTile)) * kTile,
                first = index * splits.length;
  const Cells<> cells = tile_product<kA, kB>(
      smaller(splits.length, depth - first), rows - top,
      [&](int i, int64_t k) { return a(top + i, first + k); }, columns - left,
      [&](int j, int64_t k) { return b(left + j, first + k); });
  cells.each([&](int i, int j) {
    const int64_t row = top + cells.row(i), column = left + cells.column(j);
    if (row < rows && column < columns) out[index][row * columns + column] = cells.at[i][j];
  });
}

// out[i][j] = sum over k of a(i, k) * b(j, k)
template <Along kA, Along kB, class A, class B>
void multiply(Context& context, int64_t rows, int64_t columns, int64_t depth, A a, B b,
              float* out) {
  const int64_t tiles = ceil_div(rows, kTile) * ceil_div(columns, kTile);
  const Splits splits(tiles, depth);
  const Parts parts(context, out, splits.count, rows * columns);
  launch(context, multiply_kernel<kA, kB, A, B>, tiles * splits.count, rows, columns, depth, splits,
         a, b, parts);
  parts.add(context);
}

}  // namespace disen::gpu
