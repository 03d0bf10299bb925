// The sparse product, and the same on the transpose for its backward pass. With a selection, that
// pass reads every edge's column, but gathers only from the rows that were selected.
#include "propagate/propagate.cuh"

namespace disen::gpu {

void add_later_pieces(Context& context, const RowSums& job, const Sink& sink) {
  for_groups(context, job.chosen.rows.count, Group::covering(sink.stride / 4),
             [=] __device__(int64_t place, Group group) {
               const int64_t row = row_at(job.chosen.rows, place);
               if (!is_hub(job.graph, row)) return;
#pragma unroll 1
               for (int64_t column = group.lane(); column < sink.stride; column += group.lanes) {
                 sink.at(place)[column] = sink.whole(job.graph, row, place, column);
               }
             });
}

void run(Context& context, const PropagateArgs& args) {
  const Chosen chosen = choose(context, args.graph, args.rows);
  sum_rows(context, {args.graph, chosen, args.heads, args.width, args.x, args.out, false},
           [=] __device__(unsigned edge, int col, unsigned head) {
             return Term{col, *row_of(args.weight + head, edge, args.heads)};
           });
}

void pull_back(Context& context, const PropagateBackwardArgs& args, const Chosen& chosen,
               bool add) {
  const Csr& graph = args.graph.transposed;
  const float* weight = args.transposed_weight ? args.transposed_weight : args.weight;
  const int32_t* order = args.transposed_weight ? nullptr : args.graph.order;
  sum_rows(context, {graph, all_rows(graph), args.heads, args.width, args.grad, args.grad_x, add},
           [=] __device__(unsigned edge, int col, unsigned head) {
             return Term{chosen.find(col),
                         *row_of(weight + head, order ? order[edge] : edge, args.heads)};
           });
}

template <int V>
void weight_gradient(Context& context, const PropagateBackwardArgs& args, const Chosen& chosen) {
  const Csr graph = args.graph.forward;
  require_narrow(args.heads * args.width);
  // A group has up to a warp's worth of heads side by side.
  const Group part = Group::covering(args.width / V),
              lanes = Group::covering(args.heads * part.lanes);
  for_pieces(context, graph, all_rows(graph), lanes,
             [=] __device__(const Piece& piece, int64_t, Group group) {
               const int64_t place = chosen.find(piece.row), stride = args.heads * args.width;
               for (int64_t head = group.lane() / part.lanes; head < args.heads;
                    head += group.lanes / part.lanes) {
                 const int64_t start = head * args.width;
                 edge_dots<V>(graph, piece, part, args.grad + larger(place, 0) * stride + start,
                              args.x + start, stride, place < 0 ? 0 : args.width,
                              [&](unsigned edge, float dot) {
                                if (part.lane() == 0)
                                  args.grad_weight[edge * args.heads + head] = dot;
                              });
               }
             });
}

void run(Context& context, const PropagateBackwardArgs& args) {
  const Chosen chosen = choose(context, args.graph.forward, args.rows);
  PropagateBackwardArgs merged = args;
  merged.grad = merge_repeats(context, chosen, args.grad, args.heads * args.width);
  if (args.grad_weight) {
    (can_pack(args.width, merged.grad, args.x) ? weight_gradient<4>
                                               : weight_gradient<1>)(context, merged, chosen);
  }
  if (args.grad_x) pull_back(context, merged, chosen, false);
}

}  // namespace disen::gpu
