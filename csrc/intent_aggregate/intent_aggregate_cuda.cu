// DisCo's layer: one sparse pass for all intents, then [x + m, x * m] @ [w1; w2] as a tile product
// whose loads form the inputs. Arithmetic sets the speed.
#include "common/sparse.cuh"
#include "common/tile.cuh"
#include "intent_aggregate/intent_aggregate.h"
#include "propagate/propagate.h"

namespace disen::gpu {

void run(Context&, const PropagateArgs&);
void run(Context&, const PropagateBackwardArgs&);

// [x + m, x * m]
struct LayerInputs {
  Selection rows;
  int64_t width;
  const float *x, *message;

  __device__ float operator()(int64_t place, int64_t input) const {
    const int64_t column = input < width ? input : input - width;
    const float own = x[row_at(rows, place) * width + column], m = message[place * width + column];
    return input < width ? own + m : own * m;
  }
};

// Where entry `at` of [w1; w2], as [2 width, outputs], lies in its own weight.
__device__ inline int64_t weight_index(const AggregateLayer& layer, int64_t at) {
  const int64_t outputs = layer.heads * layer.head_width, input = at / outputs % layer.width,
                output = at % outputs;
  return (output / layer.head_width * layer.width + input) * layer.head_width +
         output % layer.head_width;
}

const float* stacked_weights(Context& context, const AggregateLayer& layer) {
  const int64_t half = layer.width * layer.heads * layer.head_width;
  float* stacked = scratch<float>(context, 2 * half);
  for_each(context, 2 * half, [=] __device__(int64_t at) {
    stacked[at] = (at < half ? layer.w1 : layer.w2)[weight_index(layer, at)];
  });
  return stacked;
}

void run(Context& context, const IntentAggregateArgs& args) {
  const int64_t width = args.layer.width, outputs = args.layer.heads * args.layer.head_width;
  const int64_t words = sign_words(outputs);
  run(context, PropagateArgs{args.graph, args.rows, 1, width, args.weight, args.x, args.message});
  const float* weights = stacked_weights(context, args.layer);
  multiply<Along::kDepth, Along::kRows>(
      context, args.rows.count, outputs, 2 * width,
      LayerInputs{args.rows, width, args.x, args.message},
      [=] __device__(int64_t output, int64_t input) { return weights[input * outputs + output]; },
      args.out);
  for_groups(context, args.rows.count * words, Group{kWarp},
             [=] __device__(int64_t word, Group group) {
               const int64_t output = word % words * kWarp + group.lane(),
                             at = word / words * outputs + output;
               const bool positive = output < outputs && !(args.out[at] <= 0);
               if (output < outputs && !positive) args.out[at] *= args.layer.negative_slope;
               const unsigned bits = group.reduce(unsigned{positive} << group.lane(),
                                                  [](unsigned a, unsigned b) { return a | b; });
               if (group.lane() == 0) args.positive[word] = bits;
             });
}

// The gradient before the activation.
struct LinearGradient {
  int64_t outputs;
  float slope;
  const float* grad;
  const uint32_t* positive;

  __device__ float operator()(int64_t place, int64_t output) const {
    const bool passed =
        positive[place * sign_words(outputs) + output / kWarp] >> output % kWarp & 1;
    return grad[place * outputs + output] * (passed ? 1.0f : slope);
  }
};

void run(Context& context, const IntentAggregateBackwardArgs& args) {
  const int64_t width = args.layer.width, outputs = args.layer.heads * args.layer.head_width;
  const int64_t count = args.rows.count, half = width * outputs;
  const LayerInputs inputs{args.rows, width, args.x, args.message};
  const LinearGradient grad{outputs, args.layer.negative_slope, args.grad, args.positive};
  float* grad_stacked = scratch<float>(context, 2 * half);
  multiply<Along::kRows, Along::kRows>(
      context, 2 * width, outputs, count,
      [=] __device__(int64_t input, int64_t place) { return inputs(place, input); },
      [=] __device__(int64_t output, int64_t place) { return grad(place, output); }, grad_stacked);
  for_each(context, 2 * half, [=] __device__(int64_t at) {
    (at < half ? args.grad_w1 : args.grad_w2)[weight_index(args.layer, at)] = grad_stacked[at];
  });

  const float* weights = stacked_weights(context, args.layer);
  float* grad_inputs = scratch<float>(context, count * 2 * width);
  multiply<Along::kDepth, Along::kDepth>(
      context, count, 2 * width, outputs, grad,
      [=] __device__(int64_t input, int64_t output) { return weights[input * outputs + output]; },
      grad_inputs);
  float *grad_message = scratch<float>(context, count * width),
        *grad_own = scratch<float>(context, count * width);
  for_each(context, count * width, [=] __device__(int64_t at) {
    const int64_t place = at / width, column = at % width;
    const float added = grad_inputs[at + place * width],
                multiplied = grad_inputs[at + (place + 1) * width];
    grad_message[at] = added + multiplied * args.x[row_at(args.rows, place) * width + column];
    grad_own[at] = added + multiplied * args.message[at];
  });

  run(context,
      PropagateBackwardArgs{args.graph, args.rows, 1, width, args.weight, args.transposed_weight,
                            nullptr, grad_message, args.grad_x, nullptr});
  const Chosen chosen = choose(context, args.graph.forward, args.rows);
  const float* own = merge_repeats(context, chosen, grad_own, width);
  for_each(context, args.graph.forward.rows * width, [=] __device__(int64_t at) {
    const int64_t place = chosen.find(at / width);
    if (place >= 0) args.grad_x[at] += own[place * width + at % width];
  });
}

}  // namespace disen::gpu
