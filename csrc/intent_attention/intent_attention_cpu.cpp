// Intent attention, a block of nodes at a time, with the probabilities never leaving the cache.
//
// Arithmetic sets the speed: two tile products forward, and five backward, where the
// probabilities are computed again.
#include "common/softmax.h"
#include "intent_attention/intent_attention.h"

namespace disen::DISEN_BACKEND {
namespace {

Keys prototype_rows(Context& context, const float* prototypes, int64_t width, int64_t intents) {
  float* rows = scratch<float>(context, intents * width);
  transpose(prototypes, intents, width, intents, rows, width);
  return {rows, intents, width};
}

// Normalises `weights`, and writes the logits' gradient, given the output's.
void softmax_backward_panel(Keys keys, const float* grad, const float* total, float* weights,
                            float* grad_logits) {
  Panel inverse, mean = {};
  for (int v = 0; v < kPanelVectors; ++v) inverse[v] = 1.0f / load(total + v * kLanes);
  product(keys.count, keys.width, keys.by_key(), {grad, kBlock},
          [&](int64_t key, int v, Vec grad_weight) DISEN_LAMBDA {
            const int64_t at = key * kBlock + v * kLanes;
            const Vec probability = load(weights + at) * inverse[v];
            store(weights + at, probability);
            store(grad_logits + at, grad_weight);
            mean[v] += probability * grad_weight;
          });
  for (int64_t key = 0; key < keys.count; ++key) {
    DISEN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t at = key * kBlock + v * kLanes;
      store(grad_logits + at, load(weights + at) * (load(grad_logits + at) - mean[v]));
    }
  }
}

}  // namespace

void run(Context& context, const IntentAttentionArgs& args) {
  const int64_t width = args.width, panels = ceil_div(args.rows, kPanel);
  const Keys keys = prototype_rows(context, args.prototypes, width, args.intents);
  const int workers = workers_for(context, panels, 2.0 * args.rows * width * args.intents);
  const PerWorker<> buffers(context, workers, (2 * width + kKeyChunk) * kBlock);
  for_shares(context, workers, panels, [&](int64_t first_panel, int64_t last_panel, int worker) {
    const FlushDenormals flush;
    float* buffer = buffers[worker];
    const Sweep work{buffer, buffer + width * kBlock, buffer + 2 * width * kBlock, nullptr};
    for_blocks(first_panel, last_panel, args.rows, [&](int64_t, int64_t first, int64_t count) {
      to_lanes(args.x + first * width, width, count, width, work.queries, kBlock);
      prefetch(args.x + (first + count) * width, count * width);
      prefetch(args.out + first * width, count * width);
      sweep(keys, count, kLog2E, false, work);
      transpose(work.mean, kBlock, width, count, args.out + first * width, width);
    });
  });
}

void run(Context& context, const IntentAttentionBackwardArgs& args) {
  const int64_t width = args.width, padded = round_up(width, kLanes), intents = args.intents;
  const int64_t panels = ceil_div(args.rows, kPanel);
  const Keys keys = prototype_rows(context, args.prototypes, width, intents);
  const int workers = workers_for(context, panels, 5.0 * args.rows * width * intents);
  const PerWorker<> buffers(context, workers, (2 * padded + 2 * intents) * kBlock);
  const PerWorker<> grad_keys(context, workers, intents * padded);
  for_shares(context, workers, panels, [&](int64_t first_panel, int64_t last_panel, int worker) {
    const FlushDenormals flush;
    float *nodes = buffers[worker], *grads = nodes + padded * kBlock;
    float *weights = grads + padded * kBlock, *grad_logits = weights + intents * kBlock;
    clear(grad_keys[worker], intents * padded);
    for_blocks(first_panel, last_panel, args.rows, [&](int64_t, int64_t first, int64_t count) {
      const float *x = args.x + first * width, *grad = args.grad + first * width;
      to_lanes(x, width, count, width, nodes, kBlock);
      to_lanes(grad, width, count, width, grads, kBlock);
      Normaliser norm;
      for (int lane = 0; lane < count; lane += kPanel) {
        float *top = norm.top + lane, *total = norm.total + lane;
        prefetch(x + (count + lane) * width, kPanel * width);
        score_panel(keys, nodes + lane, weights + lane, top);
        exponentiate_panel(intents, weights + lane, top, kLog2E, weights + lane, total);
        prefetch(grad + (count + lane) * width, kPanel * width);
        softmax_backward_panel(keys, grads + lane, total, weights + lane, grad_logits + lane);
        prefetch(args.grad_x + (first + lane) * width, kPanel * width);
        mix_panel(keys, grad_logits + lane, nullptr, nodes + lane);
      }
      transpose(nodes, kBlock, width, count, args.grad_x + first * width, width);

      // A prototype is both a key and a value.
      auto add_side = [&](const float* scalars, const float* rows) {
        for (int64_t i = 0; i < count; ++i) pad_row(nodes + i * padded, rows + i * width, 1, width);
        add_product(intents, padded, count, {scalars, kBlock, 1}, {nodes, padded},
                    grad_keys[worker]);
      };
      add_side(grad_logits, x);
      add_side(weights, grad);
    });
  });
  float* total = scratch<float>(context, intents * width);
  add_workers(context, grad_keys, workers, intents, padded, total, width);
  transpose(total, width, intents, width, args.grad_prototypes, intents);
}

}  // namespace disen::DISEN_BACKEND
