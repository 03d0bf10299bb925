// Masked propagation: two gathers an edge forward (u, x) and two backward (grad, u).
//
// Memory sets the speed. Each pass gathers from one table: fusing them makes the tables evict one
// another from the cache, and is slower. One float is kept per edge.
#include "common/edge_walk.h"
#include "common/subgraph.h"
#include "masked_propagate/masked_propagate.h"
#include "propagate/propagate_cpu.h"
#include "unit/unit_cpu.h"

namespace disen::DISEN_BACKEND {
namespace {

// Over the transpose: writes grad_x, and for each edge h . x, which is h[col] . x[row] here.
void spread_gradient(Context& context, const MaskedPropagateBackwardArgs& args, const float* t_mask,
                     const float* scale, float* t_dots) {
  const Csr graph = args.graph.transposed;
  const float *x = args.x, *grad = args.grad;
  const auto tasks = RowTasks::gathering(context, graph, args.width);
  with_walk(graph, args.width, [&](const auto walk) {
    tasks.sum(
        args.grad_x, args.width,
        [=, width = args.width](int64_t row, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
          walk.sum_and_dots(
              begin, end, grad,
              [=](int64_t edge, int64_t col) DISEN_LAMBDA { return t_mask[edge] * scale[col]; },
              into, x + row * width,
              [=](int64_t edge, int64_t col, float dot)
                  DISEN_LAMBDA { t_dots[edge] = dot * scale[col]; });
        },
        kNoFinish);
  });
}

// Writes the edges' dots in the graph's own order, and each row's t from them.
void form_offsets(Context& context, const MaskedPropagateBackwardArgs& args, bool symmetric,
                  const float* t_dots, float* dots, float* offset) {
  const Csr graph = args.graph.forward;
  const int32_t* order = args.graph.order;
  const float* mask = args.mask;
  if (!symmetric)
    for_rows(context, graph.edges, 2, [=](int64_t edge) { dots[order[edge]] = t_dots[edge]; });
  RowTasks(context, graph, 2 * kStreamCost)
      .sum(
          offset, 1,
          [=](int64_t, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
            const int32_t* ahead = order + smaller(32, graph.edges - end);
            float sum = 0;
            for (int64_t edge = begin; edge < end; ++edge) {
              if (symmetric) {  // the order is then its own inverse, and reading beats writing
                __builtin_prefetch(t_dots + ahead[edge]);
                dots[edge] = t_dots[order[edge]];
              }
              sum += mask[edge] * dots[edge];
            }
            *into = sum;
          },
          [&](int64_t first, int64_t last, int) {
            for (int64_t row = first; row < last; ++row)
              offset[row] = mask_offset(args.mask_sum[row], offset[row]);
          });
}

// out[row] = sum over its edges of weight(row, edge, col) * u[col]
template <class Weight, class Finish>
void pull_keys(Context& context, const MaskedPropagateBackwardArgs& args, const Csr graph,
               float* out, Weight weight, const Finish& finish) {
  const float* u = args.unit_keys;
  const auto tasks = RowTasks::gathering(context, graph, args.key_width);
  with_walk(graph, args.key_width, [&](const auto walk) {
    tasks.sum(
        out, args.key_width,
        [=](int64_t row, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
          walk.fetch(u, row);  // for `finish`
          walk.sum(
              begin, end, u,
              [=](int64_t edge, int64_t col) DISEN_LAMBDA { return weight(row, edge, col); }, into);
        },
        finish);
  });
}

}  // namespace

void run(Context& context, const MaskedPropagateArgs& args) {
  const Csr graph = args.graph;
  const float* u = args.unit_keys;
  float* mask = args.mask;
  const auto tasks = RowTasks::gathering(context, graph, args.width);
  with_walk(graph, args.key_width, [&](const auto walk) {
    tasks.sum(
        args.mask_sum, 1,
        [=, width = args.key_width](int64_t row, int64_t begin, int64_t end, float* into)
            DISEN_LAMBDA {
              float sum = 0;
              walk.dots(begin, end, u, u + row * width,
                        [&](int64_t edge, int64_t, float cosine)
                            DISEN_LAMBDA { sum += mask[edge] = mask_of(cosine); });
              *into = sum;
            },
        kNoFinish);
  });
  multiply(tasks, {graph, 1, args.width, mask, args.x, args.out},
           [&](int64_t first, int64_t last, int) {
             for (int64_t row = first; row < last; ++row) {
               float* out = args.out + row * args.width;
               scale_row(out, out, mask_scale(args.mask_sum[row]), args.width);
             }
           });
}

void run(Context& context, const MaskedPropagateBackwardArgs& args) {
  const Pattern& graph = args.graph;
  const int64_t nodes = graph.forward.rows, edges = graph.forward.edges, key_width = args.key_width;
  const bool symmetric = is_symmetric(graph);
  const float* mask = args.mask;
  const float* t_mask =
      symmetric ? mask : edge_values(context, {graph.transposed, graph.order}, mask);
  float *scale = scratch<float>(context, nodes), *offset = scratch<float>(context, nodes);
  float *dots = scratch<float>(context, edges), *t_dots = scratch<float>(context, edges);
  for (int64_t row = 0; row < nodes; ++row) scale[row] = mask_scale(args.mask_sum[row]);
  spread_gradient(context, args, t_mask, scale, t_dots);
  form_offsets(context, args, symmetric, t_dots, dots, offset);

  float* outgoing = symmetric ? nullptr : scratch<float>(context, nodes * key_width);
  auto finish = [&](int64_t first, int64_t last, int) {
    for (int64_t row = first; row < last; ++row) {
      const int64_t at = row * key_width;
      if (outgoing) add_row(args.grad_keys + at, outgoing + at, 1, key_width);
      unit_backward_row(args.grad_keys + at, args.unit_keys + at, args.inverse_norm[row],
                        key_width);
    }
  };
  auto leaving = [=](int64_t row, int64_t edge, int64_t) { return dots[edge] - offset[row]; };
  auto arriving = [=](int64_t, int64_t edge, int64_t col) { return t_dots[edge] - offset[col]; };
  auto pull = [&](const Csr& csr, const float* masks, float* out, const auto& done, auto... ends) {
    pull_keys(
        context, args, csr, out,
        [=](int64_t row, int64_t edge, int64_t col)
            DISEN_LAMBDA { return cosine_gradient(masks[edge], (ends(row, edge, col) + ...)); },
        done);
  };
  if (symmetric) return pull(graph.forward, mask, args.grad_keys, finish, leaving, arriving);
  pull(graph.forward, mask, outgoing, kNoFinish, leaving);
  pull(graph.transposed, t_mask, args.grad_keys, finish, arriving);
}

}  // namespace disen::DISEN_BACKEND
