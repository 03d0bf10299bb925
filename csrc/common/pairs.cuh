// Sums over all pairs of queries and keys, a tile at a time, with no matrix of pairs in memory.
//
// Arithmetic sets the speed. A block forms a tile of weights in registers, passes it through shared
// memory into a second product with the values, and moves on to its next tile of keys.
#pragma once

#include "common/tile.cuh"

namespace disen::gpu {

// [count, heads, width]
struct Table {
  const float* data;
  int64_t count, heads, width;

  __device__ const float* at(int64_t row, int64_t head) const {
    return data + (row * heads + head) * width;
  }
};

// One tile of pairs.
struct Pairs {
  int64_t head, first_query, first_key;

  __device__ int64_t query(int i) const { return first_query + Cells<>::row(i); }
  __device__ int64_t key(int j) const { return first_key + Cells<>::column(j); }

  template <class Step = MultiplyAdd>
  __device__ __forceinline__ Cells<> scores(const Table& queries, const Table& keys) const {
    return tile_product<Along::kDepth, Along::kDepth, kEach, Step>(
        queries.width, queries.count - first_query,
        [&](int i, int64_t k) { return queries.at(first_query + i, head)[k]; },
        keys.count - first_key, [&](int j, int64_t k) { return keys.at(first_key + j, head)[k]; });
  }

  // Sets each real pair's cell to value(query, key, i, j), and the rest to 0.
  template <class Value>
  __device__ __forceinline__ Cells<> map(int64_t queries, int64_t keys, Value value) const {
    Cells<> cells;
    cells.each([&](int i, int j) {
      cells.at[i][j] = query(i) < queries && key(j) < keys ? value(query(i), key(j), i, j) : 0.0f;
    });
    return cells;
  }
};

struct Mix {
  int64_t queries;
  Table values;   // one row a key; with a width of 0, only the totals are formed
  float* out;     // [queries, heads, width]: sum over keys of weight * value
  float* totals;  // [queries, heads]: sum over keys of weight; or null
};

struct alignas(16) WeightTile {
  float at[kTile][kPadded];
};

template <int N, class Weigh>
__global__ void __launch_bounds__(kThreads)
    mix_kernel(Mix job, int64_t strips, Splits splits, Weigh weigh, Parts out, Parts totals) {
  const Table& values = job.values;
  unsigned index = blockIdx.x;
  const int64_t left = next_index(index, strips) * N * kSide,
                head = next_index(index, values.heads);
  const int64_t top = next_index(index, ceil_div(job.queries, kTile)) * kTile;
  const int64_t end = smaller(values.count, (index + 1) * splits.length);
  WeightTile& tile = shared<WeightTile>();
  Cells<N> sums{};
  float total[kEach] = {};
  for (int64_t first = index * splits.length; first < end; first += kTile) {
    const Cells<> weights = weigh(Pairs{head, top, first});
    weights.each([&](int i, int j) {
      total[i] += tile.at[weights.row(i)][weights.column(j)] = weights.at[i][j];
    });
    if (values.width == 0) continue;
    __syncthreads();
    const Cells<N> part = tile_product<Along::kDepth, Along::kRows, N>(
        smaller(kTile, end - first), kTile, [&](int i, int64_t k) { return tile.at[i][k]; },
        values.width - left,
        [&](int j, int64_t k) { return values.at(first + k, head)[left + j]; });
    sums.each([&](int i, int j) { sums.at[i][j] += part.at[i][j]; });
  }
  sums.each([&](int i, int j) {
    const int64_t row = top + sums.row(i), column = left + sums.column(j),
                  at = row * values.heads + head;
    if (j == 0) total[i] = Group{kSide}.sum(total[i]);
    if (row >= job.queries) return;
    if (column < values.width) out[index][at * values.width + column] = sums.at[i][j];
    if (job.totals && column == 0) totals[index][at] = total[i];
  });
}

// weigh(pairs) returns a tile's weights, 0 outside the real pairs. The whole block calls it.
template <class Weigh>
void mix(Context& context, const Mix& job, Weigh weigh) {
  const Table& values = job.values;
  const bool narrow = values.width <= 2 * kSide;
  const int64_t strips = narrow ? 1 : ceil_div(values.width, kTile);
  const int64_t tiles = strips * values.heads * ceil_div(job.queries, kTile);
  const Splits splits(tiles, values.count);
  const Parts out(context, job.out, splits.count, job.queries * values.heads * values.width);
  const Parts totals(context, job.totals, splits.count, job.queries * values.heads);
  launch(context, narrow ? mix_kernel<2, Weigh> : mix_kernel<kEach, Weigh>, tiles * splits.count,
         job, strips, splits, weigh, out, totals);
  out.add(context);
  totals.add(context);
}

// A softmax over keys at 2^(scale * score), for each query and head.
struct Softmax {
  float scale;
  const float* tops;    // the largest scores; null where scores are bounded and 0 will do
  const float* totals;  // of the weights

  __device__ float top(int64_t at) const { return tops ? tops[at] : 0.0f; }
  __device__ float log2_weight(int64_t at, float score) const { return (score - top(at)) * scale; }
  __device__ float probability(int64_t at, float score) const {
    return exp2f(log2_weight(at, score)) / totals[at];
  }
};

// Also writes each query's softmax-weighted mean key to `mean`, unless that is null.
Softmax softmax(Context& context, Table queries, Table keys, float scale, bool cosines,
                float* mean);

// values[i][..] /= totals[i]
void divide_rows(Context& context, float* values, const float* totals, int64_t rows, int64_t width);

}  // namespace disen::gpu
