// Masked propagation: two gathers an edge forward (u, x), and three backward (x, grad, u), or four
// on a pattern that is not symmetric. One float is kept per edge.
#include "common/sparse.cuh"
#include "masked_propagate/masked_propagate.h"
#include "unit/unit.h"

namespace disen::gpu {

void run(Context&, const UnitBackwardArgs&);

void run(Context& context, const MaskedPropagateArgs& args) {
  const Csr& graph = args.graph;
  const Chosen all = all_rows(graph);
  edge_dots(context, {graph, all, 1, args.key_width, args.unit_keys, args.unit_keys, args.mask},
            [] __device__(int64_t, float cosine) { return mask_of(cosine); });
  sum_rows(
      context, {graph, all, 1, 1, nullptr, args.mask_sum},
      [=] __device__(int64_t, int64_t edge, int64_t, int64_t) { return Term{0, args.mask[edge]}; });
  sum_rows(context, {graph, all, 1, args.width, args.x, args.out},
           [=] __device__(int64_t row, int64_t edge, int64_t col, int64_t) {
             return Term{col, args.mask[edge] * mask_scale(args.mask_sum[row])};
           });
}

void run(Context& context, const MaskedPropagateBackwardArgs& args) {
  const Csr &graph = args.graph.forward, &transposed = args.graph.transposed;
  const Chosen all = all_rows(graph);
  const int32_t* order = args.graph.order;
  const float *mask = args.mask, *mask_sum = args.mask_sum;
  float *dots = scratch<float>(context, graph.edges), *offset = scratch<float>(context, graph.rows);
  edge_dots(context, {graph, all, 1, args.width, args.grad, args.x, dots},
            [=] __device__(int64_t row, float dot) { return dot * mask_scale(mask_sum[row]); });
  sum_rows(context, {graph, all, 1, 1, nullptr, offset},
           [=] __device__(int64_t, int64_t edge, int64_t, int64_t) {
             return Term{0, mask[edge] * dots[edge]};
           });
  for_each(context, graph.rows,
           [=] __device__(int64_t row) { offset[row] = mask_offset(mask_sum[row], offset[row]); });
  sum_rows(context, {transposed, all, 1, args.width, args.grad, args.grad_x},
           [=] __device__(int64_t, int64_t edge, int64_t col, int64_t) {
             return Term{col, mask[order[edge]] * mask_scale(mask_sum[col])};
           });

  // The edges that arrive at a node, and on a symmetric pattern those that leave it as well.
  const bool symmetric = is_symmetric(args.graph);
  sum_rows(context, {transposed, all, 1, args.key_width, args.unit_keys, args.grad_keys},
           [=] __device__(int64_t row, int64_t edge, int64_t col, int64_t) {
             const float leaving = symmetric ? dots[edge] - offset[row] : 0.0f;
             return Term{col, cosine_gradient(mask[order[edge]],
                                              dots[order[edge]] - offset[col] + leaving)};
           });
  if (!symmetric) {
    sum_rows(context, {graph, all, 1, args.key_width, args.unit_keys, args.grad_keys, true},
             [=] __device__(int64_t row, int64_t edge, int64_t col, int64_t) {
               return Term{col, cosine_gradient(mask[edge], dots[edge] - offset[row])};
             });
  }
  run(context, UnitBackwardArgs{graph.rows, args.key_width, args.unit_keys, args.inverse_norm,
                                args.grad_keys});
}

}  // namespace disen::gpu
