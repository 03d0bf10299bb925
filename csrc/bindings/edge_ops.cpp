// torch.ops.disen: the ops on a number for each edge, or for each edge and intent.
#include "bindings/call.h"

namespace disen {
namespace {

// Whether tensors have an axis of intents, as one with `plain_axes` axes does not.
struct Intents {
  bool has_axis;
  int64_t count;

  Intents(const Call& call, const Tensor& tensor, const char* name, int64_t plain_axes)
      : has_axis(tensor.dim() > plain_axes) {
    const Shape sizes = call.shape(tensor, name, plain_axes + has_axis);
    count = has_axis ? sizes[1] : 1;
    call.require(count > 0, "there must be at least one intent");
  }

  Shape of(int64_t rows) const { return has_axis ? Shape{rows, count} : Shape{rows}; }
  Shape of(int64_t rows, int64_t width) const {
    return has_axis ? Shape{rows, count, width} : Shape{rows, width};
  }
};

int64_t vector_width(Call& call, const Tensor& table) {
  const int64_t width = table.size(table.dim() - 1);
  call.require(width > 0, "vectors cannot be empty");
  call.gathers(width);
  return width;
}

// These are the sparse product's three kernels, in other roles.
// Only the backward pass reads the transpose, or needs a row's columns in order.
Tensor edge_dot(Tensor a, Tensor b, Tensor offsets, Tensor cols, Optional t_offsets,
                Optional t_cols, Optional t_order) {
  Call call("edge_dot", a);
  const Pattern graph = t_offsets && t_cols && t_order
                            ? call.pattern(offsets, cols, *t_offsets, *t_cols, *t_order)
                            : Pattern{call.csr(offsets, cols, call.shape(b, "b", 2)[0])};
  const Intents intents(call, a, "a", 2);
  const int64_t rows = graph.forward.rows, width = vector_width(call, a);
  const Tensor out = call.empty(intents.of(graph.forward.edges));
  call.run(PropagateBackwardArgs{graph,
                                 {nullptr, rows},
                                 intents.count,
                                 width,
                                 nullptr,
                                 nullptr,
                                 call.input(b, "b", intents.of(graph.forward.columns, width)),
                                 call.input(a, "a", intents.of(rows, width)),
                                 nullptr,
                                 data(out)});
  return out;
}

std::tuple<Tensor, Tensor> edge_dot_backward(Tensor grad, Tensor a, Tensor b, Tensor offsets,
                                             Tensor cols, Tensor t_offsets, Tensor t_cols,
                                             Tensor t_order, bool want_a, bool want_b) {
  Call call("edge_dot_backward", grad);
  const Pattern graph = call.pattern(offsets, cols, t_offsets, t_cols, t_order);
  const Intents intents(call, a, "a", 2);
  const int64_t width = vector_width(call, a);
  const Selection rows{nullptr, graph.forward.rows};
  const Shape left = intents.of(rows.count, width),
              right = intents.of(graph.forward.columns, width);
  const float* weight = call.input(grad, "grad", intents.of(graph.forward.edges));
  const Tensor grad_a = call.empty(left, want_a), grad_b = call.empty(right, want_b);
  if (want_a) {
    call.run(PropagateArgs{graph.forward, rows, intents.count, width, weight,
                           call.input(b, "b", right), data(grad_a)});
  }
  call.run(PropagateBackwardArgs{graph, rows, intents.count, width, weight, nullptr, nullptr,
                                 call.input(a, "a", left), data(grad_b), nullptr});
  return {grad_a, grad_b};
}

Tensor edge_sum(Tensor values, Tensor offsets, Tensor cols) {
  Call call("edge_sum", values);
  const Csr graph = call.csr(offsets, cols, 0);
  const Intents intents(call, values, "values", 1);
  const Tensor out = call.empty(intents.of(graph.rows));
  call.run(EdgeSumArgs{graph, intents.count, call.input(values, "values", intents.of(graph.edges)),
                       data(out)});
  return out;
}

Tensor edge_sum_backward(Tensor grad, Tensor offsets, Tensor cols) {
  Call call("edge_sum_backward", grad);
  const Csr graph = call.csr(offsets, cols, 0);
  const Intents intents(call, grad, "grad", 1);
  const Tensor out = call.empty(intents.of(graph.edges));
  call.run(EdgeSpreadArgs{graph, intents.count, call.input(grad, "grad", intents.of(graph.rows)),
                          data(out)});
  return out;
}

Tensor softmax_pass(const char* op, const Optional& grad, const Tensor& scores,
                    const Tensor& offsets, const Tensor& cols) {
  Call call(op, scores);
  const Csr graph = call.csr(offsets, cols, 0);
  const Intents intents(call, scores, "scores", 1);
  const Shape sizes = intents.of(graph.edges);
  const Tensor out = call.empty(sizes);
  call.run(EdgeSoftmaxArgs{graph, intents.count, call.input(scores, "scores", sizes),
                           grad ? call.input(*grad, "grad", sizes) : nullptr, data(out)});
  return out;
}

Tensor edge_softmax(Tensor scores, Tensor offsets, Tensor cols) {
  return softmax_pass("edge_softmax", std::nullopt, scores, offsets, cols);
}

Tensor edge_softmax_backward(Tensor grad, Tensor scores, Tensor offsets, Tensor cols) {
  return softmax_pass("edge_softmax_backward", grad, scores, offsets, cols);
}

int64_t routed_intents(const Call& call, const Csr& graph, const Tensor& logits) {
  call.require(graph.rows == graph.columns, "the graph must be square");
  return Intents(call, logits, "logits", 1).count;
}

std::tuple<Tensor, Tensor> routing_weights(Tensor logits, Tensor offsets, Tensor cols,
                                           Tensor t_offsets, Tensor, Tensor) {
  Call call("routing_weights", logits);
  const Csr graph = call.csr(offsets, cols, t_offsets.numel() - 1);
  const int64_t heads = routed_intents(call, graph, logits);
  const Tensor weights = call.empty({graph.edges, heads}), root = call.empty({graph.rows, heads});
  call.run(RoutingArgs{graph, heads, call.input(logits, "logits", {graph.edges, heads}),
                       data(weights), data(root)});
  return {weights, root};
}

Tensor routing_weights_backward(Tensor grad, Tensor logits, Tensor weights, Tensor root,
                                Tensor offsets, Tensor cols, Tensor t_offsets, Tensor t_cols,
                                Tensor t_order) {
  Call call("routing_weights_backward", grad);
  const Pattern graph = call.pattern(offsets, cols, t_offsets, t_cols, t_order);
  const int64_t heads = routed_intents(call, graph.forward, logits);
  const Shape sizes{graph.forward.edges, heads};
  const Tensor out = call.empty(sizes);
  call.run(RoutingBackwardArgs{graph, heads, call.input(logits, "logits", sizes),
                               call.input(weights, "weights", sizes),
                               call.input(root, "root", {graph.forward.rows, heads}),
                               call.input(grad, "grad", sizes), data(out)});
  return out;
}

}  // namespace

DISEN_OP(edge_dot,
         "(Tensor a, Tensor b, Tensor offsets, Tensor cols, Tensor? t_offsets, Tensor? t_cols, "
         "Tensor? t_order) -> Tensor")
DISEN_OP(edge_dot_backward, "(Tensor grad, Tensor a, Tensor b, " DISEN_PATTERN
                            ", bool want_a, bool want_b) -> (Tensor, Tensor)")
DISEN_OP(edge_sum, "(Tensor values, Tensor offsets, Tensor cols) -> Tensor")
DISEN_OP(edge_sum_backward, "(Tensor grad, Tensor offsets, Tensor cols) -> Tensor")
DISEN_OP(edge_softmax, "(Tensor scores, Tensor offsets, Tensor cols) -> Tensor")
DISEN_OP(edge_softmax_backward,
         "(Tensor grad, Tensor scores, Tensor offsets, Tensor cols) -> Tensor")
DISEN_OP(routing_weights, "(Tensor logits, " DISEN_PATTERN ") -> (Tensor, Tensor)")
DISEN_OP(routing_weights_backward,
         "(Tensor grad, Tensor logits, Tensor weights, Tensor root, " DISEN_PATTERN ") -> Tensor")

}  // namespace disen
