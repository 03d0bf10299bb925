// The part of a graph that a selection of rows touches, as a pattern of its own.
#pragma once

#include "common/csr.h"
#include "common/workers.h"

namespace disen::DISEN_BACKEND {

// Edge e of `csr` is the full graph's edge source[e]. A null source means the full graph.
struct Subgraph {
  Csr csr;
  const int32_t* source;
};

// Row i is the graph's row rows.ids[i].
inline Subgraph select_rows(Context& context, const Csr& graph, Selection rows) {
  if (!rows.ids) return {graph, nullptr};
  int64_t* offsets = scratch<int64_t>(context, rows.count + 1);
  offsets[0] = 0;
  for (int64_t i = 0; i < rows.count; ++i) {
    offsets[i + 1] = offsets[i] + graph.offsets[rows.ids[i] + 1] - graph.offsets[rows.ids[i]];
  }
  const int64_t edges = offsets[rows.count];
  int32_t *cols = scratch<int32_t>(context, 2 * edges + 1), *source = cols + edges;
  for_rows(context, rows.count, 16, [&](int64_t i) {
    const int64_t shift = graph.offsets[rows.ids[i]] - offsets[i];
    for (int64_t edge = offsets[i]; edge < offsets[i + 1]; ++edge) {
      cols[edge] = graph.cols[edge + shift];
      source[edge] = edge + shift;
    }
  });
  return {{offsets, cols, rows.count, graph.columns, edges}, source};
}

// The transpose of select_rows, by a counting sort.
inline Subgraph select_transposed(Context& context, const Pattern& graph, Selection rows) {
  if (!rows.ids) return {graph.transposed, graph.order};
  const Csr& full = graph.forward;
  auto for_edges = [&](auto body) {
    for (int64_t i = 0; i < rows.count; ++i) {
      const int64_t end = full.offsets[rows.ids[i] + 1];
      for (int64_t edge = full.offsets[rows.ids[i]]; edge < end; ++edge) body(i, edge);
    }
  };
  // Counted two places up, so that filling leaves the offsets where they belong.
  int64_t* offsets = scratch<int64_t>(context, full.columns + 2);
  __builtin_memset(offsets, 0, (full.columns + 2) * sizeof(int64_t));
  for_edges([&](int64_t, int64_t edge) { ++offsets[full.cols[edge] + int64_t{2}]; });
  for (int64_t column = 0; column < full.columns; ++column)
    offsets[column + 2] += offsets[column + 1];
  const int64_t edges = offsets[full.columns + 1];
  int32_t *cols = scratch<int32_t>(context, 2 * edges + 1), *source = cols + edges;
  for_edges([&](int64_t i, int64_t edge) {
    const int64_t place = offsets[full.cols[edge] + 1]++;
    cols[place] = i;
    source[place] = edge;
  });
  return {{offsets, cols, full.columns, rows.count, edges}, source};
}

// The full graph's per-edge values [edges, heads], in a subgraph's order.
inline const float* edge_values(Context& context, const Subgraph& part, const float* values,
                                int64_t heads = 1) {
  if (!part.source) return values;
  float* picked = scratch<float>(context, part.csr.edges * heads);
  const int32_t* source = part.source;
  // A known size makes each copy one move, and the prefetch hides the scattered reads.
  auto pick = [=, &context, last = part.csr.edges - 1]<int kHeads>() {
    for_rows(context, last + 1, 2 * heads, [=](int64_t edge) {
      const int64_t count = kHeads ? kHeads : heads;
      if (kHeads != 1) __builtin_prefetch(values + source[smaller(edge + 64, last)] * count);
      float* to = picked + edge * count;
      const float* from = values + source[edge] * count;
      if constexpr (kHeads) return void(__builtin_memcpy(to, from, kHeads * sizeof(float)));
      scale_row(to, from, 1, count);
    });
  };
  heads == 1   ? pick.operator()<1>()
  : heads == 2 ? pick.operator()<2>()
  : heads == 4 ? pick.operator()<4>()
               : pick.operator()<0>();
  return picked;
}

}  // namespace disen::DISEN_BACKEND
