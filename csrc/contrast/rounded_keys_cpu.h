// The three products of the contrastive loss in 16-bit integers, for bounded scores.
//
// Each product sums along another axis (columns, keys, anchors). So the keys are rounded in two
// ways, once, and a block's weights in two ways, a chunk of keys at a time.
#pragma once

#include "common/rounded.h"
#include "common/softmax.h"

namespace disen::DISEN_BACKEND {

class RoundedKeys {
 public:
  static bool suits(bool bf16, float inverse_temperature) {
    return bf16 && inverse_temperature * kLog2E <= kLargestBoundedScale && DotPairs::is_quick();
  }

  static int64_t floats(int64_t count, int64_t width) {
    return ceil_div(count, kKeyChunk) * chunk_floats(width);
  }

  // A view of that much memory, which `round` fills.
  RoundedKeys(Keys keys, float* memory) : keys_(keys), width_(keys.width), memory_(memory) {}

  // Rounds the chunk that starts at `first`.
  void round(int64_t first) const {
    const float* chunk = keys_.data + first * keys_.stride;
    by_key(first).fill(chunk, keys_.stride);
    by_column(first).fill(chunk, keys_.stride);
  }

  // As softmax.h's sweep.
  Normaliser sweep(float scale, const Sweep& work) const {
    Normaliser norm;
    clear(norm.top, kBlock);
    const RoundedColumns queries(work.queries, width_, kBlock);
    queries.fill(work.queries, kBlock);
    scale_row(queries.steps, queries.steps, scale, kBlock);
    if (work.mean) clear(work.mean, width_ * kBlock);
    for (int64_t first = 0; first < keys_.count; first += kKeyChunk) {
      float* weights = work.weights + (work.tops ? first * kBlock : 0);
      rounded_product<DotPairs::kVectors>(by_key(first), queries,
                                          [=](int64_t key, int64_t lane, Vec score) DISEN_LAMBDA {
                                            store(weights + key * kBlock + lane, score);
                                          });
      for (int lane = 0; lane < kBlock; lane += kPanel) {
        work.offsets.apply(first, lane, scale, [&](auto shift) {
          exponentiate_bounded<kBlock, kPanelVectors, true>(size(first), weights + lane,
                                                            norm.total + lane, shift);
        });
      }
      if (!work.mean) continue;
      alignas(64) float memory[kKeyChunk * kBlock];
      const RoundedColumns rounded(memory, size(first), kBlock);
      rounded_product<DotPairs::kVectors>(by_column(first), rounded.fill(weights, kBlock),
                                          adding_to(work.mean, kBlock));
      if (work.tops) scale_row(steps_of(work, first), rounded.steps, 1, kBlock);
    }
    if (work.mean) divide_by_totals(work.mean, width_, kBlock, norm.total);
    return norm;
  }

  // As push_keys. A chunk's weights share one step, as measuring each key's would cost too much.
  void push(const Push& push, const Normaliser& norm, const Sweep& work) const {
    const RoundedColumns anchors(push.scaled, push.count, width_);
    anchors.fill(push.anchors, width_);
    alignas(64) float factor[kBlock] = {}, memory[kKeyChunk * kBlock];
    for (int64_t i = 0; i < push.count; ++i) factor[i] = push.pull[i] / norm.total[i];
    const int64_t padded = round_up(width_, kLanes);
    for (int64_t first = 0; first < keys_.count; first += kKeyChunk) {
      alignas(64) float scaled[kBlock];
      for (int i = 0; i < kBlock; ++i)
        scaled[i] = factor[i] * steps_of(work, first)[i] * kRoundedLength;
      const float step = step_for(splat(dot(scaled, scaled, kBlock)))[0];
      scale_row(scaled, factor, 1 / step, kBlock);
      const RoundedRows rounded(memory, size(first), kBlock);
      for (int64_t key = 0; key < rounded.count; ++key) {
        const float* row = work.weights + (first + key) * kBlock;
        if (push.mass) push.mass[first + key] += dot(row, factor, kBlock);
        rounded.steps[key] = step;
        DISEN_UNROLL
        for (int at = 0; at < kBlock; at += kLanes)
          rounded.put(key, at, load(row + at) * load(scaled + at));
      }
      rounded_product(rounded, anchors, adding_to(push.grad + first * padded, padded));
    }
  }

 private:
  static int64_t chunk_floats(int64_t width) {
    return RoundedRows::floats(kKeyChunk, width) + RoundedColumns::floats(kKeyChunk, width);
  }

  // Bounded scores have no maxima, so their place keeps the steps of each chunk's weights.
  static float* steps_of(const Sweep& work, int64_t first) {
    return work.tops + first / kKeyChunk * kBlock;
  }

  int64_t size(int64_t first) const { return smaller(kKeyChunk, keys_.count - first); }
  float* chunk(int64_t first) const { return memory_ + first / kKeyChunk * chunk_floats(width_); }
  RoundedRows by_key(int64_t first) const { return {chunk(first), size(first), width_}; }
  RoundedColumns by_column(int64_t first) const {
    return {chunk(first) + RoundedRows::floats(kKeyChunk, width_), size(first), width_};
  }

  const Keys keys_;
  const int64_t width_;
  float* const memory_;
};

}  // namespace disen::DISEN_BACKEND
