// torch.ops.disen: the ops that read a graph.
#include "bindings/call.h"

namespace disen {
namespace {

// x is [N, D] with weight [E], or [N, K, d] with weight [E] or [E, K].
struct Features {
  Shape x, weight;
  int64_t heads, width;

  Features(Call& call, const Csr& graph, const Tensor& features, const Tensor& weights) {
    const bool per_head = weights.dim() == 2;
    x = call.shape(features, "x", per_head || features.dim() > 2 ? 3 : 2);
    x[0] = graph.columns;
    heads = per_head ? x[1] : 1;
    width = per_head || x.size() == 2 ? x.back() : x[1] * x[2];
    weight = per_head ? Shape{graph.edges, heads} : Shape{graph.edges};
    call.require(heads * width > 0, "x cannot have empty rows");
    call.gathers(width);
  }

  Shape out(Selection rows) const {
    Shape sizes = x;
    sizes[0] = rows.count;
    return sizes;
  }
};

Tensor propagate(Tensor x, Tensor weight, Optional, Optional rows, Tensor offsets, Tensor cols,
                 Tensor t_offsets, Tensor, Tensor) {
  Call call("propagate", x);
  const Csr graph = call.csr(offsets, cols, t_offsets.numel() - 1);
  const Selection selected = call.selection(rows, graph.rows);
  const Features sizes(call, graph, x, weight);
  const Tensor out = call.empty(sizes.out(selected));
  call.run(PropagateArgs{graph, selected, sizes.heads, sizes.width,
                         call.input(weight, "weight", sizes.weight), call.input(x, "x", sizes.x),
                         data(out)});
  return out;
}

// x is needed, and given, only for the weights' gradient.
std::tuple<Tensor, Tensor> propagate_backward(Tensor grad, Optional x, Tensor weight,
                                              Optional t_weight, Optional rows, Tensor offsets,
                                              Tensor cols, Tensor t_offsets, Tensor t_cols,
                                              Tensor t_order, bool want_x) {
  Call call("propagate_backward", grad);
  const Pattern graph = call.pattern(offsets, cols, t_offsets, t_cols, t_order);
  const Selection selected = call.selection(rows, graph.forward.rows);
  const Features sizes(call, graph.forward, grad, weight);
  const Tensor grad_x = call.empty(sizes.x, want_x);
  const Tensor grad_weight = call.empty(sizes.weight, x.has_value());
  call.run(PropagateBackwardArgs{
      graph, selected, sizes.heads, sizes.width, call.input(weight, "weight", sizes.weight),
      t_weight ? call.input(*t_weight, "t_weight", sizes.weight) : nullptr,
      x ? call.input(*x, "x", sizes.x) : nullptr, call.input(grad, "grad", sizes.out(selected)),
      data(grad_x), data(grad_weight)});
  return {grad_x, grad_weight};
}

int64_t row_width(const Call& call, const Tensor& tensor, const char* name) {
  const int64_t width = call.shape(tensor, name, 2)[1];
  if (width == 0) call.fail(std::string(name) + " cannot have empty rows");
  return width;
}

int64_t square_size(const Call& call, const Csr& graph) {
  call.require(graph.rows == graph.columns, "the graph must be square");
  return graph.rows;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> masked_propagate(Tensor keys, Tensor x,
                                                                    Tensor offsets, Tensor cols,
                                                                    Tensor t_offsets, Tensor,
                                                                    Tensor) {
  Call call("masked_propagate", x);
  const Csr graph = call.csr(offsets, cols, t_offsets.numel() - 1);
  const int64_t nodes = square_size(call, graph);
  const int64_t key_width = row_width(call, keys, "keys"), width = row_width(call, x, "x");
  call.gathers(larger(key_width, width));
  const Tensor out = call.empty({nodes, width});
  const Tensor units = call.empty({nodes, key_width}), inverse_norm = call.empty({nodes});
  const Tensor mask = call.empty({graph.edges}), mask_sum = call.empty({nodes});
  call.run(UnitArgs{nodes, key_width, call.input(keys, "keys", {nodes, key_width}), data(units),
                    data(inverse_norm)});
  call.run(MaskedPropagateArgs{graph, key_width, width, data(units),
                               call.input(x, "x", {nodes, width}), data(out), data(mask),
                               data(mask_sum)});
  return {out, units, inverse_norm, mask, mask_sum};
}

std::tuple<Tensor, Tensor> masked_propagate_backward(Tensor grad, Tensor x, Tensor units,
                                                     Tensor inverse_norm, Tensor mask,
                                                     Tensor mask_sum, Tensor offsets, Tensor cols,
                                                     Tensor t_offsets, Tensor t_cols,
                                                     Tensor t_order) {
  Call call("masked_propagate_backward", grad);
  const Pattern graph = call.pattern(offsets, cols, t_offsets, t_cols, t_order);
  const int64_t nodes = square_size(call, graph.forward);
  const Shape keys{nodes, row_width(call, units, "units")}, values{nodes, row_width(call, x, "x")};
  call.gathers(larger(keys[1], values[1]));
  const Tensor grad_keys = call.empty(keys), grad_x = call.empty(values);
  call.run(MaskedPropagateBackwardArgs{
      graph, keys[1], values[1], call.input(units, "units", keys),
      call.input(inverse_norm, "inverse_norm", {nodes}), call.input(x, "x", values),
      call.input(mask, "mask", {graph.forward.edges}), call.input(mask_sum, "mask_sum", {nodes}),
      call.input(grad, "grad", values), data(grad_keys), data(grad_x)});
  return {grad_keys, grad_x};
}

AggregateLayer aggregate_layer(Call& call, const Tensor& w1, const Tensor& w2, double slope) {
  const Shape sizes = call.shape(w1, "w1", 3);
  call.require(w1.numel() > 0, "w1 cannot be empty");
  call.gathers(larger(sizes[1], sizes[0] * sizes[2]));
  return {sizes[1],
          sizes[0],
          sizes[2],
          static_cast<float>(slope),
          call.input(w1, "w1", sizes),
          call.input(w2, "w2", sizes)};
}

std::tuple<Tensor, Tensor, Tensor> intent_aggregate(Tensor x, Tensor w1, Tensor w2, Tensor weight,
                                                    Tensor, Optional rows, Tensor offsets,
                                                    Tensor cols, Tensor t_offsets, Tensor, Tensor,
                                                    double negative_slope, bool bf16) {
  Call call("intent_aggregate", x);
  const Csr graph = call.csr(offsets, cols, t_offsets.numel() - 1);
  const Selection selected = call.selection(rows, square_size(call, graph));
  const AggregateLayer layer = aggregate_layer(call, w1, w2, negative_slope);
  const Tensor out = call.empty({selected.count, layer.heads, layer.head_width});
  const Tensor message = call.empty({selected.count, layer.width});
  const Tensor positive = call.empty({selected.count, sign_words(layer.heads * layer.head_width)},
                                     true, ScalarType::Int);
  call.run(IntentAggregateArgs{graph, selected, layer, call.input(weight, "weight", {graph.edges}),
                               call.input(x, "x", {graph.rows, layer.width}), data(out),
                               data(message), data<uint32_t>(positive), bf16});
  return {out, message, positive};
}

std::tuple<Tensor, Tensor, Tensor> intent_aggregate_backward(
    Tensor grad, Tensor message, Tensor positive, Tensor x, Tensor w1, Tensor w2, Tensor weight,
    Tensor t_weight, Optional rows, Tensor offsets, Tensor cols, Tensor t_offsets, Tensor t_cols,
    Tensor t_order, double negative_slope, bool bf16) {
  Call call("intent_aggregate_backward", grad);
  const Pattern graph = call.pattern(offsets, cols, t_offsets, t_cols, t_order);
  const int64_t nodes = square_size(call, graph.forward), edges = graph.forward.edges;
  const Selection selected = call.selection(rows, nodes);
  const AggregateLayer layer = aggregate_layer(call, w1, w2, negative_slope);
  const Shape weights{layer.heads, layer.width, layer.head_width};
  const Tensor grad_x = call.empty({nodes, layer.width});
  const Tensor grad_w1 = call.empty(weights), grad_w2 = call.empty(weights);
  call.run(IntentAggregateBackwardArgs{
      graph, selected, layer, call.input(weight, "weight", {edges}),
      call.input(t_weight, "t_weight", {edges}), call.input(x, "x", {nodes, layer.width}),
      call.input(message, "message", {selected.count, layer.width}),
      call.input<uint32_t>(positive, "positive",
                           {selected.count, sign_words(layer.heads * layer.head_width)}),
      call.input(grad, "grad", {selected.count, layer.heads, layer.head_width}), data(grad_x),
      data(grad_w1), data(grad_w2), bf16});
  return {grad_x, grad_w1, grad_w2};
}

}  // namespace

DISEN_OP(propagate,
         "(Tensor x, Tensor weight, Tensor? t_weight, Tensor? rows, " DISEN_PATTERN ") -> Tensor")
DISEN_OP(propagate_backward,
         "(Tensor grad, Tensor? x, Tensor weight, Tensor? t_weight, Tensor? rows, " DISEN_PATTERN
         ", bool want_x) -> (Tensor, Tensor)")
DISEN_OP(masked_propagate,
         "(Tensor keys, Tensor x, " DISEN_PATTERN ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
DISEN_OP(masked_propagate_backward,
         "(Tensor grad, Tensor x, Tensor units, Tensor inverse_norm, Tensor mask, "
         "Tensor mask_sum, " DISEN_PATTERN ") -> (Tensor, Tensor)")
DISEN_OP(
    intent_aggregate,
    "(Tensor x, Tensor w1, Tensor w2, Tensor weight, Tensor t_weight, Tensor? rows, " DISEN_PATTERN
    ", float negative_slope, bool bf16=False) -> (Tensor, Tensor, Tensor)")
DISEN_OP(intent_aggregate_backward,
         "(Tensor grad, Tensor message, Tensor positive, Tensor x, Tensor w1, Tensor w2, "
         "Tensor weight, Tensor t_weight, Tensor? rows, " DISEN_PATTERN
         ", float negative_slope, bool bf16=False) -> (Tensor, Tensor, Tensor)")

}  // namespace disen
