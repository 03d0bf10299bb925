// The affinity walk. The transition matrix is written a tile at a time, and its powers go to cuBLAS
// through torch. T @ z needs no matrix: each step computes the affinities again.
#include "affinity_walk/affinity_walk.h"
#include "common/sweep.cuh"

namespace disen::gpu {

// Distances come from float32 differences: the Gram matrix would leave 1e-3 between equal rows.
struct Affinities {
  static constexpr bool kSoftmax = false, kTotals = true, kAhead = false;
  Walk walk;
  int64_t padded;
  const float* columns;  // z as [heads, width, padded]

  __device__ __forceinline__ Tile at(int64_t head, int64_t top, int64_t left) const {
    Tile tile{};
    const float* column = columns + head * walk.width * padded;
#pragma unroll 2
    for (int64_t k = 0; k < walk.width; ++k, column += padded) {
      const PerColumn theirs(column + left);
      unrolled<4>([&](int i) {
        const float own = column[top + Tile::row(i)];
        unrolled<8>([&](int j) { tile.at[i][j] += (own - theirs[j]) * (own - theirs[j]); });
      });
    }
    const float scale = -walk.inverse_temperature * kLog2E;
    if (!walk.squared) Tile::each([&](int i, int j) { tile.at[i][j] = quick_sqrt(tile.at[i][j]); });
    Tile::each([&](int i, int j) { tile.at[i][j] = quick_exp2(tile.at[i][j] * scale); });
    return tile;
  }

  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    return at(pairs.head, pairs.first_query, pairs.first_key);
  }
};

Affinities affinities_of(Context& context, const Walk& walk) {
  const int64_t padded = round_up(walk.rows, kTile), stride = walk.heads * walk.width;
  float* columns = scratch<float>(context, stride * padded);
  for_each(context, stride * padded, [=] __device__(int64_t at) {
    columns[at] = at % padded < walk.rows ? walk.z[at % padded * stride + at / padded] : 0.0f;
  });
  return {walk, padded, columns};
}

void run(Context& context, const AffinityWalkArgs& args) {
  const Walk& walk = args.walk;
  const int64_t rows = walk.rows, size = walk.heads * rows * rows, tiles = ceil_div(rows, kTile);
  if (size == 0) return;
  float* transition = scratch<float>(context, size);
  const Affinities affinities = affinities_of(context, walk);
  for_warps(context, walk.heads * tiles * tiles, [=] __device__(unsigned index) {
    const int64_t left = next_index(index, tiles) * kTile, top = next_index(index, tiles) * kTile;
    Output{transition + index * rows * rows, rows, rows, rows}.write(
        affinities.at(index, top, left), top, left);
  });
  for_groups(context, walk.heads * rows, Group{kWarp}, [=] __device__(int64_t row, Group group) {
    float *values = transition + row * rows, sum = 0;
#pragma unroll 1
    for (int64_t at = group.lane(); at < rows; at += kWarp) sum += values[at];
    sum = group.sum(sum);
#pragma unroll 1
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
  const Walk walk = args.walk;
  const Affinities affinities = affinities_of(context, walk);
  const Laid values = lay_out(context, walk.z, {walk.rows}, walk.heads, walk.width, kValues);
  Sums sums;
  for (int64_t step = 0; step < walk.steps; ++step) {
    if (step) lay_out(context, args.out, walk.width, values);
    sums = sweep<true>(context, {values, values}, affinities, step ? &sums : nullptr);
    const float stay = step + 1 < walk.steps ? 0 : walk.alpha;
    for_groups(context, walk.rows * walk.heads, Group::covering(walk.width),
               [=] __device__(int64_t item, Group group) {
                 const Sums::Query query = sums.of(item / walk.heads, item % walk.heads);
                 const float degree = query.total();
#pragma unroll 1
                 for (int64_t column = group.lane(); column < walk.width; column += group.lanes) {
                   const int64_t at = item * walk.width + column;
                   args.out[at] = stay * walk.z[at] + (1 - stay) * (query.sum(column) / degree);
                 }
               });
  }
}

}  // namespace disen::gpu
