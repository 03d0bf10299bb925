// InfoNCE with its gradients formed in the forward sweep: three tile products and one exp a pair.
//
// Arithmetic sets the speed. Each worker takes a fixed share of the anchors, a block at a time,
// keeps that block's weights, and adds the negatives' gradient into a sum of its own.
#include "contrast/contrast_cpu.h"

#include "contrast/contrast.h"

namespace disen::DISEN_BACKEND {

void push_keys(Keys keys, const Push& push, float scale, const Normaliser& norm,
               const Sweep& work) {
  const auto [anchors, count, pull, scaled, grad, mass] = push;
  const int64_t width = keys.width, padded = round_up(width, kLanes);
  const int64_t stride = spread_stride(padded);
  alignas(64) float factor[kBlock];
  float pulls[kBlock];
  for (int64_t first = 0; first < keys.count; first += kKeyChunk) {
    // A chunk's weights are under the maximum of its time, which soon stops changing.
    const float* tops = work.tops + first / kKeyChunk * kBlock;
    for (int lane = 0; lane < count; lane += kLanes) {
      const Vec top = load(tops + lane);
      uint32_t changed = first ? lanes_above(top, load(tops + lane - kBlock)) : ~0u;
      changed &= (1u << smaller(count - lane, kLanes)) - 1;
      if (!changed) continue;
      store(factor + lane, exp2((top - load(norm.top + lane)) * scale) / load(norm.total + lane));
      for (; changed; changed &= changed - 1) {
        const int i = lane + __builtin_ctz(changed);
        pulls[i] = factor[i] * pull[i];
        pad_row(scaled + i * stride, anchors + i * width, pulls[i], width);
      }
    }
    add_product(smaller(kKeyChunk, keys.count - first), padded, count,
                {work.weights + first * kBlock, kBlock, 1}, {scaled, stride},
                grad + first * padded);
    for (int64_t key = first; mass && key < smaller(first + kKeyChunk, keys.count); ++key) {
      mass[key] += dot(work.weights + key * kBlock, pulls, count);
    }
  }
}

namespace {

// `pairs` is each head's negatives in bfloat16, or null for float32 products.
void contrast(Context& context, const ContrastArgs& args, const HeadKeys& negatives, float* pairs) {
  const int64_t width = args.width, padded = round_up(width, kLanes), stride = args.heads * width;
  const int64_t panels = args.heads * ceil_div(args.rows, kPanel);
  const int64_t kept = args.grad_negative ? args.negatives : 0;
  const int64_t chunks = ceil_div(kept, kKeyChunk);
  const float scale = args.inverse_temperature * kLog2E;
  const int workers = workers_for(context, panels, 3.0 * args.rows * args.negatives * stride);
  const PerWorker<> buffers(
      context, workers,
      (spread_stride(padded) + padded + chunks + larger(kept, kKeyChunk)) * kBlock);
  const PerWorker<> grad_negative(context, workers, kept * padded);

  for_shares(context, workers, panels, [&](int64_t first_panel, int64_t last_panel, int worker) {
    const FlushDenormals flush;
    float *queries = buffers[worker], *mean = queries + spread_stride(padded) * kBlock;
    float *tops = mean + padded * kBlock, *weights = tops + chunks * kBlock;
    Sweep work{queries, args.grad_anchor ? mean : nullptr, weights, kept ? tops : nullptr};
    if (kept) clear(grad_negative[worker], kept * padded);
    for_blocks(first_panel, last_panel, args.rows, [&](int64_t head, int64_t first, int64_t count) {
      const Keys keys = negatives[head];
      const PairedKeys paired(
          keys, pairs ? pairs + head * PairedKeys::floats(keys.count, width) : queries);
      const int64_t start = first * stride + head * width;
      to_lanes(args.anchor + start, stride, count, width, queries, kBlock);
      if (args.exclude) work.offsets.own = first;
      const Normaliser norm =
          pairs ? paired.sweep(scale, work) : sweep(keys, count, scale, args.units, work);
      if (work.mean) transpose(mean, kBlock, width, count, args.grad_anchor + start, stride);
      float pull[kBlock];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = start + i * stride;
        args.loss[(first + i) * args.heads + head] =
            contrast_loss(args, first + i, norm.top[i], norm.total[i],
                          dot(args.anchor + at, args.positive + at, width));
        pull[i] = weight_of(args, first + i) * args.inverse_temperature;
        if (!work.mean) continue;
        add_row(args.grad_anchor + at, args.positive + at, -1, width);
        scale_row(args.grad_anchor + at, args.grad_anchor + at, pull[i], width);
      }
      if (!kept) return;
      const Push push{args.anchor + start, count, pull, queries, grad_negative[worker]};
      pairs ? paired.push(push, norm, work) : push_keys(keys, push, scale, norm, work);
    });
  });

  if (kept) add_workers(context, grad_negative, workers, kept, padded, args.grad_negative, width);
  if (!args.grad_positive) return;
  for_rows(context, args.rows, width, [&](int64_t row) {
    const float pull = -weight_of(args, row) * args.inverse_temperature;
    float* grad = args.grad_positive + row * width;
    args.grad_positive == args.grad_negative
        ? add_row(grad, args.anchor + row * width, pull, width)
        : scale_row(grad, args.anchor + row * width, pull, width);
  });
}

}  // namespace

void run(Context& context, const ContrastArgs& args) {
  if (args.exclude && args.rows == 1) {
    *args.loss = 0;
    if (args.grad_anchor) clear(args.grad_anchor, args.width);
    if (args.grad_positive) clear(args.grad_positive, args.width);
    return;
  }
  const HeadKeys negatives(context, args.negative, args.negatives, args.heads, args.width);
  if (!PairedKeys::suits(args.bf16 && args.units, args.inverse_temperature)) {
    return contrast(context, args, negatives, nullptr);
  }
  const int64_t size = PairedKeys::floats(args.negatives, args.width);
  const int64_t chunks = ceil_div(args.negatives, kKeyChunk);
  float* pairs = scratch<float>(context, args.heads * size);
  for_rows(context, args.heads * chunks, kKeyChunk * args.width, [&](int64_t task) {
    PairedKeys(negatives[task / chunks], pairs + task / chunks * size)
        .pair(task % chunks * kKeyChunk);
  });
  contrast(context, args, negatives, pairs);
}

}  // namespace disen::DISEN_BACKEND
