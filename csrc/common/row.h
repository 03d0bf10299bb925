// A table's row as the operand of a per-edge loop: in registers when it fits, else in memory.
#pragma once

#include "common/simd.h"

namespace disen::DISEN_BACKEND {

// Rows of V vectors, the last one whole or a Prefix.
template <int V, class Last>
struct ShortRows {
  Last last;
  int64_t actual_width;

  DISEN_INLINE int64_t width() const { return __is_same(Last, Whole) ? V * kLanes : actual_width; }
  DISEN_INLINE void fetch(const float* row) const { prefetch(row, V * kLanes); }
  DISEN_INLINE Vec read(const float* row, int v) const {
    return v == V - 1 ? last.load(row + v * kLanes) : load(row + v * kLanes);
  }

  // A row that every edge of a loop reads.
  struct Held {
    Vec lanes[V];
  };
  DISEN_INLINE Held hold(const float* row) const {
    Held held;
    DISEN_UNROLL
    for (int v = 0; v < V; ++v) held.lanes[v] = read(row, v);
    return held;
  }

  DISEN_INLINE float dot(const Held& held, const float* row) const {
    Vec sum = held.lanes[0] * read(row, 0);
    DISEN_UNROLL
    for (int v = 1; v < V; ++v) sum += held.lanes[v] * read(row, v);
    return sum_lanes(sum);
  }

  struct Sum {
    Vec lanes[V];
  };
  DISEN_INLINE Sum start(float*) const { return {}; }
  DISEN_INLINE void add(Sum& sum, float scale, const float* row) const {
    DISEN_UNROLL
    for (int v = 0; v < V; ++v) sum.lanes[v] += scale * read(row, v);
  }
  DISEN_INLINE void finish(const Sum& sum, float* to) const {
    DISEN_UNROLL
    for (int v = 0; v < V - 1; ++v) store(to + v * kLanes, sum.lanes[v]);
    last.store(to + (V - 1) * kLanes, sum.lanes[V - 1]);
  }
};

struct AnyRows {
  int64_t actual_width;

  DISEN_INLINE int64_t width() const { return actual_width; }
  DISEN_INLINE void fetch(const float* row) const { prefetch(row, width()); }
  DISEN_INLINE const float* hold(const float* row) const { return row; }
  DISEN_INLINE float dot(const float* held, const float* row) const {
    return DISEN_BACKEND::dot(held, row, width());
  }

  using Sum = float*;
  DISEN_INLINE Sum start(float* to) const { return clear(to, width()), to; }
  DISEN_INLINE void add(Sum sum, float scale, const float* row) const {
    add_row(sum, row, scale, width());
  }
  DISEN_INLINE void finish(Sum, float*) const {}
};

// Calls body(rows) with the kind of rows that suits a width.
template <int V = 8, class Body>
void with_rows(int64_t width, const Body& body) {
  if constexpr (V == 0) {
    body(AnyRows{width});
  } else {
    if (ceil_div(width, kLanes) != V) return with_rows<V - 1>(width, body);
    if (width == V * kLanes) return body(ShortRows<V, Whole>{{}, width});
    body(ShortRows<V, Prefix>{Prefix(width - (V - 1) * kLanes), width});
  }
}

}  // namespace disen::DISEN_BACKEND
