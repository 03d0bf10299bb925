// Masked propagation: two gathers an edge forward (u, x), and three backward (x, grad, u), or four
// on a pattern that is not symmetric. One float is kept per edge.
//
// The forward pass is one launch over the edges, and the backward pass two. A short one over the
// rows follows each, to add up the hubs' pieces.
#include "common/sparse.cuh"
#include "masked_propagate/masked_propagate.h"
#include "unit/unit.cuh"

namespace disen::gpu {

template <int V>
void forward(Context& context, const MaskedPropagateArgs& args) {
  const Csr graph = args.graph;
  const int64_t key_width = args.key_width, width = args.width;
  const Group lanes = Group::covering(larger(key_width, width) / V);
  const Sink out(context, graph, args.out, width), mask_sum(context, graph, args.mask_sum, 1);
  for_pieces(context, graph, all_rows(graph), lanes,
             [=] __device__(const Piece& piece, int64_t place, Group group) {
               float total = 0;
               edge_dots<V>(graph, piece, group, args.unit_keys + piece.row * key_width,
                            args.unit_keys, key_width, key_width, [&](unsigned edge, float cosine) {
                              total += mask_of(cosine);
                              if (group.lane() == 0) args.mask[edge] = mask_of(cosine);
                            });
               if (group.lane() == 0) *mask_sum.at(place) = total;
               group.sync();
               const float scale = is_hub(graph, piece.row) ? 1.0f : mask_scale(total);
               for (int64_t column = group.lane() * V; column < width; column += group.lanes * V) {
                 store<V>(
                     out.at(place) + column,
                     gather<V>(graph, piece, args.x + column, width, [&](unsigned edge, int col) {
                       return Term{col, args.mask[edge] * scale};
                     }));
               }
             });
  if (!windows_of(graph)) return;
  for_groups(context, graph.rows, lanes, [=] __device__(int64_t row, Group group) {
    if (!is_hub(graph, row)) return;
    const float total = mask_sum.whole(graph, row, row, 0);
    group.sync();
    if (group.lane() == 0) args.mask_sum[row] = total;
#pragma unroll 1
    for (int64_t column = group.lane(); column < width; column += group.lanes) {
      out.at(row)[column] = out.whole(graph, row, row, column) * mask_scale(total);
    }
  });
}

void run(Context& context, const MaskedPropagateArgs& args) {
  const bool packed = can_pack(args.key_width | args.width, args.unit_keys, args.x, args.out);
  (packed ? forward<4> : forward<1>)(context, args);
}

template <int V>
void backward(Context& context, const MaskedPropagateBackwardArgs& args) {
  const Csr graph = args.graph.forward, transposed = args.graph.transposed;
  const int64_t key_width = args.key_width, width = args.width;
  const Group lanes = Group::covering(larger(key_width, width) / V);
  const float *mask = args.mask, *mask_sum = args.mask_sum;
  float* dots = scratch<float>(context, graph.edges);
  const Sink masked_dots(context, graph, scratch<float>(context, graph.rows), 1);
  for_pieces(context, graph, all_rows(graph), lanes,
             [=] __device__(const Piece& piece, int64_t place, Group group) {
               const float scale = mask_scale(mask_sum[piece.row]);
               float total = 0;
               edge_dots<V>(graph, piece, group, args.grad + piece.row * width, args.x, width,
                            width, [&](unsigned edge, float dot) {
                              total += mask[edge] * (dot * scale);
                              if (group.lane() == 0) dots[edge] = dot * scale;
                            });
               if (group.lane() == 0) *masked_dots.at(place) = total;
             });
  // Each row's scale and t, side by side for one gather.
  Pack<2>* constants = scratch<Pack<2>>(context, graph.rows);
  for_each(context, graph.rows, [=] __device__(int64_t row) {
    constants[row] = {{mask_scale(mask_sum[row]),
                       mask_offset(mask_sum[row], masked_dots.whole(graph, row, row, 0))}};
  });

  // The edges that arrive at a node, and on a symmetric pattern those that leave it as well.
  const bool symmetric = is_symmetric(args.graph);
  const int32_t* order = args.graph.order;
  const Sink grad_x(context, transposed, args.grad_x, width),
      arriving(context, transposed, args.grad_keys, key_width);
  for_pieces(
      context, transposed, all_rows(transposed), lanes,
      [=] __device__(const Piece& piece, int64_t place, Group group) {
        for (int64_t column = group.lane() * V; column < width; column += group.lanes * V) {
          store<V>(
              grad_x.at(place) + column,
              gather<V>(transposed, piece, args.grad + column, width, [&](unsigned edge, int col) {
                // A mask is the same both ways, and this one is not a gather.
                return Term{col, mask[symmetric ? edge : order[edge]] * constants[col].at[0]};
              }));
        }
        const float offset = constants[piece.row].at[1];
        for (int64_t column = group.lane() * V; column < key_width; column += group.lanes * V) {
          store<V>(
              arriving.at(place) + column,
              gather<V>(transposed, piece, args.unit_keys + column, key_width,
                        [&](unsigned edge, int col) {
                          const float leaving = symmetric ? dots[edge] - offset : 0.0f;
                          const float both = dots[order[edge]] - constants[col].at[1] + leaving;
                          return Term{col,
                                      cosine_gradient(mask[symmetric ? edge : order[edge]], both)};
                        }));
        }
      });
  Sink leaving = arriving;
  if (!symmetric) {
    leaving = Sink(context, graph, scratch<float>(context, graph.rows * key_width), key_width);
    for_pieces(
        context, graph, all_rows(graph), lanes,
        [=] __device__(const Piece& piece, int64_t place, Group group) {
          const float offset = constants[piece.row].at[1];
          for (int64_t column = group.lane() * V; column < key_width; column += group.lanes * V) {
            store<V>(leaving.at(place) + column,
                     gather<V>(graph, piece, args.unit_keys + column, key_width,
                               [&](unsigned edge, int col) {
                                 return Term{col, cosine_gradient(mask[edge], dots[edge] - offset)};
                               }));
          }
        });
  }
  for_groups(context, graph.rows, Group::covering(larger(key_width, width)),
             [=] __device__(int64_t row, Group group) {
#pragma unroll 1
               for (int64_t column = group.lane(); is_hub(transposed, row) && column < width;
                    column += group.lanes) {
                 grad_x.at(row)[column] = grad_x.whole(transposed, row, row, column);
               }
#pragma unroll 1
               for (int64_t column = group.lane(); column < key_width; column += group.lanes) {
                 arriving.at(row)[column] =
                     arriving.whole(transposed, row, row, column) +
                     (symmetric ? 0.0f : leaving.whole(graph, row, row, column));
               }
               unit_backward_row(group, arriving.at(row), args.unit_keys + row * key_width,
                                 args.inverse_norm[row], key_width);
             });
}

void run(Context& context, const MaskedPropagateBackwardArgs& args) {
  const bool packed = can_pack(args.key_width | args.width, args.unit_keys, args.x, args.grad,
                               args.grad_keys, args.grad_x);
  (packed ? backward<4> : backward<1>)(context, args);
}

}  // namespace disen::gpu
