// DisCo's layer. One sparse pass serves all intents; each task then multiplies its rows, while
// their messages are in cache, as [x + m, x * m] @ [w1; w2] with the intents side by side.
//
// Arithmetic sets the speed: one product forward and two backward, of 2 width x outputs a row.
#include "common/rounded.h"
#include "common/subgraph.h"
#include "intent_aggregate/intent_aggregate.h"
#include "propagate/propagate_cpu.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr int64_t kRows = 96;  // a block: whole tiles on every instruction set

// The layer's sizes. Inputs are x + m, then x * m, each padded to whole vectors.
struct Shape {
  int64_t width, half, inputs, outputs, padded_outputs;
  int64_t stride, output_stride;  // of a block's rows

  explicit Shape(const AggregateLayer& layer)
      : width(layer.width),
        half(round_up(width, kLanes)),
        inputs(2 * half),
        outputs(layer.heads * layer.head_width),
        padded_outputs(round_up(outputs, kLanes)),
        stride(spread_stride(inputs)),
        output_stride(spread_stride(padded_outputs)) {}
};

// body(input, output, which weight, index in it) for every entry of w1 and w2.
template <class Body>
void for_weights(const AggregateLayer& layer, Body body) {
  const int64_t half = Shape(layer).half;
  for (int which = 0; which < 2; ++which) {
    for (int64_t head = 0, index = 0; head < layer.heads; ++head) {
      for (int64_t input = 0; input < layer.width; ++input) {
        for (int64_t output = 0; output < layer.head_width; ++output) {
          body(which * half + input, head * layer.head_width + output, which, index++);
        }
      }
    }
  }
}

// [w1; w2] as [inputs, outputs], or its transpose: in float32, or rounded.
class Weights {
 public:
  Weights(Context& context, const AggregateLayer& layer, bool transposed, bool rounds)
      : depth_(transposed ? Shape(layer).outputs : Shape(layer).inputs),
        columns_(transposed ? Shape(layer).inputs : Shape(layer).padded_outputs),
        stride_(spread_stride(columns_)),
        data_(scratch<float>(context, (depth_ + 1) * stride_)),
        rounds_(rounds) {
    clear(data_, depth_ * stride_);
    for_weights(layer, [&](int64_t input, int64_t output, int which, int64_t index) {
      data_[transposed ? output * stride_ + input : input * stride_ + output] =
          (which ? layer.w2 : layer.w1)[index];
    });
    if (rounds) rounded().fill(data_, stride_);
  }

  // epilogue(row, column, vector) over block [count, stride] @ these. `spare` is as large as a
  // block.
  template <class Epilogue>
  DISEN_INLINE void multiply(const float* block, int64_t stride, int64_t count, float* spare,
                             Epilogue epilogue) const {
    if (!rounds_)
      return wide_product(count, columns_, depth_, {block, stride, 1}, {data_, stride_}, epilogue);
    rounded_product(RoundedRows(spare, count, depth_).fill(block, stride), rounded(), epilogue);
  }

 private:
  RoundedColumns rounded() const { return {data_, depth_, columns_}; }

  const int64_t depth_, columns_, stride_;
  float* const data_;
  const bool rounds_;
};

void form_inputs(const Shape& shape, Selection rows, const float* x, const float* message,
                 int64_t first, int64_t count, float* inputs) {
  for (int64_t row = first; row < first + count; ++row, inputs += shape.stride) {
    const float *own = x + row_at(rows, row) * shape.width, *m = message + row * shape.width;
    for_vectors(shape.width, [&](int64_t at, auto part) {
      store(inputs + at, part.load(own + at) + part.load(m + at));
      store(inputs + shape.half + at, part.load(own + at) * part.load(m + at));
    });
  }
}

void activate(const float* linear, int64_t outputs, float slope, float* out, uint32_t* positive) {
  uint32_t word = 0;
  for_vectors(outputs, [&](int64_t at, auto part) {
    const Vec value = load(linear + at);
    word = (at % 32 ? word : 0) | lanes_above(value, Vec{}) << at % 32;
    positive[at / 32] = word;
    part.store(out + at, value > 0 ? value : value * slope);
  });
}

void activate_backward(const float* grad, int64_t outputs, float slope, const uint32_t* positive,
                       float* to) {
  Bits lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1u << lane;
  for_vectors(outputs, [&](int64_t at, auto part) {
    const Vec value = part.load(grad + at);
    store(to + at, (lane_bits & positive[at / 32] >> at % 32) != 0 ? value : value * slope);
  });
}

// Returns the gradient for m. The gradient that reaches x directly goes to grad_own.
float* dense_backward(Context& context, const IntentAggregateBackwardArgs& args, float* grad_own) {
  const Shape shape(args.layer);
  const int64_t rows = args.rows.count, width = shape.width, outputs = shape.outputs;
  const int64_t sums_size = shape.inputs * shape.padded_outputs;
  const int workers = workers_for(context, ceil_div(rows, 24), 2.0 * rows * sums_size);
  const bool rounds = args.bf16 && DotPairs::is_quick();
  const Weights weights(context, args.layer, true, rounds);
  const PerWorker<> sums(context, workers, sums_size);
  const PerWorker<> buffers(context, workers, kRows * (shape.stride + 2 * shape.output_stride));
  float* grad_message = scratch<float>(context, rows * width);

  for_shares(context, workers, rows, [&](int64_t begin, int64_t end, int worker) {
    const int64_t stride = shape.stride, padded = shape.padded_outputs;
    float *inputs = buffers[worker], *grads = inputs + kRows * stride;
    float *spare = grads + kRows * shape.output_stride, *sum = sums[worker];
    clear(sum, sums_size);
    for (int64_t first = begin; first < end; first += kRows) {
      const int64_t count = smaller(kRows, end - first);
      form_inputs(shape, args.rows, args.x, args.message, first, count, inputs);
      for (int64_t i = 0; i < count; ++i) {
        activate_backward(args.grad + (first + i) * outputs, outputs, args.layer.negative_slope,
                          args.positive + (first + i) * sign_words(outputs),
                          grads + i * shape.output_stride);
      }
      // The products wait on no memory, so they fetch: this block's results, and the next block.
      auto add_to_sum = [=](int64_t input, int64_t output, Vec value) DISEN_LAMBDA {
        const int64_t at = input * padded + output;
        if (at < count * width) {
          __builtin_prefetch(grad_message + first * width + at, 1, 2);
          __builtin_prefetch(grad_own + first * width + at, 1, 2);
        }
        store(sum + at, load(sum + at) + value);
      };
      if (rounds) {
        rounded_product(RoundedColumns(inputs, count, shape.inputs).fill(inputs, stride),
                        RoundedColumns(spare, count, padded).fill(grads, shape.output_stride),
                        add_to_sum);
      } else {
        wide_product(shape.inputs, padded, count, {inputs, 1, stride}, {grads, shape.output_stride},
                     add_to_sum);
      }
      const int64_t next = smaller(first + kRows, end - 1);
      const float* next_x = args.rows.ids ? args.message : args.x;
      weights.multiply(grads, shape.output_stride, count, spare,
                       [=, &args](int64_t i, int64_t input, Vec value) DISEN_LAMBDA {
                         store(inputs + i * stride + input, value);
                         if (input < shape.half) {
                           __builtin_prefetch(args.message + (next + i) * width + input, 0, 2);
                           __builtin_prefetch(args.grad + (next + i) * outputs + input, 0, 2);
                         } else {
                           __builtin_prefetch(next_x + (next + i) * width + input - shape.half, 0,
                                              2);
                         }
                       });
      for (int64_t row = first; row < first + count; ++row) {
        const float *own = args.x + row_at(args.rows, row) * width, *m = args.message + row * width;
        const float* grad_inputs = inputs + (row - first) * stride;
        for_vectors(width, [&](int64_t at, auto part) {
          const Vec added = load(grad_inputs + at),
                    multiplied = load(grad_inputs + shape.half + at);
          part.store(grad_message + row * width + at, added + multiplied * part.load(own + at));
          part.store(grad_own + row * width + at, added + multiplied * part.load(m + at));
        });
      }
    }
  });

  add_workers(context, sums, workers, 1, sums_size, sums[0], sums_size);
  for_weights(args.layer, [&](int64_t input, int64_t output, int which, int64_t index) {
    (which ? args.grad_w2 : args.grad_w1)[index] = sums[0][input * shape.padded_outputs + output];
  });
  return grad_message;
}

}  // namespace

void run(Context& context, const IntentAggregateArgs& args) {
  const Shape shape(args.layer);
  const int64_t outputs = shape.outputs, padded = shape.padded_outputs;
  const Subgraph part = select_rows(context, args.graph, args.rows);
  const float* weight = edge_values(context, part, args.weight);
  const Weights weights(context, args.layer, false, args.bf16 && DotPairs::is_quick());
  const auto tasks = RowTasks::gathering(context, part.csr, shape.width, shape.inputs * outputs);
  const PerWorker<> buffers(context, tasks.workers(), kRows * (2 * shape.stride + padded));
  auto dense = [&](int64_t begin, int64_t end, int worker) {
    float *inputs = buffers[worker], *spare = inputs + kRows * shape.stride,
          *linear = spare + kRows * shape.stride;
    for (int64_t first = begin; first < end; first += kRows) {
      const int64_t count = smaller(kRows, end - first);
      form_inputs(shape, args.rows, args.x, args.message, first, count, inputs);
      const int64_t next = first + count, last = args.rows.count - 1;
      weights.multiply(
          inputs, shape.stride, count, spare,
          [=, x = args.x, rows = args.rows](int64_t i, int64_t output, Vec value) DISEN_LAMBDA {
            store(linear + i * padded + output, value);
            __builtin_prefetch(x + row_at(rows, smaller(next + i, last)) * shape.width + output, 0,
                               2);
          });
      for (int64_t row = first; row < first + count; ++row) {
        activate(linear + (row - first) * padded, outputs, args.layer.negative_slope,
                 args.out + row * outputs, args.positive + row * sign_words(outputs));
      }
    }
  };
  multiply(tasks, {part.csr, 1, shape.width, weight, args.x, args.message}, dense);
}

void run(Context& context, const IntentAggregateBackwardArgs& args) {
  const int64_t width = args.layer.width;
  const Selection rows = args.rows;
  float* grad_own = rows.ids ? scratch<float>(context, rows.count * width) : args.grad_x;
  const float* grad_message = dense_backward(context, args, grad_own);

  const Subgraph part = select_transposed(context, args.graph, rows);
  const float* weight = rows.ids ? edge_values(context, part, args.weight) : args.transposed_weight;
  const auto tasks = RowTasks::gathering(context, part.csr, width, width * kStreamCost);
  multiply(tasks, {part.csr, 1, width, weight, grad_message, args.grad_x, !rows.ids});
  if (!rows.ids) return;
  // A row may be selected twice, so each node has one owner.
  for_workers(context, tasks.workers(), [&](int worker) {
    for (int64_t row = 0; row < rows.count; ++row) {
      if (rows.ids[row] / 16 % tasks.workers() != worker) continue;
      add_row(args.grad_x + rows.ids[row] * width, grad_own + row * width, 1, width);
    }
  });
}

}  // namespace disen::DISEN_BACKEND
