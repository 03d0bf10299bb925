// The sparse product, and the same on the transpose for its backward pass. With a selection, that
// pass reads every edge's column, but gathers only from the rows that were selected.
#include "common/sparse.cuh"
#include "propagate/propagate.h"

namespace disen::gpu {

void run(Context& context, const PropagateArgs& args) {
  const Chosen chosen = choose(context, args.graph, args.rows);
  sum_rows(context, {args.graph, chosen, args.heads, args.width, args.x, args.out},
           [=] __device__(int64_t, int64_t edge, int64_t col, int64_t head) {
             return Term{col, args.weight[edge * args.heads + head]};
           });
}

void run(Context& context, const PropagateBackwardArgs& args) {
  const Pattern& graph = args.graph;
  const Chosen chosen = choose(context, graph.forward, args.rows);
  const float* grad = merge_repeats(context, chosen, args.grad, args.heads * args.width);
  if (args.grad_weight) {
    edge_dots(context,
              {graph.forward, chosen, args.heads, args.width, grad, args.x, args.grad_weight},
              [] __device__(int64_t, float dot) { return dot; });
  }
  if (!args.grad_x) return;
  sum_rows(
      context,
      {graph.transposed, all_rows(graph.transposed), args.heads, args.width, grad, args.grad_x},
      [=] __device__(int64_t, int64_t edge, int64_t col, int64_t head) {
        return Term{chosen.find(col),
                    args.transposed_weight
                        ? args.transposed_weight[edge * args.heads + head]
                        : args.weight[args.graph.order[edge] * args.heads + head]};
      });
}

}  // namespace disen::gpu
