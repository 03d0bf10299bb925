// DisCo's layer: one sparse pass for all intents, then [x + m, x * m] @ [w1; w2] as one product.
// Its loads form the inputs and its stores apply the activation, so neither is ever in memory.
//
// The inputs alternate 16 sums with the 16 products of the same columns, which puts both in a lane.
#include "common/multiply.cuh"
#include "intent_aggregate/intent_aggregate.h"
#include "propagate/propagate.cuh"

namespace disen::gpu {

constexpr int kHalfTile = kTile / 2;

struct Layer : AggregateLayer {
  __host__ __device__ int64_t inputs() const { return 2 * round_up(width, kHalfTile); }
  __host__ __device__ int64_t outputs() const { return heads * head_width; }

  // The entry of w1 or w2, or of their gradients, between an input and an output; null for padding.
  template <class Float>
  __device__ Float* entry(Float* first, Float* second, int64_t input, int64_t output) const {
    const int64_t column = input / kTile * kHalfTile + input % kHalfTile;
    if (column >= width) return nullptr;
    return (input % kTile < kHalfTile ? first : second) +
           (output / head_width * width + column) * head_width + output % head_width;
  }
};

struct Weights {
  Matrix matrix;

  __device__ __forceinline__ Tile operator()(int64_t top, int64_t left) const {
    return matrix.read(top, left);
  }
};

// [inputs, outputs], or its transpose.
Weights stack_weights(Context& context, const Layer& layer, bool by_input) {
  const int64_t rows = by_input ? layer.inputs() : layer.outputs();
  const int64_t width = by_input ? layer.outputs() : layer.inputs();
  float* stacked = scratch<float>(context, rows * width);
  for_each(context, rows * width, [=] __device__(int64_t at) {
    const int64_t row = at / width, column = at % width;
    const float* weight =
        layer.entry(layer.w1, layer.w2, by_input ? row : column, by_input ? column : row);
    stacked[at] = weight ? *weight : 0.0f;
  });
  return {{stacked, rows, width, width}};
}

struct Inputs {
  Matrix x, message;

  Inputs(const float* nodes, const float* messages, Selection rows, int64_t width)
      : x{nodes, rows.count, width, width, rows.ids}, message{messages, rows.count, width, width} {}

  // x in the first half, and m in the second.
  __device__ __forceinline__ Tile terms(int64_t top, int64_t left) const {
    Tile tile;
    x.read(tile, 0, top, left / 2);
    message.read(tile, 1, top, left / 2);
    return tile;
  }
  __device__ __forceinline__ Tile operator()(int64_t top, int64_t left) const {
    const Tile both = terms(top, left);
    Tile tile;
    Tile::each([&](int i, int j) {
      const float own = both.at[i][j % 4], m = both.at[i][4 + j % 4];
      tile.at[i][j] = j < 4 ? own + m : own * m;
    });
    return tile;
  }
};

void run(Context& context, const IntentAggregateArgs& args) {
  const Layer layer{args.layer};
  const int64_t count = args.rows.count, outputs = layer.outputs();
  run(context,
      PropagateArgs{args.graph, args.rows, 1, layer.width, args.weight, args.x, args.message});
  multiply<false>(context, {count, outputs, layer.inputs(), !args.bf16},
                  Inputs(args.x, args.message, args.rows, layer.width),
                  stack_weights(context, layer, false),
                  [=] __device__(Tile& tile, int64_t top, int64_t left, int64_t) {
                    if (left >= outputs) return;
                    unrolled<4>([&](int i) {
                      uint32_t signs = 0;
                      unrolled<8>([&](int j) {
                        const bool positive = !(tile.at[i][j] <= 0);
                        signs |= uint32_t{positive} << Tile::column(j);
                        tile.at[i][j] *= positive ? 1.0f : layer.negative_slope;
                      });
                      signs |= __shfl_xor_sync(kAllLanes, signs, 1);
                      signs |= __shfl_xor_sync(kAllLanes, signs, 2);
                      const int64_t row = top + Tile::row(i);
                      if (lane() % 4 == 0 && row < count)
                        args.positive[row * sign_words(outputs) + left / kTile] = signs;
                    });
                    Output{args.out, count, outputs, outputs}.write(tile, top, left);
                  });
}

// The gradient before the activation.
struct LinearGradient {
  Matrix grad;
  const uint32_t* positive;
  float slope;

  __device__ __forceinline__ Tile operator()(int64_t top, int64_t left) const {
    Tile tile = grad.read(top, left);
    unrolled<4>([&](int i) {
      const int64_t row = top + Tile::row(i);
      const bool exists = row < grad.rows && left < grad.width;
      const uint32_t word = exists ? positive[row * sign_words(grad.width) + left / kTile] : 0;
      const uint32_t signs = word >> Tile::column(0);
      unrolled<8>([&](int j) {
        if (!(signs >> (j / 4 * kHalfTile + j % 4) & 1)) tile.at[i][j] *= slope;
      });
    });
    return tile;
  }
};

void run(Context& context, const IntentAggregateBackwardArgs& args) {
  constexpr int64_t kEnoughBlocks = 1056;
  const Layer layer{args.layer};
  const int64_t count = args.rows.count, width = layer.width, outputs = layer.outputs();
  const Inputs inputs(args.x, args.message, args.rows, width);
  const LinearGradient grad{
      {args.grad, count, outputs, outputs}, args.positive, layer.negative_slope};

  Product over_rows{layer.inputs(), outputs, count, !args.bf16};
  over_rows.splits = splits_for(over_rows.blocks_down() * over_rows.blocks_across(),
                                ceil_div(count, kTile), kEnoughBlocks);
  const int64_t size = layer.inputs() * outputs;
  float* parts = scratch<float>(context, over_rows.splits * size);
  multiply<true>(context, over_rows, inputs, grad,
                 [=] __device__(Tile& tile, int64_t top, int64_t left, int64_t split) {
                   Output{parts + split * size, layer.inputs(), outputs, outputs}.write(tile, top,
                                                                                        left);
                 });
  add_parts(context, parts, over_rows.splits, size, [=] __device__(int64_t at, float sum) {
    if (float* to = layer.entry(args.grad_w1, args.grad_w2, at / outputs, at % outputs)) *to = sum;
  });

  float* grad_message = scratch<float>(context, count * width);
  float* grad_own = args.rows.ids ? scratch<float>(context, count * width) : args.grad_x;
  multiply<false>(context, {count, layer.inputs(), outputs, !args.bf16}, grad,
                  stack_weights(context, layer, true),
                  [=] __device__(Tile& tile, int64_t top, int64_t left, int64_t) {
                    Tile both = inputs.terms(top, left);
                    Tile::each([&](int i, int j) {
                      both.at[i][j] = tile.at[i][j % 4] + tile.at[i][4 + j % 4] * both.at[i][j];
                    });
                    Output{grad_message, count, width, width}.write(both, 0, top, left / 2);
                    Output{grad_own, count, width, width}.write(both, 1, top, left / 2);
                  });

  const Chosen chosen = choose(context, args.graph.forward, args.rows);
  if (args.rows.ids) {
    const float* own = merge_repeats(context, chosen, grad_own, width);
    for_each(context, args.graph.forward.rows * width, [=] __device__(int64_t at) {
      const int64_t place = chosen.find(at / width);
      args.grad_x[at] = place < 0 ? 0.0f : own[place * width + at % width];
    });
  }
  pull_back(context,
            {args.graph, args.rows, 1, width, args.weight, args.transposed_weight, nullptr,
             merge_repeats(context, chosen, grad_message, width), args.grad_x, nullptr},
            chosen, true);
}

}  // namespace disen::gpu
