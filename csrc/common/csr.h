// Sparse patterns as the kernels see them.
#pragma once

#include "common/context.h"

namespace disen {

// Row i holds the edges offsets[i] to offsets[i + 1] - 1, by rising column.
struct Csr {
  const int64_t* offsets;
  const int32_t* cols;
  int64_t rows, columns, edges;
};

// A pattern with its transpose, whose edge e is the pattern's edge order[e]. A symmetric pattern
// is its own transpose: the two share their pointers.
struct Pattern {
  Csr forward, transposed;
  const int32_t* order;
};

DISEN_SHARED bool is_symmetric(const Pattern& graph) {
  return graph.forward.offsets == graph.transposed.offsets &&
         graph.forward.cols == graph.transposed.cols;
}

// The rows that an op computes, in any order and with repeats. Null ids mean every row.
struct Selection {
  const int64_t* ids;
  int64_t count;
};

DISEN_SHARED int64_t row_at(const Selection& rows, int64_t place) {
  return rows.ids ? rows.ids[place] : place;
}

}  // namespace disen
