// The parts of the sparse product that other CUDA kernels build on.
#pragma once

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

void run(Context& context, const PropagateArgs& args);

// Writes grad_x, or with `add` adds to it, from a grad whose repeats are already merged.
void pull_back(Context& context, const PropagateBackwardArgs& args, const Chosen& chosen, bool add);

}  // namespace disen::gpu
