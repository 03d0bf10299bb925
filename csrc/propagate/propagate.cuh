// The parts of the sparse product that other CUDA kernels build on.
#pragma once

#include "common/reduce.cuh"
#include "common/sparse.cuh"
#include "propagate/propagate.h"

namespace disen::gpu {

struct RowSums {
  Csr graph;
  Chosen chosen;
  int64_t heads, width;
  const float* table;  // [any, heads, width]
  float* out;          // [chosen rows, heads, width]
  bool add;            // on top of what out holds
};

template <int V, class TermOf>
void sum_pieces(Context& context, const RowSums& job, const Sink& sink, TermOf term_of) {
  for_pieces(context, job.graph, job.chosen, Group::covering(sink.stride / V),
             [=] __device__(const Piece& piece, int64_t place, Group group) {
               for (int64_t column = group.lane() * V; column < sink.stride;
                    column += group.lanes * V) {
                 const unsigned head = job.heads == 1 ? 0 : column / job.width;
                 float* out = sink.at(place) + column;
                 store<V>(out, gather<V>(
                                   job.graph, piece, job.table + column, sink.stride,
                                   [&](unsigned edge, int col) { return term_of(edge, col, head); },
                                   job.add && place >= 0 ? load<V>(out) : Pack<V>{}));
               }
             });
}

void add_later_pieces(Context& context, const RowSums& job, const Sink& sink);

// out[place][head] = sum over the row's edges of term_of(edge, col, head).
template <class TermOf>
void sum_rows(Context& context, const RowSums& job, TermOf term_of) {
  const Sink sink(context, job.graph, job.out, job.heads * job.width);
  can_pack(job.width, job.table, job.out) ? sum_pieces<4>(context, job, sink, term_of)
                                          : sum_pieces<1>(context, job, sink, term_of);
  if (windows_of(job.graph)) add_later_pieces(context, job, sink);
}

// The lanes for a row's [edges, heads] numbers: the heads side by side, and several edges at once.
struct EdgeLanes {
  Group all;
  int heads;  // lanes across them

  EdgeLanes(const Csr& graph, int64_t count) : heads(Group::covering(count).lanes) {
    all = Group::covering(heads * (1 + graph.edges / larger(2 * graph.rows, 1)));
  }
  __device__ int head() const { return all.lane() % heads; }
  __device__ int edge() const { return all.lane() / heads; }
  __device__ int edges() const { return all.lanes / heads; }

  // Over the lanes that share a head. Every lane must call it.
  template <class Combine>
  __device__ float reduce(float value, Combine combine) const {
    for (int offset = all.lanes / 2; offset >= heads; offset /= 2) {
      value = combine(value, __shfl_xor_sync(all.mask(), value, offset));
    }
    return value;
  }
};

// out[row][head] = sum over the row's edges of value(edge, head).
template <class Value>
void sum_edges(Context& context, const Csr& graph, int64_t heads, float* out, Value value) {
  const Sink sink(context, graph, out, heads);
  const EdgeLanes lanes(graph, heads);
  for_pieces(context, graph, all_rows(graph), lanes.all,
             [=] __device__(const Piece& piece, int64_t place, Group) {
               for (int64_t first = 0; first < heads; first += lanes.heads) {
                 const int64_t head = first + lanes.head();
                 float sum = 0;
                 for (int64_t edge = piece.begin + lanes.edge(); head < heads && edge < piece.end;
                      edge += lanes.edges()) {
                   sum += value(edge, head);
                 }
                 sum = lanes.reduce(sum, Add{});
                 if (head < heads && lanes.edge() == 0) sink.at(place)[head] = sum;
               }
             });
  if (windows_of(graph)) add_later_pieces(context, {graph, all_rows(graph)}, sink);
}

void run(Context& context, const PropagateArgs& args);

// Writes grad_x, or with `add` adds to it, from a grad whose repeats are already merged.
void pull_back(Context& context, const PropagateBackwardArgs& args, const Chosen& chosen, bool add);

}  // namespace disen::gpu
