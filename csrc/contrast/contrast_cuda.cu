// InfoNCE in two sweeps over the pairs, of two products each: one by anchor, for the loss and the
// anchors' gradient, and one by negative, so that no gradient needs atomics.
#include "common/reduce.cuh"
#include "common/sweep.cuh"
#include "contrast/contrast.h"

namespace disen::gpu {

// The scores of vectors of any length, and with pair i left out if asked.
struct Products {
  static constexpr bool kSoftmax = true, kAhead = false;
  const float* bounds;  // of the two tables, or null
  bool exclude;

  template <bool kSwapped = false, class Pairs>
  __device__ __forceinline__ Tile scores(const Pairs& pairs) const {
    Tile tile = pairs.template scores<kSwapped>();
    if (bounds) tile.scale(same(bounds[0] * bounds[1]));
    if (exclude && pairs.first_query == pairs.first_key) {
      Tile::each([&](int i, int j) {
        if (Tile::row(i) == Tile::column(j)) tile.at[i][j] = -INFINITY;
      });
    }
    return tile;
  }
  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    return scores(pairs);
  }
};

// Powers of two above the anchors' and the negatives' values.
const float* bounds_of(Context& context, const ContrastArgs& args, Count rows, Count others) {
  const int64_t stride = args.heads * args.width;
  const float* largest[2];
  for (int side = 0; side < 2; ++side) {
    const float* table = side ? args.negative : args.anchor;
    const Count count = side ? others : rows;
    largest[side] = reduce<Largest>(context, count.most * stride, [=] __device__(int64_t at) {
      const float size = at < count.get() * stride ? fabsf(table[at]) : 0.0f;
      return size < INFINITY ? size : 0.0f;  // so that an infinity spoils only its own scores
    });
  }
  float* bounds = scratch<float>(context, 2);
  const float *anchors = largest[0], *negatives = largest[1];
  for_each(context, 2, [=] __device__(int64_t side) {
    int exponent;
    frexpf(fmaxf(side ? *negatives : *anchors, 1e-15f), &exponent);
    bounds[side] = ldexpf(1, exponent);
  });
  return bounds;
}

// Each anchor's pull on a negative. The queries are the negatives, and the keys the anchors.
template <bool kPlain>
struct Pushes {
  static constexpr bool kSoftmax = false, kTotals = false, kAhead = kPlain;
  float scale;
  const float *tops, *factors;
  Products products;

  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    const PerColumn top(tops + pairs.first_key), factor(factors + pairs.first_key);
    // Swapped, so that a top score cancels exactly.
    Tile tile = kPlain ? pairs.template scores<true>() : products.scores<true>(pairs);
    Tile::each([&](int i, int j) {
      tile.at[i][j] = quick_exp2((tile.at[i][j] - top[j]) * scale) * factor[j];
    });
    return tile;
  }
};

void run(Context& context, const ContrastArgs& args) {
  const int64_t heads = args.heads, width = args.width;
  const bool exact = needs_exact(args.bf16 && args.units, args.inverse_temperature);
  const Count rows{args.rows, args.count};
  const Count others{args.negatives, args.paired ? args.count : nullptr};
  const int pulling = args.grad_anchor ? kValues : 0;
  const bool plain = args.units && !args.exclude;
  const float* bounds = args.units ? nullptr : bounds_of(context, args, rows, others);
  const Products products{bounds, args.exclude};
  const Laid anchors = lay_out(context, args.anchor, rows, heads, width,
                               kQueries | (args.grad_negative ? kKeys | kValues : 0), bounds);
  const Laid negatives =
      lay_out(context, args.negative, others, heads, width,
              kKeys | pulling | (args.grad_negative ? kQueries : 0), bounds ? bounds + 1 : nullptr);
  const Sums pulled =
      plain ? softmax(context, anchors, negatives, args.inverse_temperature, exact)
            : sweep(context, {anchors, negatives, score_scale(args.inverse_temperature)}, products,
                    exact);

  float *tops = scratch<float>(context, 2 * rows.padded()), *factors = tops + rows.padded();
  for_groups(context, args.rows * heads, Group::covering(width),
             [=] __device__(int64_t item, Group group) {
               const int64_t row = item / heads, start = item * width;
               if (row >= rows.get() || (args.exclude && rows.get() == 1)) {
                 if (args.grad_negative && group.lane() == 0) tops[row] = factors[row] = 0;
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
               const float agreement =
                   args.positive ? group.dot(args.anchor + start, args.positive + start, width) : 0;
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
                 const float own = args.positive ? args.positive[at] : 0;
                 args.grad_anchor[at] = (query.sum(column) / total * negatives.size() - own) * pull;
                 if (args.grad_positive) args.grad_positive[at] = -pull * args.anchor[at];
               }
             });
  if (!args.grad_negative) return;

  const Sweep job{negatives, anchors};
  const Sums pushed =
      plain ? sweep(context, job, Pushes<true>{pulled.scale, tops, factors}, exact)
            : sweep(context, job, Pushes<false>{pulled.scale, tops, factors, products}, exact);
  for_groups(context, args.negatives, Group::covering(width),
             [=] __device__(int64_t row, Group group) {
               if (row >= others.get()) return;
               const Sums::Query query = pushed.of(row, 0);
#pragma unroll 1
               for (int64_t column = group.lane(); column < width; column += group.lanes) {
                 float& grad = args.grad_negative[row * width + column];
                 grad = query.sum(column) * anchors.size() +
                        (args.grad_negative == args.grad_positive ? grad : 0.0f);
               }
             });
}

}  // namespace disen::gpu
