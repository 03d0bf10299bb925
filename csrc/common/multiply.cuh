// A matrix product whose factors are functions, so that whatever forms them is fused into the load.
//
// A block computes [64, 64], and each of its warps a tile. At each step of 32 in depth, a warp
// scales and splits one of the four factors, and shares it through shared memory.
#pragma once

#include "common/tile.cuh"

namespace disen::gpu {

struct Product {
  int64_t rows, columns, depth;
  bool exact;
  int64_t splits = 1;  // of the depth

  __host__ __device__ int64_t blocks_down() const { return ceil_div(rows, 2 * kTile); }
  __host__ __device__ int64_t blocks_across() const { return ceil_div(columns, 2 * kTile); }
};

struct Factors {
  Left a[2];
  Right b[2];
  float downs[kWarps][kTile];  // the scales of a's rows, then of b's
};

// Scales each of a tile's rows, or its columns, to the top of float16's range. Returns this lane's
// part in writing the inverse scales: that of the row or column at `place`.
template <bool kColumns>
__device__ __forceinline__ float scale_up(Tile& tile, int& place) {
  float down = 0;
  if constexpr (kColumns) {
    place = Tile::column(lane() / 4);
    unrolled<8>([&](int j) {
      float most = 0;
      unrolled<4>([&](int i) { most = fmaxf(most, fabsf(tile.at[i][j])); });
      unrolled<3>([&](int bit) { most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 4 << bit)); });
      const Scale scale(most);
      unrolled<4>([&](int i) { tile.at[i][j] *= scale.up; });
      if (j == lane() / 4) down = scale.down;
    });
  } else {
    place = Tile::row(lane() % 4);
    const Scales scales = Magnitudes().cover(tile).by_row();
    tile.scale(scales.up);
    unrolled<4>([&](int i) { down = i == lane() % 4 ? scales.down.at[i] : down; });
  }
  return down;
}

template <bool kExact, bool kDepthFirst, class A, class B, class Finish>
__global__ void __launch_bounds__(kWarpThreads, 3)
    multiply_kernel(Product job, A a, B b, Finish finish) {
  Factors& factors = shared<Factors>();
  const int warp = warp_index() % kWarps;
  unsigned index = blockIdx.x;
  const int64_t left = int64_t{next_index(index, job.blocks_across())} * 2 * kTile;
  const int64_t top = int64_t{next_index(index, job.blocks_down())} * 2 * kTile;
  const Range steps(ceil_div(job.depth, kTile), index, job.splits);
  const bool stages_a = warp < 2;
  const int64_t own = (stages_a ? top : left) + warp % 2 * kTile;
  const int of_a = warp / 2, of_b = warp % 2;
  Tile sum{};
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; ++step) {
    const int64_t deep = int64_t{step} * kTile;
    const int64_t down = kDepthFirst ? deep : own, across = kDepthFirst ? own : deep;
    Tile tile = stages_a ? a(down, across) : b(down, across);
    int place;
    const float inverse = scale_up<kDepthFirst>(tile, place);
    auto halves = Halves<kExact>::of(tile);
    if (kDepthFirst) halves = halves.transposed();
    __syncthreads();  // the last step is read
    stages_a ? factors.a[warp].put(halves) : factors.b[warp - 2].put(halves);
    factors.downs[warp][place] = inverse;
    __syncthreads();  // this one is staged
    const Tile part = product(factors.a[of_a].get<kExact>(), factors.b[of_b].get<kExact>());
    const PerColumn of_column(factors.downs[2 + of_b]);
    Tile::each([&](int i, int j) {
      sum.at[i][j] += part.at[i][j] * (factors.downs[of_a][Tile::row(i)] * of_column[j]);
    });
  }
  finish(sum, top + warp / 2 * kTile, left + warp % 2 * kTile, index);
}

// a @ b.T, or with kDepthFirst a.T @ b. a(top, left) and b(top, left) return tiles, with zeros past
// their edges. finish(tile, top, left, split) gets the result, which may lie past the edges too.
template <bool kDepthFirst, class A, class B, class Finish>
void multiply(Context& context, const Product& job, const A& a, const B& b, const Finish& finish) {
  launch_warps(context,
               job.exact ? multiply_kernel<true, kDepthFirst, A, B, Finish>
                         : multiply_kernel<false, kDepthFirst, A, B, Finish>,
               job.blocks_down() * job.blocks_across() * job.splits * kWarps, job, a, b, finish);
}

}  // namespace disen::gpu
