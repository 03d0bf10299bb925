// The two loops over a graph's edges on a GPU: a weighted sum of neighbours, and a dot product with
// each. Memory sets the speed.
//
// A group of lanes, sized to the width, takes a row, with 16-byte loads where they are aligned. A
// hub is cut at multiples of kPiece edges; other groups take its later pieces, which are then added
// in order. Nothing depends on a value that the host would have to wait for.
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

  __device__ int64_t find(int64_t row) const { return first ? first[row] : row; }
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

// An edge's part in a sum: weight times a row of the table. A negative row is skipped.
struct Term {
  int64_t row;
  float weight;
};

struct RowSums {
  Csr graph;
  Chosen chosen;
  int64_t heads, width;
  const float* table;  // [any, heads, width]; null for ones
  float* out;          // [chosen rows, heads, width]
  bool add = false;    // on top of what out holds
};

inline bool can_pack(int64_t width, const void* a, const void* b) {
  return width % 4 == 0 &&
         (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % 16 == 0;
}

template <int V, class TermOf>
void sum_pieces(Context& context, const RowSums& job, TermOf term_of, float* later,
                int64_t windows) {
  const int64_t stride = job.heads * job.width;
  // Windows come first: they are the longest.
  for_groups(context, windows + job.chosen.rows.count, Group::covering(stride / V),
             [=] __device__(int64_t item, Group group) {
               const int64_t place = item - windows;
               const Piece piece = place < 0
                                       ? Piece::in_window(job.graph, item)
                                       : Piece::first_of(job.graph, row_at(job.chosen.rows, place));
               if (place < 0 && (piece.begin == piece.end || job.chosen.find(piece.row) < 0))
                 return;
               float* out = place < 0 ? later + item * stride : job.out + place * stride;
               for (int64_t column = group.lane() * V; column < stride; column += group.lanes * V) {
                 const int64_t head = job.heads == 1 ? 0 : column / job.width;
                 Pack<V> sum = job.add && place >= 0 ? load<V>(out + column) : Pack<V>{};
#pragma unroll 4
                 for (int64_t edge = piece.begin; edge < piece.end; ++edge) {
                   const Term term = term_of(piece.row, edge, job.graph.cols[edge], head);
                   if (term.row < 0) continue;
                   const Pack<V> values =
                       job.table ? load<V>(job.table + term.row * stride + column) : Pack<V>{{1}};
                   for (int v = 0; v < V; ++v) sum.at[v] += term.weight * values.at[v];
                 }
                 *reinterpret_cast<Pack<V>*>(out + column) = sum;
               }
             });
}

void add_later_pieces(Context& context, const RowSums& job, const float* later);

// out[place][head] = sum over the row's edges of term_of(row, edge, col, head).
template <class TermOf>
void sum_rows(Context& context, const RowSums& job, TermOf term_of) {
  const int64_t windows = job.graph.edges > kPiece ? ceil_div(job.graph.edges, kPiece) : 0;
  float* later = scratch<float>(context, windows * job.heads * job.width);
  can_pack(job.width, job.table, job.out) ? sum_pieces<4>(context, job, term_of, later, windows)
                                          : sum_pieces<1>(context, job, term_of, later, windows);
  if (windows) add_later_pieces(context, job, later);
}

struct EdgeDots {
  Csr graph;
  Chosen chosen;
  int64_t heads, width;
  const float* own;    // [any, heads, width], at chosen.find(row)
  const float* table;  // [columns, heads, width]
  float* out;          // [edges, heads]; 0 for a row that is not chosen
};

template <int V, class Finish>
void dot_pieces(Context& context, const EdgeDots& job, Finish finish) {
  const int64_t windows = ceil_div(job.graph.edges, kPiece), stride = job.heads * job.width;
  for_groups(context, (windows + job.graph.rows) * job.heads, Group::covering(job.width / V),
             [=] __device__(int64_t task, Group group) {
               const int64_t item = task / job.heads, head = task % job.heads;
               const Piece piece = item < windows ? Piece::in_window(job.graph, item)
                                                  : Piece::first_of(job.graph, item - windows);
               const int64_t mine = job.chosen.find(piece.row), end = mine < 0 ? 0 : job.width;
               for (int64_t edge = piece.begin; edge < piece.end; ++edge) {
                 float sum = 0;
                 for (int64_t column = group.lane() * V; column < end; column += group.lanes * V) {
                   const int64_t at = head * job.width + column;
                   const Pack<V> a = load<V>(job.own + mine * stride + at);
                   const Pack<V> b = load<V>(job.table + job.graph.cols[edge] * stride + at);
                   for (int v = 0; v < V; ++v) sum += a.at[v] * b.at[v];
                 }
                 sum = group.sum(sum);
                 if (group.lane() == 0) job.out[edge * job.heads + head] = finish(piece.row, sum);
               }
             });
}

// out[edge][head] = finish(row, own[row][head] . table[col][head])
template <class Finish>
void edge_dots(Context& context, const EdgeDots& job, Finish finish) {
  can_pack(job.width, job.own, job.table) ? dot_pieces<4>(context, job, finish)
                                          : dot_pieces<1>(context, job, finish);
}

}  // namespace disen::gpu
