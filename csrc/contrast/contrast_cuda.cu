// InfoNCE in two sweeps over the pairs, of two products each: one by anchor, for the loss and the
// anchors' gradient, and one by negative, so that no gradient needs atomics.
#include "common/sweep.cuh"
#include "contrast/contrast.h"

namespace disen::gpu {

// Each anchor's pull on a negative. The queries are the negatives, and the keys the anchors.
struct Pushes {
  static constexpr bool kSoftmax = false, kTotals = false, kAhead = true;
  float scale;
  const float *tops, *factors;

  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    const PerColumn top(tops + pairs.first_key), factor(factors + pairs.first_key);
    Tile tile = pairs.template scores<true>();  // so that a top score cancels exactly
    Tile::each([&](int i, int j) {
      tile.at[i][j] = quick_exp2((tile.at[i][j] - top[j]) * scale) * factor[j];
    });
    return tile;
  }
};

void run(Context& context, const ContrastArgs& args) {
  const int64_t heads = args.heads, width = args.width;
  const bool exact = needs_exact(args.bf16, args.inverse_temperature);
  const Count rows{args.rows, args.count};
  const Count others{args.negatives, args.negative == args.positive ? args.count : nullptr};
  const int pulling = args.grad_anchor ? kValues : 0;
  const Laid anchors = lay_out(context, args.anchor, rows, heads, width,
                               kQueries | (args.grad_negative ? kKeys | kValues : 0));
  const Laid negatives = lay_out(context, args.negative, others, heads, width,
                                 kKeys | pulling | (args.grad_negative ? kQueries : 0));
  const Sums pulled = softmax(context, anchors, negatives, args.inverse_temperature, exact);

  float *tops = scratch<float>(context, 2 * rows.padded()), *factors = tops + rows.padded();
  for_groups(context, args.rows * heads, Group::covering(width),
             [=] __device__(int64_t item, Group group) {
               const int64_t row = item / heads, start = item * width;
               if (row >= rows.get()) {
                 if (group.lane() == 0) args.loss[item] = 0;
#pragma unroll 1
                 for (int64_t at = start + group.lane(); at < start + width; at += group.lanes) {
                   if (args.grad_anchor) args.grad_anchor[at] = 0;
                   if (args.grad_positive) args.grad_positive[at] = 0;
                 }
                 return;
               }
               const float share = args.count && args.mean ? 1.0f / rows.get() : 1.0f;
               const float pull = share * weight_of(args, row) * args.inverse_temperature;
               const float agreement = group.dot(args.anchor + start, args.positive + start, width);
               const Sums::Query query = pulled.of(row, item % heads);
               const float total = query.total();
               if (group.lane() == 0) {
                 args.loss[item] = share * contrast_loss(args, row, query.top * (kDown * kDown),
                                                         total, agreement);
                 if (args.grad_negative) tops[row] = query.top, factors[row] = pull / total;
               }
#pragma unroll 1
               for (int64_t column = group.lane(); args.grad_anchor && column < width;
                    column += group.lanes) {
                 const int64_t at = start + column;
                 args.grad_anchor[at] = (query.sum(column) / total - args.positive[at]) * pull;
                 if (args.grad_positive) args.grad_positive[at] = -pull * args.anchor[at];
               }
             });
  if (!args.grad_negative) return;

  const Sweep job{negatives, anchors};
  const Pushes pushes{pulled.scale, tops, factors};
  const Sums pushed =
      exact ? sweep<true>(context, job, pushes) : sweep<false>(context, job, pushes);
  for_groups(
      context, args.negatives, Group::covering(width), [=] __device__(int64_t row, Group group) {
        if (row >= others.get()) return;
        const Sums::Query query = pushed.of(row, 0);
#pragma unroll 1
        for (int64_t column = group.lane(); column < width; column += group.lanes) {
          float& grad = args.grad_negative[row * width + column];
          grad = query.sum(column) + (args.grad_negative == args.grad_positive ? grad : 0.0f);
        }
      });
}

}  // namespace disen::gpu
