// The two loops over a row's edges: a weighted sum of neighbours, and a dot product with each.
//
// One multiply-add per value loaded, so memory sets the speed. The row's own side stays in
// registers, a strip of columns at a time, and neighbours are prefetched across row boundaries.
#pragma once

#include "common/csr.h"
#include "common/simd.h"

namespace disen::DISEN_BACKEND {

constexpr int kStripVectors = 8;
constexpr int kStrip = kStripVectors * kLanes;

// Indexed by an edge before `end`, gives the column of a later edge: the one to prefetch,
// where each edge reads `width` floats.
DISEN_INLINE const int32_t* cols_ahead(const Csr& graph, int64_t end, int64_t width) {
  return graph.cols + smaller(width <= 32 ? 64 : 32, graph.edges - end);
}

// Reads rows [heads, width] of dense tables through a graph's columns. A head's columns are whole
// strips and then a last strip of V vectors, whose final vector may be partial. With kPlain, a row
// is exactly V vectors: constant strides save a third of the instructions.
template <int V, bool kPlain>
class Gather {
 public:
  Gather(const Csr& graph, int64_t heads, int64_t width)
      : graph_(graph),
        heads_(heads),
        width_(width),
        whole_((width - 1) / kStrip * kStrip),
        tail_(width - whole_ - (V - 1) * kLanes) {}

  // out[head] = sum over the edges of weights[edge - begin][head] * table[col][head];
  // with `add`, on top of what is there. `limit` is `end`, or the end of a later row.
  DISEN_INLINE void sum(int64_t begin, int64_t end, int64_t limit, const float* weights,
                        const float* table, float* out, bool add) const {
    for_strips([&]<int H, int N>(int64_t head, int64_t column, auto last) DISEN_LAMBDA {
      Vec sums[H][N];
      DISEN_UNROLL
      for (int h = 0; h < H; ++h) {
        DISEN_UNROLL
        for (int v = 0; v < N; ++v) sums[h][v] = add ? read<N>(out + column, h, v, last) : Vec{};
      }
      const float* weight = weights + head;
      for (int64_t edge = begin; edge < end; ++edge, weight += heads()) {
        const float* neighbour = fetch<H * N>(table + column, edge, limit);
        DISEN_UNROLL
        for (int h = 0; h < H; ++h) {
          DISEN_UNROLL
          for (int v = 0; v < N; ++v) sums[h][v] += weight[h] * read<N>(neighbour, h, v, last);
        }
      }
      DISEN_UNROLL
      for (int h = 0; h < H; ++h) {
        float* to = out + column + h * width_;
        DISEN_UNROLL
        for (int v = 0; v < N - 1; ++v) store(to + v * kLanes, sums[h][v]);
        last.store(to + (N - 1) * kLanes, sums[h][N - 1]);
      }
    });
  }

  // `sum` for each of some whole rows. Most rows are short, so the steps between them count.
  __attribute__((noinline)) void sum_rows(int64_t first, int64_t last, const float* weights,
                                          const float* table, float* out, bool add) const {
    const Gather local = *this;  // so that its fields can stay in registers across stores
    const int64_t limit = graph_.offsets[last];
    for (int64_t row = first; row < last; ++row) {
      const int64_t begin = local.graph_.offsets[row], end = local.graph_.offsets[row + 1];
      // The gathers hide these streams from the hardware.
      __builtin_prefetch(local.graph_.offsets + row + 64);
      __builtin_prefetch(local.graph_.cols + end + 256);
      __builtin_prefetch(weights + (end + 256) * local.heads());
      local.sum(begin, end, limit, weights + begin * local.heads(), table,
                out + row * local.stride(), add);
    }
  }

  // out[edge - begin][head] = own[head] . table[col][head]
  DISEN_INLINE void dots(int64_t begin, int64_t end, const float* own, const float* table,
                         float* out) const {
    for_strips([&]<int H, int N>(int64_t head, int64_t column, auto last) DISEN_LAMBDA {
      prefetch(own + column + 4 * heads() * width_, H * N * kLanes);
      Vec mine[H][N];
      DISEN_UNROLL
      for (int h = 0; h < H; ++h) {
        DISEN_UNROLL
        for (int v = 0; v < N; ++v) mine[h][v] = read<N>(own + column, h, v, last);
      }
      const bool carry = !kPlain && column > head * width_;
      float* to = out + head;
      for (int64_t edge = begin; edge < end; ++edge, to += heads()) {
        const float* neighbour = fetch<H * N>(table + column, edge, end);
        DISEN_UNROLL
        for (int h = 0; h < H; ++h) {
          Vec sum = mine[h][0] * read<N>(neighbour, h, 0, last);
          DISEN_UNROLL
          for (int v = 1; v < N; ++v) sum += mine[h][v] * read<N>(neighbour, h, v, last);
          to[h] = carry ? to[h] + sum_lanes(sum) : sum_lanes(sum);
        }
      }
    });
  }

 private:
  // body<heads, vectors>(head, column, last vector) per strip. Narrow heads share a strip.
  template <class Body>
  DISEN_INLINE void for_strips(Body body) const {
    if constexpr (kPlain) return body.template operator()<1, V>(0, 0, Whole{});
    int64_t head = 0;
    if constexpr (V <= kStripVectors / 2) {
      constexpr int kGroup = V <= kStripVectors / 4 ? 4 : 2;
      for (; whole_ == 0 && head + kGroup <= heads_; head += kGroup) {
        body.template operator()<kGroup, V>(head, head * width_, tail_);
      }
    }
    for (; head < heads_; ++head) {
      for (int64_t column = 0; column < whole_; column += kStrip) {
        body.template operator()<1, kStripVectors>(head, head * width_ + column, Whole{});
      }
      body.template operator()<1, V>(head, head * width_ + whole_, tail_);
    }
  }

  DISEN_INLINE int64_t heads() const { return kPlain ? 1 : heads_; }
  DISEN_INLINE int64_t stride() const { return kPlain ? V * kLanes : heads_ * width_; }

  template <int kVectors>
  DISEN_INLINE const float* fetch(const float* table, int64_t edge, int64_t end) const {
    prefetch(table + cols_ahead(graph_, end, kVectors * kLanes)[edge] * stride(),
             kVectors * kLanes);
    return table + graph_.cols[edge] * stride();
  }

  template <int N, class Last>
  DISEN_INLINE Vec read(const float* strip, int head, int v, Last last) const {
    const float* from = strip + head * width_ + v * kLanes;
    return v == N - 1 ? last.load(from) : load(from);
  }

  Csr graph_;
  int64_t heads_, width_, whole_;
  Prefix tail_;
};

// Calls body(gather) with the Gather that suits a width of at least 1.
template <int V = kStripVectors, class Body>
void with_gather(const Csr& graph, int64_t heads, int64_t width, const Body& body) {
  if constexpr (V > 1) {
    if ((width - 1) % kStrip / kLanes + 1 < V) return with_gather<V - 1>(graph, heads, width, body);
  }
  if (heads == 1 && width == V * kLanes) return body(Gather<V, true>(graph, heads, width));
  body(Gather<V, false>(graph, heads, width));
}

}  // namespace disen::DISEN_BACKEND
