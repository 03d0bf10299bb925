// The two loops over a graph's edges on a GPU: a weighted sum of neighbours, and a dot product with
// each. Memory sets the speed.
//
// A group of lanes, sized to the width, takes a row, with 16-byte loads where they are aligned. A
// hub is cut at multiples of kPiece edges; other groups take its later pieces, which are then added
// in order. Gathers go in batches with no branch between them, so that their latencies overlap.
// Nothing depends on a value that the host would have to wait for.
#pragma once

#include "common/csr.h"
#include "common/device.cuh"

namespace disen::gpu {

constexpr int64_t kPiece = 256;

// A selection, seen from the graph's side. With no selection, all pointers are null.
struct Chosen {
  Selection rows;
  const int64_t* order;  // the selection's places, sorted by row
  const int32_t* first;  // for each of the graph's rows, where its places begin in `order`; or -1

  __device__ int find(int row) const { return first ? first[row] : row; }
};

inline Chosen all_rows(const Csr& graph) { return {{nullptr, graph.rows}, nullptr, nullptr}; }

Chosen choose(Context& context, const Csr& graph, Selection rows);

// Adds up values [rows.count, width] over repeats of a row. A row's sum is at chosen.find(row).
const float* merge_repeats(Context& context, const Chosen& chosen, const float* values,
                           int64_t width);

// The edges that one group takes: a row's first piece, or the piece in a window of kPiece edges.
struct Piece {
  int64_t row, begin, end;

  __device__ static Piece first_of(const Csr& graph, int64_t row) {
    const int64_t begin = graph.offsets[row], end = graph.offsets[row + 1];
    return {row, begin, end - begin > kPiece ? (begin / kPiece + 1) * kPiece : end};
  }

  // Empty unless the window continues a hub.
  __device__ static Piece in_window(const Csr& graph, int64_t window) {
    const int64_t edge = window * kPiece;
    int64_t row = 0;
    for (int64_t above = graph.rows; above - row > 1;) {
      const int64_t middle = (row + above) / 2;
      graph.offsets[middle] <= edge ? row = middle : above = middle;
    }
    const int64_t begin = graph.offsets[row], end = graph.offsets[row + 1];
    return {row, edge, end - begin > kPiece && begin < edge ? smaller(end, edge + kPiece) : edge};
  }
};

DISEN_SHARED int64_t windows_of(const Csr& graph) {
  return graph.edges > kPiece ? ceil_div(graph.edges, kPiece) : 0;
}

// Whether a row has later pieces.
__device__ inline bool is_hub(const Csr& graph, int64_t row) {
  return graph.offsets[row + 1] - graph.offsets[row] > kPiece;
}

// Where a piece's result goes: to its row's place in `out`, or to its window in `later`.
struct Sink {
  float *out, *later;
  int64_t stride;

  Sink(Context& context, const Csr& graph, float* out, int64_t stride)
      : out(out), later(scratch<float>(context, windows_of(graph) * stride)), stride(stride) {
    require_narrow(stride);
  }

  __device__ float* at(int64_t place) const {
    return place < 0 ? later + ~place * stride : out + place * stride;
  }

  // One column's sum over all of a row's pieces.
  __device__ float whole(const Csr& graph, int64_t row, int64_t place, int64_t column) const {
    const int64_t first = Piece::first_of(graph, row).end, end = graph.offsets[row + 1];
    float sum = 0;
#pragma unroll 4
    for (unsigned window = first / kPiece; first < end && window * kPiece < end; ++window)
      sum += later[window * stride + column];
    return out[place * stride + column] + sum;
  }
};

// body(piece, place, group) for each piece of the chosen rows. A later piece's place is ~window.
template <class Body>
void for_pieces(Context& context, const Csr& graph, const Chosen& chosen, Group lanes, Body body) {
  const int64_t windows = windows_of(graph);  // they come first, as they are the longest
  for_groups(context, windows + chosen.rows.count, lanes,
             [=] __device__(int64_t item, Group group) {
               const int64_t place = item < windows ? ~item : item - windows;
               const Piece piece = place < 0 ? Piece::in_window(graph, item)
                                             : Piece::first_of(graph, row_at(chosen.rows, place));
               if (place >= 0 || (piece.begin < piece.end && chosen.find(piece.row) >= 0))
                 body(piece, place, group);
             });
}

// An edge's part in a sum: weight times a row of the table. A negative row is skipped.
struct Term {
  int row;
  float weight;
};

// sum + the piece's term_of(edge, col), for V columns of a table that starts at those columns.
template <int V, class TermOf>
__device__ __forceinline__ Pack<V> gather(const Csr& graph, const Piece& piece, const float* table,
                                          int stride, TermOf term_of, Pack<V> sum = {}) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (unsigned first = piece.begin, end = piece.end; first < end; first += kInFlight) {
    const int last = end - 1 - first;
    Term terms[kInFlight];
    Pack<V> values[kInFlight];
    unrolled<kInFlight>([&](int i) {  // past the end, the last edge is read again and then skipped
      const unsigned edge = first + (i < last ? i : last);
      terms[i] = term_of(edge, graph.cols[edge]);
    });
    unrolled<kInFlight>([&](int i) {
      values[i] = terms[i].row < 0 ? Pack<V>{} : load<V>(row_of(table, terms[i].row, stride));
    });
    unrolled<kInFlight>([&](int i) {
      if (i > last || terms[i].row < 0) return;
      unrolled<V>([&](int v) { sum.at[v] += terms[i].weight * values[i].at[v]; });
    });
  }
  return sum;
}

// each(edge, own . table[col]) for the piece's edges in order, on every lane of the group.
template <int V, class Each>
__device__ __forceinline__ void edge_dots(const Csr& graph, const Piece& piece, Group group,
                                          const float* own, const float* table, int stride,
                                          int width, Each each) {
#pragma unroll 1
  for (unsigned first = piece.begin, end = piece.end; first < end; first += 4) {
    int cols[4];
    unrolled<4>([&](int i) { cols[i] = first + i < end ? graph.cols[first + i] : -1; });
    const Pack<4> dots = group.dots<V>(own, table, cols, stride, width);
    unrolled<4>([&](int i) {
      if (cols[i] >= 0) each(first + i, dots.at[i]);
    });
  }
}

}  // namespace disen::gpu
