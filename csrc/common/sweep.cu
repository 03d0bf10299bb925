#include "common/sweep.cuh"

namespace disen::gpu {

Laid lay_out(Context& context, const float* table, Count count, int64_t heads, int64_t width,
             int roles, const float* bound) {
  const int64_t chunks = ceil_div(width, kTile), size = heads * count.tiles() * chunks;
  const Laid laid{count,
                  heads,
                  chunks,
                  roles & kQueries ? scratch<Left>(context, size) : nullptr,
                  roles & kKeys ? scratch<Right>(context, size) : nullptr,
                  roles & kValues ? scratch<Right>(context, size) : nullptr,
                  bound};
  lay_out(context, table, width, laid);
  return laid;
}

void lay_out(Context& context, const float* table, int64_t width, const Laid& laid) {
  for_warps(context, laid.heads * laid.count.tiles() * laid.chunks, [=] __device__(unsigned at) {
    unsigned index = at;
    const int64_t left = int64_t{next_index(index, laid.chunks)} * kTile;
    const int64_t top = int64_t{next_index(index, laid.count.tiles())} * kTile;
    const Matrix head{table + index * width, laid.count.get(), width, laid.heads * width};
    if (top >= head.rows) return;
    const auto halves = Halves<true>::of(head.read(top, left), same(kUp / laid.size()));
    if (laid.queries) laid.queries[at].put(halves);
    if (laid.keys) laid.keys[at].put(halves);
    if (laid.values) laid.values[at].put(halves.transposed());
  });
}

Sums plan(Context& context, const Sweep& job, bool softmax, int64_t strips) {
  constexpr int64_t kEnoughWarps = 3072;
  const int64_t padded = job.queries.count.padded(), size = job.keys.heads * padded;
  const int64_t splits = splits_for(size / kTile * strips, job.keys.count.tiles(), kEnoughWarps);
  const int64_t width = job.keys.values ? job.keys.chunks * kTile : 0, rows = splits * size;
  float* totals = scratch<float>(context, rows * (2 + width));
  return {splits, padded,           size, width, job.scale, softmax ? totals + rows : nullptr,
          totals, totals + 2 * rows};
}

struct Cosines {
  static constexpr bool kSoftmax = true, kAhead = true;

  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    return pairs.scores();
  }
};

Sums softmax(Context& context, const Laid& queries, const Laid& keys, float inverse_temperature,
             bool exact) {
  const Sweep job{queries, keys, score_scale(inverse_temperature)};
  return sweep(context, job, Cosines{}, exact);
}

}  // namespace disen::gpu
