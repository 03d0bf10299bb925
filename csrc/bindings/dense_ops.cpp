// torch.ops.disen: attention, the walk and top-k.
#include "bindings/call.h"

namespace disen {
namespace {

// [rows, width, intents]
Shape attention_sizes(const Call& call, const Tensor& x, const Tensor& prototypes) {
  const Shape sizes = call.shape(prototypes, "prototypes", 2);
  call.require(prototypes.numel() > 0, "prototypes cannot be empty");
  return {call.shape(x, "x", 2)[0], sizes[0], sizes[1]};
}

Tensor intent_attention(Tensor x, Tensor prototypes) {
  Call call("intent_attention", x);
  const Shape sizes = attention_sizes(call, x, prototypes);
  const Shape nodes{sizes[0], sizes[1]}, intents{sizes[1], sizes[2]};
  const Tensor out = call.empty(nodes);
  call.run(IntentAttentionArgs{sizes[0], sizes[1], sizes[2], call.input(x, "x", nodes),
                               call.input(prototypes, "prototypes", intents), data(out)});
  return out;
}

std::tuple<Tensor, Tensor> intent_attention_backward(Tensor grad, Tensor x, Tensor prototypes) {
  Call call("intent_attention_backward", grad);
  const Shape sizes = attention_sizes(call, x, prototypes);
  const Shape nodes{sizes[0], sizes[1]}, intents{sizes[1], sizes[2]};
  const Tensor grad_x = call.empty(nodes), grad_prototypes = call.empty(intents);
  call.run(IntentAttentionBackwardArgs{sizes[0], sizes[1], sizes[2], call.input(x, "x", nodes),
                                       call.input(prototypes, "prototypes", intents),
                                       call.input(grad, "grad", nodes), data(grad_x),
                                       data(grad_prototypes)});
  return {grad_x, grad_prototypes};
}

Tensor affinity_walk(Tensor z, int64_t steps, double temperature, double alpha, bool squared) {
  Call call("affinity_walk", z);
  const Shape sizes = call.shape(z, "z", 3);
  call.require(steps > 0, "steps must be at least 1");
  call.require(sizes[2] > 0, "vectors cannot be empty");
  const Walk walk{sizes[0],
                  sizes[1],
                  sizes[2],
                  steps,
                  call.inverse_temperature(temperature),
                  static_cast<float>(alpha),
                  squared,
                  call.input(z, "z", sizes)};
  const Tensor out = call.empty({sizes[1], sizes[0], sizes[0]});
  call.run(AffinityWalkArgs{walk, data(out)});
  return out;
}

std::tuple<Tensor, Tensor> topk(Tensor queries, Tensor items, int64_t k, Optional offsets,
                                Optional cols) {
  Call call("topk", queries);
  const Shape sizes = call.shape(queries, "queries", 2);
  const int64_t count = call.shape(items, "items", 2)[0];
  call.require(k >= 0, "k cannot be negative");
  call.require(count <= INT32_MAX, "there must be fewer than 2^31 items");
  call.require(offsets.has_value() == cols.has_value(), "exclusions need both offsets and cols");
  const Csr exclude = offsets ? call.csr(*offsets, *cols, count) : Csr{};
  call.require(!offsets || exclude.rows == sizes[0], "exclusions need one row for each query");
  const Tensor scores = call.empty({sizes[0], k});
  const Tensor ids = call.empty({sizes[0], k}, true, ScalarType::Long);
  const TopkArgs args{sizes[0],
                      count,
                      sizes[1],
                      k,
                      call.input(queries, "queries", sizes),
                      call.input(items, "items", {count, sizes[1]}),
                      exclude,
                      data(scores),
                      data<int64_t>(ids)};
  if (args.scores) call.run(args);
  return {scores, ids};
}

}  // namespace

DISEN_OP(intent_attention, "(Tensor x, Tensor prototypes) -> Tensor")
DISEN_OP(intent_attention_backward,
         "(Tensor grad, Tensor x, Tensor prototypes) -> (Tensor, Tensor)")
DISEN_OP(affinity_walk,
         "(Tensor z, int steps, float temperature, float alpha, bool squared) -> Tensor")
DISEN_OP(topk,
         "(Tensor queries, Tensor items, int k, Tensor? offsets, Tensor? cols) -> (Tensor, Tensor)")

}  // namespace disen
