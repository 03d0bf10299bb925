#include "common/pairs.cuh"

namespace disen::gpu {

// A NaN is dropped here, and comes back in the weights.
__global__ void __launch_bounds__(kThreads) top_kernel(Table queries, Table keys, float* tops) {
  unsigned index = blockIdx.x;
  Pairs pairs{next_index(index, keys.heads), 0, 0};
  pairs.first_query = int64_t{index} * kTile;
  float top[kEach] = {kLowest, kLowest, kLowest, kLowest};
  for (; pairs.first_key < keys.count; pairs.first_key += kTile) {
    const Cells<> scores = pairs.scores(queries, keys);
    scores.each([&](int i, int j) {
      if (pairs.key(j) < keys.count) top[i] = fmaxf(top[i], scores.at[i][j]);
    });
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float best = Group{kSide}.reduce(top[i], [](float a, float b) { return fmaxf(a, b); });
    if (Group{kSide}.lane() == 0 && pairs.query(i) < queries.count) {
      tops[pairs.query(i) * keys.heads + pairs.head] = best;
    }
  }
}

void divide_rows(Context& context, float* values, const float* totals, int64_t rows,
                 int64_t width) {
  for_each(context, rows * width, [=] __device__(int64_t at) { values[at] /= totals[at / width]; });
}

Softmax softmax(Context& context, Table queries, Table keys, float scale, bool cosines,
                float* mean) {
  const int64_t count = queries.count * keys.heads;
  float* tops = cosines && scale <= kLargestBoundedScale ? nullptr : scratch<float>(context, count);
  float* totals = scratch<float>(context, count);
  if (tops)
    launch(context, top_kernel, ceil_div(queries.count, kTile) * keys.heads, queries, keys, tops);
  const Softmax result{scale, tops, totals};
  const Table values{keys.data, keys.count, keys.heads, mean ? keys.width : 0};
  mix(context, {queries.count, values, mean, totals}, [=] __device__(Pairs pairs) {
    const Cells<> scores = pairs.scores(queries, keys);
    return pairs.map(queries.count, keys.count, [&](int64_t query, int64_t, int i, int j) {
      return exp2f(result.log2_weight(query * keys.heads + pairs.head, scores.at[i][j]));
    });
  });
  divide_rows(context, mean, totals, count, values.width);
  return result;
}

}  // namespace disen::gpu
