// Each reduction over the rows is a launch of its own, so that a hub's pieces run side by side.
#include "edges/edges.cuh"
#include "edges/edges.h"

namespace disen::gpu {

void run(Context& context, const EdgeSumArgs& args) {
  sum_edges(context, args.graph, args.heads, args.out,
            [=] __device__(int64_t, int64_t edge, int64_t head) {
              return args.values[edge * args.heads + head];
            });
}

void run(Context& context, const EdgeSpreadArgs& args) {
  for_edges(context, args.graph, args.heads,
            [=] __device__(int64_t row, int64_t edge, int64_t head) {
              args.out[edge * args.heads + head] = args.values[row * args.heads + head];
            });
}

struct RowSoftmax {
  int64_t heads;
  const float* scores;
  float *tops, *totals;

  __device__ float term(int64_t row, int64_t edge, int64_t head) const {
    return expf(scores[edge * heads + head] - tops[row * heads + head]);
  }
  __device__ float share(int64_t row, int64_t edge, int64_t head) const {
    const float total = totals[row * heads + head];
    return term(row, edge, head) / (total < 1 ? 1.0f : total);
  }
};

void run(Context& context, const EdgeSoftmaxArgs& args) {
  const Csr graph = args.graph;
  const int64_t heads = args.heads, size = graph.rows * heads;
  float *tops = scratch<float>(context, 3 * size), *pulls = tops + size;
  const RowSoftmax softmax{heads, args.scores, tops, pulls + size};
  reduce_edges<Largest>(context, graph, heads, kLowest, tops,
                        [=] __device__(int64_t, int64_t edge, int64_t head) {
                          return args.scores[edge * heads + head];
                        });
  sum_edges(context, graph, heads, softmax.totals,
            [=] __device__(int64_t row, int64_t edge, int64_t head) {
              return softmax.term(row, edge, head);
            });
  if (args.grad) {
    sum_edges(context, graph, heads, pulls,
              [=] __device__(int64_t row, int64_t edge, int64_t head) {
                return softmax.share(row, edge, head) * args.grad[edge * heads + head];
              });
  }
  for_edges(context, graph, heads, [=] __device__(int64_t row, int64_t edge, int64_t head) {
    const int64_t at = edge * heads + head;
    const float share = softmax.share(row, edge, head);
    args.out[at] = args.grad ? share * (args.grad[at] - pulls[row * heads + head]) : share;
  });
}

// out = each edge's softmax over its heads.
void intent_softmax(Context& context, int64_t edges, int64_t heads, const float* logits,
                    float* out) {
  for_groups(context, edges, Group::covering(heads), [=] __device__(int64_t edge, Group group) {
    const int64_t begin = edge * heads + group.lane(), end = (edge + 1) * heads;
    float top = kLowest, total = 0;
#pragma unroll 1
    for (int64_t at = begin; at < end; at += group.lanes) top = fmaxf(top, logits[at]);
    top = group.max(top);
#pragma unroll 1
    for (int64_t at = begin; at < end; at += group.lanes) total += expf(logits[at] - top);
    total = group.sum(total);
#pragma unroll 1
    for (int64_t at = begin; at < end; at += group.lanes) out[at] = expf(logits[at] - top) / total;
  });
}

void run(Context& context, const RoutingArgs& args) {
  const Csr graph = args.graph;
  const int64_t heads = args.heads;
  intent_softmax(context, graph.edges, heads, args.logits, args.weights);
  run(context, EdgeSumArgs{graph, heads, args.weights, args.root});
  for_each(context, graph.rows * heads, [=] __device__(int64_t at) {
    args.root[at] = args.root[at] < kLeastDegree ? 0.0f : 1 / sqrtf(args.root[at]);
  });
  for_edges(context, graph, heads, [=] __device__(int64_t row, int64_t edge, int64_t head) {
    args.weights[edge * heads + head] *=
        args.root[row * heads + head] * args.root[graph.cols[edge] * heads + head];
  });
}

// With q = grad * weights, a degree's gradient is -root^2 / 2 times q's sum over its row and
// column.
void run(Context& context, const RoutingBackwardArgs& args) {
  const Csr graph = args.graph.forward;
  const int64_t heads = args.heads, size = graph.rows * heads;
  float *by_row = scratch<float>(context, 2 * size + graph.edges * heads),
        *by_column = by_row + size;
  float *shares = by_column + size, *out = args.grad_logits;
  intent_softmax(context, graph.edges, heads, args.logits, shares);
  for (int side = 0; side < 2; ++side) {
    const int32_t* order = side ? args.graph.order : nullptr;
    sum_edges(context, side ? args.graph.transposed : graph, heads, side ? by_column : by_row,
              [=] __device__(int64_t, int64_t edge, int64_t head) {
                const int64_t at = (order ? order[edge] : edge) * heads + head;
                return args.grad[at] * args.weights[at];
              });
  }
  for_edges(context, graph, heads, [=] __device__(int64_t row, int64_t edge, int64_t head) {
    const int64_t at = edge * heads + head, own = row * heads + head;
    const float pull = -0.5f * args.root[own] * args.root[own] * (by_row[own] + by_column[own]);
    out[at] = args.grad[at] * args.weights[at] + shares[at] * pull;
  });
  for_groups(context, graph.edges, Group::covering(heads),
             [=] __device__(int64_t edge, Group group) {
               const int64_t begin = edge * heads + group.lane(), end = (edge + 1) * heads;
               float total = 0;
#pragma unroll 1
               for (int64_t at = begin; at < end; at += group.lanes) total += out[at];
               total = group.sum(total);
#pragma unroll 1
               for (int64_t at = begin; at < end; at += group.lanes) out[at] -= shares[at] * total;
             });
}

}  // namespace disen::gpu
