// A gather over a row's edges whose weights, or whose dot products, belong to the caller's code.
//
// The scalar work of each edge then hides behind the wait for its neighbour. As in gather.h, the
// row's own side stays in registers, a strip of columns at a time.
#pragma once

#include "common/bf16.h"
#include "common/gather.h"
#include "common/row_sums.h"

namespace disen::DISEN_BACKEND {

// For at most kTaskEdges edges at a time. V and kPlain are as in Gather. With kHalved, a table has
// each two vectors of a row in one, as the low and high bfloat16 halves of its lanes.
template <int V, bool kPlain, bool kHalved = false>
class EdgeWalk {
 public:
  EdgeWalk(const Csr& graph, int64_t width)
      : graph_(graph),
        width_(width),
        whole_((width - 1) / kStrip * kStrip),
        tail_(width - whole_ - (V - 1) * kLanes) {}

  // out = sum over the edges of weight(edge, col) * table[col]; with `add`, on top of what is
  // there.
  template <class Weight>
  DISEN_INLINE void sum(int64_t begin, int64_t end, const float* table, Weight weight, float* out,
                        bool add = false) const {
    walk<true, false>(begin, end, table, weight, out, nullptr, 0, add);
  }

  // take(edge, col, own . table[col])
  template <class Take>
  DISEN_INLINE void dots(int64_t begin, int64_t end, const float* table, const float* own,
                         Take take) const {
    walk<false, true>(begin, end, table, 0, nullptr, own, take);
  }

  // Both, for one reading of each neighbour.
  template <class Weight, class Take>
  DISEN_INLINE void sum_and_dots(int64_t begin, int64_t end, const float* table, Weight weight,
                                 float* out, const float* own, Take take) const {
    walk<true, true>(begin, end, table, weight, out, own, take);
  }

  DISEN_INLINE void fetch(const float* table, int64_t row) const {
    const int64_t width = kPlain ? V * kLanes : width_;
    prefetch(table + row * width, width);
  }

 private:
  static constexpr int64_t kRowsAhead = 4;  // the gathers hide a row's stream from the hardware

  template <bool kSums, bool kDots, class Weight, class Take>
  DISEN_INLINE void walk(int64_t begin, int64_t end, const float* table, Weight weight, float* out,
                         const float* own, Take take, bool add = false) const {
    const int64_t width = kPlain ? V * kLanes : width_;
    float earlier[kDots && !kPlain ? kTaskEdges : 1];  // the dots over the strips so far
    auto strip = [&]<int N, bool kIsLast>(int64_t column, auto last) DISEN_LAMBDA {
      auto read = [&](const float* from, int v) DISEN_LAMBDA {
        return v == N - 1 ? last.load(from + v * kLanes) : load(from + v * kLanes);
      };
      Vec sums[N], mine[N];
      DISEN_UNROLL
      for (int v = 0; v < N; ++v) sums[v] = add ? read(out + column, v) : Vec{};
      if constexpr (kDots) {
        prefetch(own + column + kRowsAhead * width, N * kLanes);
        DISEN_UNROLL
        for (int v = 0; v < N; ++v) mine[v] = read(own + column, v);
      }
      const int32_t* ahead = cols_ahead(graph_, end, N * kLanes);
      for (int64_t edge = begin; edge < end; ++edge) {
        const int64_t col = graph_.cols[edge];
        prefetch(table + ((column + ahead[edge] * width) >> kHalved), N * kLanes >> kHalved);
        const float* neighbour = table + ((column + col * width) >> kHalved);
        float scale = 0;
        if constexpr (kSums) scale = weight(edge, col);
        Vec products[2] = {};
        DISEN_UNROLL
        for (int v = 0; v < N; ++v) {
          Vec value = kHalved ? load(neighbour + v / 2 * kLanes) : read(neighbour, v);
          if constexpr (kHalved) value = v % 2 ? high_half(value) : low_half(value);
          if constexpr (kSums) sums[v] += scale * value;
          if constexpr (kDots)
            products[v % 2] = v < 2 ? mine[v] * value : products[v % 2] + mine[v] * value;
        }
        if constexpr (kDots) {
          float dot = sum_lanes(N > 1 ? products[0] + products[1] : products[0]);
          if (!kPlain && column) dot += earlier[edge - begin];
          if constexpr (kIsLast) {
            take(edge, col, dot);
          } else {
            earlier[edge - begin] = dot;
          }
        }
      }
      if constexpr (kSums) {
        DISEN_UNROLL
        for (int v = 0; v < N - 1; ++v) store(out + column + v * kLanes, sums[v]);
        last.store(out + column + (N - 1) * kLanes, sums[N - 1]);
      }
    };
    if constexpr (kPlain) {
      strip.template operator()<V, true>(0, Whole{});
    } else {
      for (int64_t column = 0; column < whole_; column += kStrip) {
        strip.template operator()<kStripVectors, false>(column, Whole{});
      }
      strip.template operator()<V, true>(whole_, tail_);
    }
  }

  Csr graph_;
  int64_t width_, whole_;
  Prefix tail_;
};

// Calls body(walk) with the EdgeWalk that suits a width of at least 1.
template <int V = kStripVectors, class Body>
void with_walk(const Csr& graph, int64_t width, const Body& body) {
  if constexpr (V > 1) {
    if ((width - 1) % kStrip / kLanes + 1 < V) return with_walk<V - 1>(graph, width, body);
  }
  if constexpr ((V & (V - 1)) == 0) {  // the usual widths earn a copy of the code
    if (width == V * kLanes) return body(EdgeWalk<V, true>(graph, width));
  }
  body(EdgeWalk<V, false>(graph, width));
}

constexpr int64_t kHalvedUnit = 64;  // a halved table's width is a multiple of this

// The same for a halved table.
template <class Body>
void with_halved_walk(const Csr& graph, int64_t width, const Body& body) {
  if constexpr (kStrip > kHalvedUnit) {  // there are registers for the usual widths' whole rows
    if (width == 64) return body(EdgeWalk<4, true, true>(graph, width));
    if (width == 128) return body(EdgeWalk<8, true, true>(graph, width));
    if (width == 192) return body(EdgeWalk<12, true, true>(graph, width));
    if (width % kStrip) return body(EdgeWalk<4, false, true>(graph, width));
  }
  body(EdgeWalk<kStripVectors, false, true>(graph, width));
}

}  // namespace disen::DISEN_BACKEND
