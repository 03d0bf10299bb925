// InfoNCE with its gradients formed in the forward sweep: three tile products and one exp a pair.
//
// Arithmetic sets the speed. Each worker takes a fixed share of the anchors, a block at a time,
// keeps that block's weights, and adds the negatives' gradient into a sum of its own.
#include "contrast/contrast_cpu.h"

#include "contrast/contrast.h"
#include "contrast/repeats_cpu.h"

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

// `pairs` is each head's negatives in 16 bits, or null for float32 products.
void contrast(Context& context, const ContrastArgs& args, const HeadKeys& negatives, float* pairs,
              Offsets offsets) {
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
    Sweep work{queries, args.grad_anchor ? mean : nullptr, weights, kept ? tops : nullptr, offsets};
    if (kept) clear(grad_negative[worker], kept * padded);
    for_blocks(first_panel, last_panel, args.rows, [&](int64_t head, int64_t first, int64_t count) {
      const Keys keys = negatives[head];
      const RoundedKeys rounded(
          keys, pairs ? pairs + head * RoundedKeys::floats(keys.count, width) : queries);
      const int64_t start = first * stride + head * width;
      to_lanes(args.anchor + start, stride, count, width, queries, kBlock);
      if (args.exclude) work.offsets.own = first;
      const Normaliser norm =
          pairs ? rounded.sweep(scale, work) : sweep(keys, count, scale, args.units, work);
      if (work.mean) transpose(mean, kBlock, width, count, args.grad_anchor + start, stride);
      float pull[kBlock];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t at = start + i * stride;
        const float agreement =
            args.positive ? dot(args.anchor + at, args.positive + at, width) : 0;
        args.loss[(first + i) * args.heads + head] =
            contrast_loss(args, first + i, norm.top[i], norm.total[i], agreement);
        pull[i] = weight_of(args, first + i) * args.inverse_temperature;
        if (!work.mean) continue;
        if (args.positive) add_row(args.grad_anchor + at, args.positive + at, -1, width);
        scale_row(args.grad_anchor + at, args.grad_anchor + at, pull[i], width);
      }
      if (!kept) return;
      const Push push{args.anchor + start, count, pull, queries, grad_negative[worker]};
      pairs ? rounded.push(push, norm, work) : push_keys(keys, push, scale, norm, work);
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

void contrast(Context& context, const ContrastArgs& args, Offsets offsets = {}) {
  const HeadKeys negatives(context, args.negative, args.negatives, args.heads, args.width);
  if (!RoundedKeys::suits(args.bf16 && args.units, args.inverse_temperature)) {
    return contrast(context, args, negatives, nullptr, offsets);
  }
  const int64_t size = RoundedKeys::floats(args.negatives, args.width);
  const int64_t chunks = ceil_div(args.negatives, kKeyChunk);
  float* pairs = scratch<float>(context, args.heads * size);
  for_rows(context, args.heads * chunks, kKeyChunk * args.width, [&](int64_t task) {
    RoundedKeys(negatives[task / chunks], pairs + task / chunks * size)
        .round(task % chunks * kKeyChunk);
  });
  contrast(context, args, negatives, pairs, offsets);
}

// Sweeps one row of each group, weighted by the group's size, and shares the results out.
void contrast_groups(Context& context, const ContrastArgs& args, const Repeats& repeats) {
  const int64_t groups = repeats.groups, width = args.width;
  const auto room = [&](bool wanted, int64_t each) {
    return wanted ? scratch<float>(context, groups * each) : nullptr;
  };
  float *anchor = room(true, width), *positive = room(args.positive, width),
        *weight = room(true, 1);
  float *bias = room(args.paired, 1), *own_bias = room(args.exclude, 1);
  for_rows(context, groups, 2 * width, [&](int64_t group) {
    const int64_t row = repeats.first[group];
    const float size = repeats.size[group];
    scale_row(anchor + group * width, args.anchor + row * width, 1, width);
    if (positive) scale_row(positive + group * width, args.positive + row * width, 1, width);
    weight[group] = size * (args.row_weight ? args.row_weight[row] : 1);
    if (bias) bias[group] = logf(size / repeats.largest) / args.inverse_temperature;
    if (own_bias) own_bias[group] = logf((size - 1) / repeats.largest) / args.inverse_temperature;
  });
  ContrastArgs few = args;
  few.rows = groups, few.row_weight = weight, few.anchor = anchor, few.positive = positive;
  few.loss = room(true, 1);
  few.grad_anchor = room(args.grad_anchor, width);
  few.grad_positive = room(args.grad_positive, width);
  if (args.paired) few.negatives = groups, few.negative = positive;
  if (args.paired && args.grad_negative) few.grad_negative = few.grad_positive;
  contrast(context, few, {.bias = bias, .own_bias = own_bias});

  const float unbiased = args.paired ? logf(repeats.largest) : 0;
  for_rows(context, args.rows, 2 * width, [&](int64_t row) {
    const int64_t group = repeats.group[row], from = group * width, to = row * width;
    const float share = 1.0f / repeats.size[group];
    args.loss[row] = few.loss[group] * share + weight_of(args, row) * unbiased;
    if (args.grad_anchor) scale_row(args.grad_anchor + to, few.grad_anchor + from, share, width);
    if (args.grad_positive)
      scale_row(args.grad_positive + to, few.grad_positive + from, share, width);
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
  if (args.heads == 1 && args.rows > kBlock && args.negatives >= Repeats::kFewestNegatives) {
    const Repeats repeats(context, args);
    const int64_t spared = args.rows - repeats.groups;
    if (spared > args.rows / 32) return contrast_groups(context, args, repeats);
  }
  contrast(context, args);
}

}  // namespace disen::DISEN_BACKEND
