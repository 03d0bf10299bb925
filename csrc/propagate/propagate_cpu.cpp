// The sparse product, for all intents in one pass over the edges. Its backward is the same kernel
// on the transpose, so nothing is scattered and no two threads write to one row.
#include "propagate/propagate_cpu.h"

#include "common/edge_walk.h"
#include "common/subgraph.h"
#include "propagate/propagate.h"

namespace disen::DISEN_BACKEND {

void multiply(const RowTasks& tasks, const SparseProduct& product, FinishRows finish,
              const void* closure) {
  auto finish_rows = [=](int64_t first, int64_t last, int worker) {
    if (finish) finish(closure, first, last, worker);
  };
  auto adds = [add = product.add, offsets = product.graph.offsets](int64_t row, int64_t begin)
                  DISEN_LAMBDA { return add && begin == offsets[row]; };
  if (product.is_halved) {
    return with_halved_walk(product.graph, product.width, [&](const auto walk) {
      auto piece = [=](int64_t row, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
        auto weight = [&](int64_t edge, int64_t) DISEN_LAMBDA { return product.weight[edge]; };
        walk.sum(begin, end, product.x, weight, into, adds(row, begin));
      };
      tasks.sum(product.out, product.width, piece, finish_rows);
    });
  }
  with_gather(product.graph, product.heads, product.width, [&](const auto gather) {
    auto piece = [=](int64_t row, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
      gather.sum(begin, end, end, product.weight + begin * product.heads, product.x, into,
                 adds(row, begin));
    };
    auto run = [&](int64_t first, int64_t last) {
      gather.sum_rows(first, last, product.weight, product.x, product.out, product.add);
    };
    tasks.sum(product.out, product.heads * product.width, piece, finish_rows, run);
  });
}

namespace {

void multiply(Context& context, const SparseProduct& product) {
  const int64_t width = product.heads * product.width;
  multiply(RowTasks::gathering(context, product.graph, width, width * kStreamCost), product);
}

// out[e][k] = own[row of e][k] . x[col[e]][k]
void edge_dots(Context& context, const Csr& graph, int64_t heads, int64_t width, const float* own,
               const float* x, float* out) {
  const auto tasks = RowTasks::gathering(context, graph, heads * width);
  with_gather(graph, heads, width, [&](const auto gather) {
    tasks.visit(
        [=](int64_t row, int64_t begin, int64_t end, int64_t) DISEN_LAMBDA {
          gather.dots(begin, end, own + row * heads * width, x, out + begin * heads);
        },
        kNoFinish);
  });
}

void weight_gradient(Context& context, const PropagateBackwardArgs& args) {
  const Subgraph part = select_rows(context, args.graph.forward, args.rows);
  const int64_t heads = args.heads;
  float* dots = part.source ? scratch<float>(context, part.csr.edges * heads) : args.grad_weight;
  edge_dots(context, part.csr, heads, args.width, args.grad, args.x, dots);
  if (!part.source) return;
  // On one thread: a row may be selected twice.
  clear(args.grad_weight, args.graph.forward.edges * heads);
  for (int64_t edge = 0; edge < part.csr.edges; ++edge) {
    float* to = args.grad_weight + part.source[edge] * heads;
    for (int64_t head = 0; head < heads; ++head) to[head] += dots[edge * heads + head];
  }
}

}  // namespace

void run(Context& context, const PropagateArgs& args) {
  const Subgraph part = select_rows(context, args.graph, args.rows);
  const float* weight = edge_values(context, part, args.weight, args.heads);
  multiply(context, {part.csr, args.heads, args.width, weight, args.x, args.out});
}

void run(Context& context, const PropagateBackwardArgs& args) {
  if (args.grad_weight) weight_gradient(context, args);
  if (!args.grad_x) return;
  const Subgraph part = select_transposed(context, args.graph, args.rows);
  const float* weight = args.transposed_weight && !args.rows.ids
                            ? args.transposed_weight
                            : edge_values(context, part, args.weight, args.heads);
  multiply(context, {part.csr, args.heads, args.width, weight, args.grad, args.grad_x});
}

}  // namespace disen::DISEN_BACKEND
