// Loops over a number for each edge and head, in the pieces of sparse.cuh.
#pragma once

#include "common/reduce.cuh"
#include "common/sparse.cuh"

namespace disen::gpu {

// A row's lanes: the heads side by side, and several edges at once, so that loads coalesce.
struct EdgeLanes {
  Group all;
  int heads;  // lanes across them

  EdgeLanes(const Csr& graph, int64_t count) : heads(Group::covering(count).lanes) {
    all = Group::covering(heads * (1 + graph.edges / larger(2 * graph.rows, 1)));
  }
  __device__ int head() const { return all.lane() % heads; }
  __device__ int edge() const { return all.lane() / heads; }
  __device__ int edges() const { return all.lanes / heads; }
};

// body(row, edge, head) for each of them.
template <class Body>
void for_edges(Context& context, const Csr& graph, int64_t heads, Body body) {
  const EdgeLanes lanes(graph, heads);
  for_pieces(context, graph, all_rows(graph), lanes.all,
             [=] __device__(const Piece& piece, int64_t, Group) {
#pragma unroll 1
               for (int64_t edge = piece.begin + lanes.edge(); edge < piece.end;
                    edge += lanes.edges()) {
#pragma unroll 1
                 for (int64_t head = lanes.head(); head < heads; head += lanes.heads) {
                   body(piece.row, edge, head);
                 }
               }
             });
}

// out[row][head] combines `start` and value(row, edge, head) over the row's edges.
template <class Combine, class Value>
void reduce_edges(Context& context, const Csr& graph, int64_t heads, float start, float* out,
                  Value value) {
  const Sink sink(context, graph, out, heads);
  const EdgeLanes lanes(graph, heads);
  for_pieces(context, graph, all_rows(graph), lanes.all,
             [=] __device__(const Piece& piece, int64_t place, Group group) {
#pragma unroll 1
               for (int64_t first = 0; first < heads; first += lanes.heads) {
                 const int64_t head = first + lanes.head(), end = head < heads ? piece.end : 0;
                 float result = start;
#pragma unroll 2
                 for (int64_t edge = piece.begin + lanes.edge(); edge < end;
                      edge += lanes.edges()) {
                   result = Combine{}(result, value(piece.row, edge, head));
                 }
                 for (int offset = group.lanes / 2; offset >= lanes.heads; offset /= 2) {
                   result = Combine{}(result, __shfl_xor_sync(group.mask(), result, offset));
                 }
                 if (head < heads && lanes.edge() == 0) sink.at(place)[head] = result;
               }
             });
  for_each(context, windows_of(graph) ? graph.rows * heads : 0, [=] __device__(int64_t at) {
    const int64_t row = at / heads;
    if (!is_hub(graph, row)) return;
    float result = out[at];
    for (int64_t window = Piece::first_of(graph, row).end / kPiece;
         window * kPiece < graph.offsets[row + 1]; ++window) {
      result = Combine{}(result, sink.at(~window)[at % heads]);
    }
    out[at] = result;
  });
}

template <class Value>
void sum_edges(Context& context, const Csr& graph, int64_t heads, float* out, Value value) {
  reduce_edges<Add>(context, graph, heads, 0, out, value);
}

}  // namespace disen::gpu
