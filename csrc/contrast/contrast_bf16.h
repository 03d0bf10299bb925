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
  PairedKeys(Context& context, const HeadKeys& keys, int64_t heads)
      : count_(keys[0].count),
        width_(keys[0].width),
        half_(ceil_div(width_, 2)),
        chunks_(ceil_div(count_, kKeyChunk)),
        by_key_(scratch<float>(context, heads * count_ * half_)),
        by_column_(scratch<float>(context, heads * chunks_ * kHalfChunk * width_)) {
    for_rows(context, heads * chunks_, kKeyChunk * width_, [&](int64_t task) {
      const int64_t head = task / chunks_, first = task % chunks_ * kKeyChunk;
      const Keys chunk = keys[head].slice(first, kKeyChunk);
      const int64_t depth = ceil_div(chunk.count, 2);
      for (int64_t key = 0; key < chunk.count; ++key) {
        const float* row = chunk.data + key * chunk.stride;
        pair_halves(row, width_, 1, by_key_ + (head * count_ + first + key) * half_);
        if (key >= depth) continue;
        pair_up(row, row + depth * chunk.stride, width_, key + depth < chunk.count ? width_ : 0,
                by_column_ + (task * kHalfChunk + key) * width_);
      }
    });
  }

  // As softmax.h's sweep. With work.tops, it keeps the weights, as [keys, kHalfBlock] pairs.
  Normaliser sweep(int64_t head, float scale, const Sweep& work) const {
    Normaliser norm;
    clear(norm.top, kBlock);
    scale_row(work.queries, work.queries, scale, width_ * kBlock);
    pair_halves(work.queries, width_, kBlock, work.queries);
    if (work.mean) clear(work.mean, width_ * kBlock);
    alignas(64) float weights[(kKeyChunk + 1) * kBlock];
    for (int64_t first = 0; first < count_; first += kKeyChunk) {
      const int64_t count = smaller(kKeyChunk, count_ - first);
      for (int lane = 0; lane < kBlock; lane += kPanel) {
        weigh(by_key_ + (head * count_ + first) * half_, count, work.queries + lane, weights + lane,
              norm.total + lane);
      }
      if (work.tops) narrow(weights, count * kBlock, work.weights + first * kHalfBlock);
      if (!work.mean) continue;
      const int64_t depth = ceil_div(count, 2);
      clear(weights + count * kBlock, kBlock);
      join_halves(weights, depth * kBlock, weights);
      const float* columns = by_column_ + (head * chunks_ * kKeyChunk + first) / 2 * width_;
      for (int lane = 0; lane < kBlock; lane += kPanel) {
        mix(columns, depth, weights + lane, work.mean + lane);
      }
    }
    if (work.mean) divide_by_totals(work.mean, width_, kBlock, norm.total);
    return norm;
  }

  // grad [keys, padded] += probabilities.T @ (pull * anchors). `scaled` is [kBlock, padded].
  void push(const float* anchors, int64_t count, const float* pull, const Normaliser& norm,
            const Sweep& work, float* scaled, float* grad) const {
    const int64_t padded = round_up(width_, kLanes);
    clear(scaled + count * padded, (kBlock - count) * padded);
    for (int64_t i = 0; i < count; ++i) {
      pad_row(scaled + i * padded, anchors + i * width_, pull[i] / norm.total[i], width_);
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
  }

 private:
  static constexpr int kHalfBlock = kBlock / 2, kHalfChunk = kKeyChunk / 2;

  // The next two pair values that are already nudged: neighbours, and an array's two halves.
  static DISEN_INLINE void narrow(const float* __restrict from, int64_t count,
                                  float* __restrict to) {
    using Half [[gnu::may_alias]] = uint16_t;
    for (int64_t i = 0; i < count; ++i) {
      reinterpret_cast<Half*>(to)[i] = __builtin_bit_cast(uint32_t, from[i]) >> 16;
    }
  }

  static DISEN_INLINE void join_halves(const float* from, int64_t half, float* to) {
    for_vectors(half, [&](int64_t at, auto part) {
      part.store(to + at, high_halves(part.load(from + at), part.load(from + half + at)));
    });
  }

  void weigh(const float* keys, int64_t count, const float* queries, float* weights,
             float* total) const {
    Panel sum = {};
    product<kPanelVectors, DotPairs>(count, half_, {keys, half_, 1}, {queries, kBlock},
                                     [&](int64_t key, int v, Vec score) DISEN_LAMBDA {
                                       const Vec weight = exp2_in_range<true>(score);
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

  const int64_t count_, width_, half_, chunks_;
  float *const by_key_, *const by_column_;
};

}  // namespace disen::DISEN_BACKEND
