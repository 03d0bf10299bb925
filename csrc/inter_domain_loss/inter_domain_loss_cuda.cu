// The inter-domain loss, with its mixture over intents in the log domain.
//
// A sweep normalises each intent's softmax. A warp for each tile of pairs then mixes the intents,
// and keeps the result, which is the size of `walk`, for the sweep that forms the gradients.
#include "common/sweep.cuh"
#include "inter_domain_loss/inter_domain_loss.h"

namespace disen::gpu {

struct Mixture {
  static constexpr bool kSoftmax = false, kTotals = true, kAhead = false;
  int64_t padded;
  float scale;
  float *tops, *shifts;  // [heads, padded]; a shift is log2(prior / total)
  Matrix walk;
  Pack<4>* logs;  // log2 of the mixture, a tile at a time; null for no gradients

  // This lane's first run of four in a tile. The others follow a warp apart.
  __device__ Pack<4>* logs_at(int64_t top, int64_t left) const {
    return logs + (top * padded + left * kTile) / 4 + lane();
  }

  // Turns one intent's scores into log2(prior * p).
  __device__ __forceinline__ void join(Tile& tile, int64_t head, int64_t first_query) const {
    unrolled<4>([&](int i) {
      const int64_t at = head * padded + first_query + Tile::row(i);
      const float top = tops[at], shift = shifts[at];
      unrolled<8>([&](int j) { tile.at[i][j] = fmaf(tile.at[i][j] - top, scale, shift); });
    });
  }

  // The posterior r.
  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    Tile tile = pairs.scores();
    join(tile, pairs.head, pairs.first_query);
    unrolled<8>([&](int run) {
      const Pack<4> mixed = logs_at(pairs.first_query, pairs.first_key)[run * kWarp];
      float* cells = &tile.at[run / 2][run % 2 * 4];
      unrolled<4>([&](int j) { cells[j] = quick_exp2(cells[j] - mixed.at[j]); });
    });
    const Tile steps = walk.read(pairs.first_query, pairs.first_key);
    Tile::each([&](int i, int j) { tile.at[i][j] *= steps.at[i][j]; });
    return tile;
  }
};

// losses [tiles, rows] gets each tile's part of sum_j walk * log2(mixture).
template <bool kExact>
__global__ void __launch_bounds__(kWarpThreads, 2)
    mix_kernel(Laid decoded, Laid target, Mixture mixture, float* losses) {
  const int64_t rows = decoded.count.most, tiles = decoded.count.tiles();
  unsigned index = warp_index();
  if (index >= tiles * tiles) return;
  const int64_t own = next_index(index, tiles), other = index;
  const int64_t top = own * kTile, left = other * kTile;
  Tile peak, total{};  // the mixture is total * 2^peak
  Tile::each([&](int i, int j) { peak.at[i][j] = kLowest; });
  for (int64_t head = 0; head < decoded.heads; ++head) {
    Tile joint = product<kExact>(decoded.queries + decoded.at(head, own),
                                 target.keys + target.at(head, other), decoded.chunks);
    mixture.join(joint, head, top);
    Tile::each([&](int i, int j) {
      const float rise = joint.at[i][j] - peak.at[i][j], ratio = quick_exp2(-fabsf(rise));
      total.at[i][j] = rise > 0 ? total.at[i][j] * ratio + 1 : total.at[i][j] + ratio;
      peak.at[i][j] = fmaxf(peak.at[i][j], joint.at[i][j]);
    });
  }
  Tile::each([&](int i, int j) { peak.at[i][j] += log2f(total.at[i][j]); });
  peak.fill_from(rows - left, 0);
  const Tile steps = mixture.walk.read(top, left);
  unrolled<4>([&](int i) {
    const int64_t row = top + Tile::row(i);
    float sum = 0;
    unrolled<8>([&](int j) { sum += steps.at[i][j] * peak.at[i][j]; });
    sum = row_sum(sum);
    if (lane() % 4 == 0 && row < rows) losses[other * rows + row] = sum;
  });
  if (!mixture.logs) return;
  unrolled<8>(
      [&](int run) { mixture.logs_at(top, left)[run * kWarp] = peak.run(run / 2, run % 2); });
}

void run(Context& context, const InterDomainArgs& args) {
  const int64_t rows = args.rows, heads = args.heads, width = args.width;
  const bool exact = needs_exact(args.bf16, args.inverse_temperature);
  const Count count{rows};
  const Laid decoded = lay_out(context, args.decoded, count, heads, width, kQueries);
  const Laid target =
      lay_out(context, args.target, count, heads, width, kKeys | (args.grad_decoded ? kValues : 0));
  const Sums under_p = softmax(context, decoded, target, args.inverse_temperature, exact);
  const Mixture mixture{
      count.padded(),
      under_p.scale,
      scratch<float>(context, under_p.size),
      scratch<float>(context, under_p.size),
      {args.walk, rows, rows, rows},
      args.grad_decoded ? scratch<Pack<4>>(context, count.padded() * count.padded() / 4) : nullptr};
  for_each(context, rows * heads, [=] __device__(int64_t item) {
    const Sums::Query query = under_p.of(item / heads, item % heads);
    mixture.tops[query.at] = query.top;
    mixture.shifts[query.at] = args.log_prior[item] * kLog2E - log2f(query.total());
  });

  float* losses = scratch<float>(context, count.tiles() * rows);
  launch_warps(context, exact ? mix_kernel<true> : mix_kernel<false>, count.tiles() * count.tiles(),
               decoded, target, mixture, losses);
  add_parts(context, losses, count.tiles(), rows,
            [=] __device__(int64_t row, float sum) { args.loss[row] = -args.weight * kLn2 * sum; });
  if (!args.grad_decoded) return;

  const Sweep job{decoded, target};
  const Sums under_r =
      exact ? sweep<true>(context, job, mixture) : sweep<false>(context, job, mixture);
  for_groups(context, rows * heads, Group::covering(width),
             [=] __device__(int64_t item, Group group) {
               const Sums::Query p = under_p.of(item / heads, item % heads),
                                 r = under_r.of(item / heads, item % heads);
               const float mass = r.total(), total = p.total();
               if (group.lane() == 0) args.grad_log_prior[item] = -args.weight * mass;
#pragma unroll 1
               for (int64_t column = group.lane(); column < width; column += group.lanes) {
                 args.grad_decoded[item * width + column] =
                     (mass * (p.sum(column) / total) - r.sum(column)) *
                     (args.weight * args.inverse_temperature);
               }
             });
}

}  // namespace disen::gpu
