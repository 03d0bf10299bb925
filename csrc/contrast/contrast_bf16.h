// The three products of the contrastive loss in bfloat16, for bounded scores.
//
// Each product sums along another axis (columns, negatives, anchors), so the negatives are paired
// up in two ways, once, and a block's weights in two ways, as each chunk is made.
#pragma once

#include "common/bf16.h"
#include "common/softmax.h"

namespace disen::DISEN_BACKEND {

class PairedKeys {
 public:
  // At a lower temperature, a cosine's rounding would also change its weight by a tenth.
  static bool suits(bool bf16, float inverse_temperature) {
    return bf16 && inverse_temperature * kLog2E <= kLargestBoundedScale && DotPairs::runs_here();
  }

  static int64_t floats(int64_t count, int64_t width) {
    return round_up(count, kKeyChunk) / 2 * width + count * ceil_div(width, 2);
  }

  // A view of that much memory, which `pair` fills.
  PairedKeys(Keys keys, float* memory)
      : keys_(keys),
        count_(keys.count),
        width_(keys.width),
        half_(ceil_div(width_, 2)),
        by_column_(memory),
        by_key_(memory + round_up(count_, kKeyChunk) / 2 * width_) {}

  // Pairs up the chunk that starts at `first`.
  void pair(int64_t first) const {
    const Keys chunk = keys_.slice(first, kKeyChunk);
    const int64_t depth = ceil_div(chunk.count, 2);
    for (int64_t key = 0; key < chunk.count; ++key) {
      const float* row = chunk.data + key * chunk.stride;
      pair_halves(row, width_, 1, by_key_ + (first + key) * half_);
      if (key >= depth) continue;
      pair_up(row, row + depth * chunk.stride, width_, key + depth < chunk.count ? width_ : 0,
              by_column_ + (first / 2 + key) * width_);
    }
  }

  // As softmax.h's sweep. With work.tops, it keeps the weights, as [keys, kHalfBlock] pairs.
  Normaliser sweep(float scale, const Sweep& work) const {
    Normaliser norm;
    clear(norm.top, kBlock);
    scale_row(work.queries, work.queries, scale, width_ * kBlock);
    pair_halves(work.queries, width_, kBlock, work.queries);
    if (work.mean) clear(work.mean, width_ * kBlock);
    alignas(64) float weights[(kKeyChunk + 1) * kBlock];
    for (int64_t first = 0; first < count_; first += kKeyChunk) {
      const int64_t count = smaller(kKeyChunk, count_ - first);
      for (int lane = 0; lane < kBlock; lane += kPanel) {
        work.offsets.apply(first, lane, scale, [&](auto shift) {
          weigh(by_key_ + first * half_, count, work.queries + lane, weights + lane,
                norm.total + lane, shift);
        });
      }
      if (work.tops) narrow(weights, count * kBlock, work.weights + first * kHalfBlock);
      if (!work.mean) continue;
      const int64_t depth = ceil_div(count, 2);
      clear(weights + count * kBlock, kBlock);
      join_halves(weights, depth * kBlock, weights);
      const float* columns = by_column_ + first / 2 * width_;
      for (int lane = 0; lane < kBlock; lane += kPanel) {
        mix(columns, depth, weights + lane, work.mean + lane);
      }
    }
    if (work.mean) divide_by_totals(work.mean, width_, kBlock, norm.total);
    return norm;
  }

  void push(const Push& push, const Normaliser& norm, const Sweep& work) const {
    const auto [anchors, count, pull, scaled, grad, mass] = push;
    float factor[kBlock];
    const int64_t padded = round_up(width_, kLanes);
    clear(scaled + count * padded, (kBlock - count) * padded);
    for (int64_t i = 0; i < count; ++i) {
      factor[i] = pull[i] / norm.total[i];
      pad_row(scaled + i * padded, anchors + i * width_, factor[i], width_);
    }
    for (int64_t i = 0; i < kBlock; i += 2) {
      pair_up(scaled + i * padded, scaled + (i + 1) * padded, padded, padded,
              scaled + i / 2 * padded);
    }
    for (int64_t first = 0; first < count_; first += kKeyChunk) {
      add_product<DotPairs>(smaller(kKeyChunk, count_ - first), padded, kHalfBlock,
                            {work.weights + first * kHalfBlock, kHalfBlock, 1}, {scaled, padded},
                            grad + first * padded);
    }
    for (int64_t key = 0; mass && key < count_; ++key) {
      float weights[kBlock];
      widen(work.weights + key * kHalfBlock, weights);
      mass[key] += dot(weights, factor, count);
    }
  }

 private:
  static constexpr int kHalfBlock = kBlock / 2, kHalfChunk = kKeyChunk / 2;

  using Half [[gnu::may_alias]] = uint16_t;

  static DISEN_INLINE void widen(const float* from, float (&to)[kBlock]) {
    for (int i = 0; i < kBlock; ++i) {
      to[i] = __builtin_bit_cast(float, uint32_t{reinterpret_cast<const Half*>(from)[i]} << 16);
    }
  }

  // The next two pair values that are already nudged: neighbours, and an array's two halves.
  static DISEN_INLINE void narrow(const float* __restrict from, int64_t count,
                                  float* __restrict to) {
    for (int64_t i = 0; i < count; ++i) {
      reinterpret_cast<Half*>(to)[i] = __builtin_bit_cast(uint32_t, from[i]) >> 16;
    }
  }

  static DISEN_INLINE void join_halves(const float* from, int64_t half, float* to) {
    for_vectors(half, [&](int64_t at, auto part) {
      part.store(to + at, high_halves(part.load(from + at), part.load(from + half + at)));
    });
  }

  template <class Shift>
  void weigh(const float* keys, int64_t count, const float* queries, float* weights, float* total,
             Shift shift) const {
    Panel sum = {};
    product<kPanelVectors, DotPairs>(
        count, half_, {keys, half_, 1}, {queries, kBlock},
        [&](int64_t key, int v, Vec score) DISEN_LAMBDA {
          const Vec weight = exp2_in_range<true>(shift.in_range(shift(key, v, score)));
          store(weights + key * kBlock + v * kLanes, nudged(weight));
          sum[v] += weight;
        });
    DISEN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      store(total + v * kLanes, load(total + v * kLanes) + sum[v]);
  }

  void mix(const float* columns, int64_t depth, const float* weights, float* mean) const {
    product<kPanelVectors, DotPairs>(width_, depth, {columns, 1, width_}, {weights, kBlock},
                                     [&](int64_t column, int v, Vec sum) DISEN_LAMBDA {
                                       float* to = mean + column * kBlock + v * kLanes;
                                       store(to, load(to) + sum);
                                     });
  }

  const Keys keys_;
  const int64_t count_, width_, half_;
  float *const by_column_, *const by_key_;
};

}  // namespace disen::DISEN_BACKEND
