// Intent attention, a block of nodes at a time, with the probabilities never leaving the cache.
//
// Arithmetic sets the speed: two tile products forward, and five backward, where the
// probabilities are computed again. For wide rows it is cheaper to keep them.
#include "intent_attention/intent_attention_cpu.h"

#include "common/softmax.h"

namespace disen::DISEN_BACKEND {
namespace {

Keys prototype_rows(Context& context, const float* prototypes, int64_t width, int64_t intents) {
  const int64_t stride = spread_stride(width);
  float* rows = scratch<float>(context, intents * stride);
  transpose(prototypes, intents, width, intents, rows, stride);
  return {rows, intents, width, stride};
}

static_assert(kKeptRows == kBlock);

// Writes weights [keys, kBlock], which are the probabilities times `total`, for one panel.
void weigh_panel(Keys keys, const float* nodes, float* weights, float* total) {
  Normaliser norm;
  score_panel(keys, nodes, weights, norm.top);
  clear(total, kPanel);
  exponentiate_panel(keys.count, weights, norm.top, kLog2E, weights, total);
}

// A block's weights, and then its totals.
template <class Float>
Float* kept_block(Float* kept, int64_t first, int64_t intents) {
  return kept + first * (intents + 1);
}

// body(first row, rows, worker) on each block. Kept blocks must begin at the same rows both ways.
template <class Body>
void for_node_blocks(Context& context, int workers, int64_t rows, bool kept, const Body& body) {
  const int64_t unit = kept ? kBlock / kPanel : 1;
  for_shares(
      context, workers, ceil_div(rows, unit * kPanel), [&](int64_t from, int64_t to, int worker) {
        const FlushDenormals flush;
        for_blocks(from * unit, smaller(to * unit, ceil_div(rows, kPanel)), rows,
                   [&](int64_t, int64_t first, int64_t count) { body(first, count, worker); });
      });
}

// Writes the logits' gradient, given the output's. `weights` holds the probabilities times `total`.
void softmax_backward_panel(Keys keys, const float* grad, const float* total, const float* weights,
                            float* probabilities, float* grad_logits) {
  Panel inverse, mean = {};
  for (int v = 0; v < kPanelVectors; ++v) inverse[v] = 1.0f / load(total + v * kLanes);
  product(keys.count, keys.width, keys.by_key(), {grad, kBlock},
          [&](int64_t key, int v, Vec grad_weight) DISEN_LAMBDA {
            const int64_t at = key * kBlock + v * kLanes;
            const Vec probability = load(weights + at) * inverse[v];
            store(probabilities + at, probability);
            store(grad_logits + at, grad_weight);
            mean[v] += probability * grad_weight;
          });
  for (int64_t key = 0; key < keys.count; ++key) {
    DISEN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t at = key * kBlock + v * kLanes;
      store(grad_logits + at, load(probabilities + at) * (load(grad_logits + at) - mean[v]));
    }
  }
}

}  // namespace

void run(Context& context, const IntentAttentionArgs& args) {
  const int64_t width = args.width, panels = ceil_div(args.rows, kPanel);
  const Keys keys = prototype_rows(context, args.prototypes, width, args.intents);
  const int workers = workers_for(context, panels, 2.0 * args.rows * width * args.intents);
  const PerWorker<> buffers(context, workers, (2 * width + kKeyChunk) * kBlock);
  for_node_blocks(
      context, workers, args.rows, args.kept, [&](int64_t first, int64_t count, int worker) {
        float* buffer = buffers[worker];
        const Sweep work{buffer, buffer + width * kBlock, buffer + 2 * width * kBlock, nullptr};
        to_lanes(args.x + first * width, width, count, width, work.queries, kBlock);
        prefetch(args.x + (first + count) * width, count * width);
        prefetch(args.out + first * width, count * width);
        if (args.kept) {
          float *weights = kept_block(args.kept, first, keys.count),
                *total = weights + keys.count * kBlock;
          for (int lane = 0; lane < kBlock; lane += kPanel) {
            weigh_panel(keys, work.queries + lane, weights + lane, total + lane);
            mix_panel(keys, weights + lane, nullptr, work.mean + lane);
          }
          divide_by_totals(work.mean, width, count, total);
        } else {
          sweep(keys, count, kLog2E, false, work);
        }
        transpose(work.mean, kBlock, width, count, args.out + first * width, width);
      });
}

static void backward(Context& context, const IntentAttentionBackwardArgs& args, bool adds) {
  const int64_t width = args.width, padded = round_up(width, kLanes), intents = args.intents;
  const int64_t panels = ceil_div(args.rows, kPanel), stride = spread_stride(padded);
  const Keys keys = prototype_rows(context, args.prototypes, width, intents);
  const int workers = workers_for(context, panels, 5.0 * args.rows * width * intents);
  const PerWorker<> buffers(context, workers, (2 * padded + 2 * intents + 1) * kBlock);
  const PerWorker<> grad_keys(context, workers, intents * padded);
  for (int worker = 0; worker < workers; ++worker) clear(grad_keys[worker], intents * padded);
  for_node_blocks(
      context, workers, args.rows, args.kept, [&](int64_t first, int64_t count, int worker) {
        float *nodes = buffers[worker], *grads = nodes + padded * kBlock;
        float *grad_logits = grads + padded * kBlock,
              *probabilities = grad_logits + intents * kBlock;
        const float *x = args.x + first * width, *grad = args.grad + first * width;
        const float* weights = args.kept ? kept_block(args.kept, first, intents) : probabilities;
        if (!args.kept) to_lanes(x, width, count, width, nodes, kBlock);
        to_lanes(grad, width, count, width, grads, kBlock);
        for (int lane = 0; lane < count; lane += kPanel) {
          const int64_t total = intents * kBlock + lane;
          prefetch(x + (count + lane) * width, kPanel * width);
          if (!args.kept)
            weigh_panel(keys, nodes + lane, probabilities + lane, probabilities + total);
          prefetch(grad + (count + lane) * width, kPanel * width);
          softmax_backward_panel(keys, grads + lane, weights + total, weights + lane,
                                 probabilities + lane, grad_logits + lane);
          prefetch(args.grad_x + (first + lane) * width, kPanel * width);
          mix_panel(keys, grad_logits + lane, nullptr, nodes + lane);
        }
        float* grad_x = args.grad_x + first * width;
        transpose(nodes, kBlock, width, count, adds ? grads : grad_x, width);
        if (adds) add_row(grad_x, grads, 1, count * width);

        // A prototype is both a key and a value. The rows below may run on into `grads`.
        auto add_side = [&](const float* scalars, const float* rows) {
          for (int64_t i = 0; i < count; ++i)
            pad_row(nodes + i * stride, rows + i * width, 1, width);
          add_product(intents, padded, count, {scalars, kBlock, 1}, {nodes, stride},
                      grad_keys[worker]);
        };
        add_side(grad_logits, x);
        add_side(probabilities, grad);
      });
  float* total = scratch<float>(context, intents * width);
  add_workers(context, grad_keys, workers, intents, padded, total, width);
  transpose(total, width, intents, width, args.grad_prototypes, intents);
}

void run(Context& context, const IntentAttentionBackwardArgs& args) {
  backward(context, args, false);
}

void add_attention_gradient(Context& context, const IntentAttentionBackwardArgs& args) {
  backward(context, args, true);
}

}  // namespace disen::DISEN_BACKEND
