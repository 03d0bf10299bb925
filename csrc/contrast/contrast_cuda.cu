// InfoNCE in two sweeps over the pairs, of two tile products each: one by anchor, for the loss and
// the anchors' gradient, and one by negative, so that no gradient needs atomics.
#include "common/pairs.cuh"
#include "contrast/contrast.h"

namespace disen::gpu {

void run(Context& context, const ContrastArgs& args) {
  const int64_t width = args.width;
  const Table anchors{args.anchor, args.rows, args.heads, width};
  const Table negatives{args.negative, args.negatives, args.heads, width};
  const Softmax norm = softmax(context, anchors, negatives, args.inverse_temperature * kLog2E, true,
                               args.grad_anchor);
  if (args.grad_negative) {
    mix(context, {args.negatives, anchors, args.grad_negative, nullptr},
        [=] __device__(Pairs pairs) {
          const Cells<> cosines = pairs.scores(negatives, anchors);
          return pairs.map(args.negatives, args.rows, [&](int64_t, int64_t row, int i, int j) {
            return norm.probability(row, cosines.at[i][j]) *
                   (weight_of(args, row) * args.inverse_temperature);
          });
        });
  }
  for_groups(context, args.rows * args.heads, Group::covering(width),
             [=] __device__(int64_t item, Group group) {
               const int64_t row = item / args.heads, start = item * width;
               const float agreement = group.dot(args.anchor + start, args.positive + start, width);
               if (group.lane() == 0)
                 args.loss[item] =
                     contrast_loss(args, row, norm.top(item), norm.totals[item], agreement);
               const float pull = weight_of(args, row) * args.inverse_temperature;
               for (int64_t at = start + group.lane(); args.grad_anchor && at < start + width;
                    at += group.lanes) {
                 args.grad_anchor[at] = (args.grad_anchor[at] - args.positive[at]) * pull;
                 if (!args.grad_positive) continue;
                 const float pushed =
                     args.grad_positive == args.grad_negative ? args.grad_negative[at] : 0.0f;
                 args.grad_positive[at] = pushed - pull * args.anchor[at];
               }
             });
}

}  // namespace disen::gpu
