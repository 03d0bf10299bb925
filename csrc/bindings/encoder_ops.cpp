// torch.ops.disen: DCCF's encoder in one call. Its kernels are the CPU's alone.
#include "bindings/call.h"

namespace disen {
namespace {

EncoderModel encoder_model(Call& call, const Tensor& users, const Tensor& items,
                           const Optional& prototypes, const Tensor& rows, const Tensor& offsets,
                           const Tensor& cols, const Tensor& order, int64_t layers, bool local_mask,
                           bool intent_mask, bool bf16, bool is_share) {
  call.require(!call.runs_cuda(), "there is no CUDA kernel");
  const Pattern graph = call.pattern(offsets, cols, offsets, cols, order);
  const Shape first = call.shape(users, "users", 2);
  const Shape second{graph.forward.rows - first[0], first[1]};
  const int64_t width = first[1],
                intents = prototypes ? call.shape(*prototypes, "prototypes", 3)[2] : 0;
  call.require(layers > 0 && width > 0, "there must be a layer, and rows cannot be empty");
  call.require(intents > 0 || !(prototypes || intent_mask), "there must be an intent");
  call.require(local_mask || intent_mask, "there must be a mask");
  const float* both =
      intents ? call.input(*prototypes, "prototypes", {2, width, intents}) : nullptr;
  return {graph,
          call.selection(rows, graph.forward.rows),
          layers,
          width,
          intents,
          {local_mask, intent_mask},
          {first[0], second[0]},
          {call.input(users, "users", first), call.input(items, "items", second)},
          {both, both + width * intents},
          bf16,
          is_share};
}

struct EncoderShapes {
  EncoderShapes(const EncoderModel& model, int64_t slots) {
    const int64_t nodes = model.graph.forward.rows, width = model.width;
    table = {nodes, width};
    views = {model.layers, kViews, model.rows.count, width};
    inner = {model.layers - 1, nodes, width};
    keys = {slots, model.intents ? 2 : 1, nodes, width};
    by_edge = {slots, model.graph.forward.edges, 2};
    by_node = {slots, nodes, 2};
  }
  Shape table, views, inner, keys, by_edge, by_node;
};

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> masked_encoder(
    Tensor users, Tensor items, Optional prototypes, Tensor weight, Tensor rows, Tensor offsets,
    Tensor cols, Tensor order, int64_t layers, bool local_mask, bool intent_mask, bool bf16,
    bool is_share, bool keep) {
  Call call("masked_encoder", users);
  const EncoderModel model = encoder_model(call, users, items, prototypes, rows, offsets, cols,
                                           order, layers, local_mask, intent_mask, bf16, is_share);
  const int64_t slots = keep ? layers : 1;
  const EncoderShapes shapes(model, slots);
  const Tensor total = call.empty(shapes.table), views = call.empty(shapes.views);
  const Tensor inner = call.empty(shapes.inner), keys = call.empty(shapes.keys);
  const Tensor mask = call.empty(shapes.by_edge), inverse_norm = call.empty(shapes.by_node);
  const Tensor mask_sum = call.empty(shapes.by_node);
  call.run(MaskedEncoderArgs{
      model,
      call.input(weight, "weight", {cols.numel()}),
      {slots, data(inner), data(keys), data(mask), data(inverse_norm), data(mask_sum)},
      data(total),
      data(views)});
  return {total, views, inner, keys, mask, inverse_norm, mask_sum};
}

std::tuple<Tensor, Tensor> masked_encoder_backward(Tensor grad, Tensor grad_views, Tensor inner,
                                                   Tensor keys, Tensor mask, Tensor inverse_norm,
                                                   Tensor mask_sum, Tensor users, Tensor items,
                                                   Optional prototypes, Tensor t_weight,
                                                   Tensor rows, Tensor offsets, Tensor cols,
                                                   Tensor order, int64_t layers, bool local_mask,
                                                   bool intent_mask, bool bf16, bool is_share) {
  Call call("masked_encoder_backward", users);
  const EncoderModel model = encoder_model(call, users, items, prototypes, rows, offsets, cols,
                                           order, layers, local_mask, intent_mask, bf16, is_share);
  const EncoderShapes shapes(model, layers);
  const Tensor grad_tables = call.empty(shapes.table);
  const Tensor grad_prototypes = call.empty({2, model.width, model.intents});
  call.run(MaskedEncoderBackwardArgs{
      model,
      call.input(t_weight, "t_weight", {cols.numel()}),
      {layers, call.input(inner, "inner", shapes.inner), call.input(keys, "keys", shapes.keys),
       call.input(mask, "mask", shapes.by_edge),
       call.input(inverse_norm, "inverse_norm", shapes.by_node),
       call.input(mask_sum, "mask_sum", shapes.by_node)},
      call.input(grad, "grad", shapes.table),
      call.input(grad_views, "grad_views", shapes.views),
      data(grad_tables),
      data(grad_prototypes)});
  return {grad_tables, grad_prototypes};
}

}  // namespace

// The pattern must be symmetric, with `order` giving each edge's twin.
#define DISEN_ENCODER                                                                            \
  "Tensor users, Tensor items, Tensor? prototypes, Tensor weight, Tensor rows, Tensor offsets, " \
  "Tensor cols, Tensor order, int layers, bool local_mask, bool intent_mask, bool bf16, "        \
  "bool is_share"

DISEN_OP(masked_encoder, "(" DISEN_ENCODER
                         ", bool keep) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
DISEN_OP(masked_encoder_backward,
         "(Tensor grad, Tensor grad_views, Tensor inner, Tensor keys, Tensor mask, "
         "Tensor inverse_norm, Tensor mask_sum, " DISEN_ENCODER ") -> (Tensor, Tensor)")

}  // namespace disen
