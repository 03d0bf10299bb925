// The affinity walk. The transition matrix is written a tile at a time, and its powers go to cuBLAS
// through torch. T @ z needs no matrix: each step computes the affinities again.
#include "affinity_walk/affinity_walk.h"
#include "common/pairs.cuh"

namespace disen::gpu {

// From differences: the Gram matrix would leave 1e-3 between equal rows.
struct SquaredDifference {
  __device__ float operator()(float sum, float a, float b) const { return sum + (a - b) * (a - b); }
};

struct Affinities {
  Walk walk;

  __device__ Cells<> operator()(Pairs pairs) const {
    const Table z{walk.z, walk.rows, walk.heads, walk.width};
    const Cells<> squares = pairs.scores<SquaredDifference>(z, z);
    return pairs.map(walk.rows, walk.rows, [&](int64_t, int64_t, int i, int j) {
      return expf(-(walk.squared ? squares.at[i][j] : sqrtf(squares.at[i][j])) *
                  walk.inverse_temperature);
    });
  }
};

__global__ void __launch_bounds__(kThreads) affinity_kernel(Walk walk, float* out) {
  unsigned index = blockIdx.x;
  const int64_t rows = walk.rows, left = next_index(index, ceil_div(rows, kTile)) * kTile;
  const int64_t top = next_index(index, ceil_div(rows, kTile)) * kTile;
  const Pairs pairs{index, top, left};
  const Cells<> cells = Affinities{walk}(pairs);
  cells.each([&](int i, int j) {
    if (pairs.query(i) >= rows || pairs.key(j) >= rows) return;
    out[(pairs.head * rows + pairs.query(i)) * rows + pairs.key(j)] = cells.at[i][j];
  });
}

void run(Context& context, const AffinityWalkArgs& args) {
  const Walk& walk = args.walk;
  const int64_t rows = walk.rows, size = walk.heads * rows * rows, tiles = ceil_div(rows, kTile);
  if (size == 0) return;
  float* transition = scratch<float>(context, size);
  launch(context, affinity_kernel, walk.heads * tiles * tiles, walk, transition);
  for_groups(context, walk.heads * rows, Group{kWarp}, [=] __device__(int64_t row, Group group) {
    float *values = transition + row * rows, sum = 0;
    for (int64_t at = group.lane(); at < rows; at += kWarp) sum += values[at];
    sum = group.sum(sum);
    for (int64_t at = group.lane(); at < rows; at += kWarp) values[at] /= sum;
  });
  float* const spare[2] = {
      args.out, is_power_of_two(walk.steps) ? transition : scratch<float>(context, size)};
  const float* power =
      matrix_power(transition, walk.steps, spare, [&](float* a, float* b, float* out) {
        context.square_product(a, b, out, walk.heads, rows);
        return out;
      });
  for_each(context, size, [=] __device__(int64_t at) {
    const float stay = at / rows % rows == at % rows ? args.walk.alpha : 0.0f;
    args.out[at] = stay + (1 - args.walk.alpha) * power[at];
  });
}

void run(Context& context, const WalkMeanArgs& args) {
  const Walk& walk = args.walk;
  const int64_t count = walk.rows * walk.heads, size = count * walk.width;
  float *between = scratch<float>(context, 2 * size), *degree = scratch<float>(context, count);
  const float* from = walk.z;
  for (int64_t step = 0; step < walk.steps; ++step) {
    float* to = between + step % 2 * size;
    mix(context,
        {walk.rows, {from, walk.rows, walk.heads, walk.width}, to, step ? nullptr : degree},
        Affinities{walk});
    divide_rows(context, to, degree, count, walk.width);
    from = to;
  }
  for_each(context, size, [=] __device__(int64_t at) {
    args.out[at] = args.walk.alpha * args.walk.z[at] + (1 - args.walk.alpha) * from[at];
  });
}

}  // namespace disen::gpu
