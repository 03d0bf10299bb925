// Softmax over inner products, for a block of queries that lie across the vector lanes.
//
// With a query to each lane, maxima and sums over the keys need no shuffles. Keys come in chunks
// that stay in the first-level cache, under a running maximum, so any temperature is safe.
#pragma once

#include "common/simd_math.h"
#include "common/tile.h"
#include "common/workers.h"

namespace disen::DISEN_BACKEND {

constexpr int kBlock = 48;  // queries a block: whole panels on every instruction set
constexpr int kKeyChunk = 64;

struct Keys {
  const float* data;
  int64_t count, width, stride;

  Keys slice(int64_t first, int64_t most) const {
    return {data + first * stride, smaller(most, count - first), width, stride};
  }
  Scalars by_key() const { return {data, stride, 1}; }
  Scalars by_column() const { return {data, 1, stride}; }
};

// Keys [count, heads, width] with each head's rows together, where they share the cache well.
class HeadKeys {
 public:
  HeadKeys(Context& context, const float* keys, int64_t count, int64_t heads, int64_t width)
      : first_{keys, count, width, spread_stride(width)} {
    const int64_t stride = first_.stride;
    if (heads == 1 && stride == width) return;
    float* packed = scratch<float>(context, count * heads * stride);
    for_rows(context, count, heads * width, [=](int64_t row) {
      for (int64_t head = 0; head < heads; ++head) {
        scale_row(packed + (head * count + row) * stride, keys + (row * heads + head) * width, 1,
                  width);
      }
    });
    first_.data = packed;
  }

  Keys operator[](int64_t head) const {
    Keys keys = first_;
    keys.data += head * keys.count * keys.stride;
    return keys;
  }

 private:
  Keys first_;
};

// What a panel does to its scores: nothing; or, with Shifted, what Offsets asks for.
struct Unshifted {
  DISEN_INLINE Vec operator()(int64_t, int, Vec score) const { return score; }
  DISEN_INLINE static Vec in_range(Vec score) { return score; }
};

struct Shifted {
  const float *bias, *own_bias;
  float unit;
  Ints own;  // the own key of each lane of the first vector

  DISEN_INLINE Vec operator()(int64_t key, int v, Vec score) const {
    const Vec instead = splat(own_bias ? own_bias[key] : -__builtin_inff());
    const Ints is_own = own == static_cast<int32_t>(key - v * kLanes);
    return score + (is_own ? instead : splat(bias[key])) * unit;
  }
  DISEN_INLINE static Vec in_range(Vec score) { return at_least(splat(-127.0f), score); }
};

// Changes to a block's scores.
struct Offsets {
  const float* bias = nullptr;      // [keys], added to them. The largest must be 0
  int64_t own = -1;                 // if 0 or more, query i leaves out key own + i
  const float* own_bias = nullptr;  // [keys]: it keeps that key after all, with this for its bias

  // body(shift) for the chunk and the panel that start here, whose scores are times `unit`.
  template <class Body>
  DISEN_INLINE void apply(int64_t first, int lane, float unit, Body body) const {
    static constexpr float kNone[kKeyChunk] = {};
    const int64_t diagonal = own + lane - first;
    const bool meets = own >= 0 && diagonal > -kPanel && diagonal < kKeyChunk;
    if (!bias && !meets) return body(Unshifted{});
    Shifted shift{bias ? bias + first : kNone, own_bias ? own_bias + first : nullptr, unit, {}};
    for (int i = 0; i < kLanes; ++i) shift.own[i] = (meets ? diagonal : kKeyChunk) + i;
    body(shift);
  }
};

// The arrays below are [n, kStride], and each pointer is to V vectors of lanes within them.

// scores[j] = keys[j] . queries, and top rises to the largest of them.
template <int kStride = kBlock, int V = kPanelVectors, class Shift = Unshifted>
void score_panel(Keys keys, const float* queries, float* scores, float* top, Shift shift = {}) {
  Vec high[V];
  DISEN_UNROLL
  for (int v = 0; v < V; ++v) high[v] = load(top + v * kLanes);
  product<V>(keys.count, keys.width, keys.by_key(), {queries, kStride},
             [&](int64_t key, int v, Vec score) DISEN_LAMBDA {
               score = shift(key, v, score);
               store(scores + key * kStride + v * kLanes, score);
               high[v] = at_least(score, high[v]);
             });
  DISEN_UNROLL
  for (int v = 0; v < V; ++v) store(top + v * kLanes, high[v]);
}

// weights[j] = 2^(scale * (scores[j] - top)), added to total. The two arrays may be one.
template <int kStride = kBlock, int V = kPanelVectors>
void exponentiate_panel(int64_t count, const float* scores, const float* top, float scale,
                        float* weights, float* total) {
  Vec sum[V] = {};
  for (int64_t key = 0; key < count; ++key) {
    DISEN_UNROLL
    for (int v = 0; v < V; ++v) {
      const int64_t at = key * kStride + v * kLanes;
      const Vec weight = exp2((load(scores + at) - load(top + v * kLanes)) * scale);
      store(weights + at, weight);
      sum[v] += weight;
    }
  }
  DISEN_UNROLL
  for (int v = 0; v < V; ++v) store(total + v * kLanes, load(total + v * kLanes) + sum[v]);
}

// Replaces scores within kLargestBoundedScale by 2^score, and adds those to total.
template <int kStride, int V, bool kCoarse = false, class Shift>
DISEN_INLINE void exponentiate_bounded(int64_t count, float* scores, float* total, Shift shift) {
  Vec sum[V] = {};
  for (int64_t key = 0; key < count; ++key) {
    DISEN_UNROLL
    for (int v = 0; v < V; ++v) {
      float* at = scores + key * kStride + v * kLanes;
      const Vec weight = exp2_in_range<kCoarse>(shift.in_range(shift(key, v, load(at))));
      store(at, weight);
      sum[v] += weight;
    }
  }
  DISEN_UNROLL
  for (int v = 0; v < V; ++v) store(total + v * kLanes, load(total + v * kLanes) + sum[v]);
}

// weights[j] = 2^(keys[j] . queries), added to total, for such scores. It takes two loops, as a
// tile leaves no registers for the polynomial.
template <int kStride = kBlock, int V = kPanelVectors, class Shift = Unshifted>
void bounded_panel(Keys keys, const float* queries, float* weights, float* total,
                   Shift shift = {}) {
  product<V>(keys.count, keys.width, keys.by_key(), {queries, kStride},
             [&](int64_t key, int v, Vec score)
                 DISEN_LAMBDA { store(weights + key * kStride + v * kLanes, score); });
  exponentiate_bounded<kStride, V>(keys.count, weights, total, shift);
}

// mix[column] = carry * mix[column] + sum over j of weights[j] * keys[j][column].
// A null carry overwrites.
template <int kStride = kBlock, int V = kPanelVectors>
void mix_panel(Keys keys, const float* weights, const float* carry, float* mix) {
  product<V>(keys.width, keys.count, keys.by_column(), {weights, kStride},
             [&](int64_t column, int v, Vec sum) DISEN_LAMBDA {
               float* to = mix + column * kStride + v * kLanes;
               store(to, carry ? sum + load(to) * load(carry + v * kLanes) : sum);
             });
}

// A softmax's normaliser for each lane: total = sum over j of 2^(scale * (score[j] - top)).
struct Normaliser {
  alignas(64) float top[kBlock];
  alignas(64) float total[kBlock];

  Normaliser() {
    for (int lane = 0; lane < kBlock; ++lane) top[lane] = kLowest, total[lane] = 0;
  }
};

// For the first `count` lanes of sums [width, kBlock].
inline void divide_by_totals(float* sums, int64_t width, int64_t count, const float* total) {
  for (int lane = 0; lane < count; lane += kLanes) {
    const Vec inverse = 1.0f / load(total + lane);
    for (float* sum = sums + lane; sum < sums + width * kBlock; sum += kBlock) {
      store(sum, load(sum) * inverse);
    }
  }
}

// Where a sweep works and what it leaves behind.
struct Sweep {
  float* queries;  // [width, kBlock], the input
  float* mean;     // [width, kBlock], each query's softmax-weighted mean key; or null
  float* weights;  // [kKeyChunk, kBlock]; with `tops`, [keys, kBlock], and all are kept
  float* tops;     // [chunks, kBlock], the maximum that each chunk's weights are under; or null
  Offsets offsets = {};
};

// The softmax of `count` queries over all keys, at 2^(scale * score). `cosines` promises scores
// from -1 to 1; the queries may then be scaled in place.
inline Normaliser sweep(Keys keys, int64_t count, float scale, bool cosines, const Sweep& work) {
  Normaliser norm;
  const bool bounded = cosines && scale <= kLargestBoundedScale;
  alignas(64) float carry[kPanel];
  if (bounded) {
    scale_row(work.queries, work.queries, scale, keys.width * kBlock);
    clear(norm.top, kBlock);
    for (float& value : carry) value = 1;
  }
  for (int64_t first = 0; first < keys.count; first += kKeyChunk) {
    const Keys chunk = keys.slice(first, kKeyChunk);
    auto panel = [&]<int V>(int lane) {
      float* weights = work.weights + (work.tops ? first * kBlock : 0) + lane;
      float *top = norm.top + lane, *total = norm.total + lane;
      if (bounded) {
        work.offsets.apply(first, lane, scale, [&](auto shift) {
          bounded_panel<kBlock, V>(chunk, work.queries + lane, weights, total, shift);
        });
      } else {
        __builtin_memcpy(carry, top, sizeof carry);
        work.offsets.apply(first, lane, 1, [&](auto shift) {
          score_panel<kBlock, V>(chunk, work.queries + lane, weights, top, shift);
        });
        for (int at = 0; at < V * kLanes; at += kLanes) {
          store(carry + at, exp2((load(carry + at) - load(top + at)) * scale));
          store(total + at, load(total + at) * load(carry + at));
        }
        exponentiate_panel<kBlock, V>(chunk.count, weights, top, scale, weights, total);
      }
      if (work.mean)
        mix_panel<kBlock, V>(chunk, weights, first ? carry : nullptr, work.mean + lane);
    };
    for (int lane = 0; lane < count; lane += kPanel) {  // a few queries need no whole panel
      count - lane > kLanes ? panel.operator()<kPanelVectors>(lane) : panel.operator()<1>(lane);
    }
    if (work.tops)
      __builtin_memcpy(work.tops + first / kKeyChunk * kBlock, norm.top, sizeof norm.top);
  }
  if (work.mean) divide_by_totals(work.mean, keys.width, count, norm.total);
  return norm;
}

// A swept block's part in the keys' gradient.
struct Push {
  const float* anchors;  // [count, width]
  int64_t count;
  const float* pull;      // [count]
  float* scaled;          // room for kBlock padded rows at a spread stride
  float* grad;            // [keys, padded] += probabilities.T @ (pull * anchors)
  float* mass = nullptr;  // [keys] += probabilities.T @ pull
};

// body(head, first row, rows) for a worker's share of `heads` x `rows` queries. Shares are cut
// at panels, so that small batches still divide evenly.
template <class Body>
DISEN_INLINE void for_blocks(int64_t first_panel, int64_t last_panel, int64_t rows, Body body) {
  const int64_t panels = ceil_div(rows, kPanel);
  for (int64_t panel = first_panel; panel < last_panel;) {
    const int64_t first = panel % panels * kPanel;
    const int64_t count = smaller(smaller(kBlock, (last_panel - panel) * kPanel), rows - first);
    body(panel / panels, first, count);
    panel += ceil_div(count, kPanel);
  }
}

}  // namespace disen::DISEN_BACKEND
