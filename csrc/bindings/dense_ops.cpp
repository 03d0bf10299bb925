// torch.ops.disen: unit vectors, attention, the walk and top-k.
#include <torch/csrc/stable/ops.h>

#include "bindings/call.h"

namespace disen {
namespace {

// The sizes before the last axis, which must have values.
Shape leading_sizes(const Call& call, const Tensor& v) {
  call.require(v.dim() > 0 && v.sizes().back() > 0, "vectors cannot be empty");
  return {v.sizes().begin(), v.sizes().end() - 1};
}

std::tuple<Tensor, Tensor> unit(Tensor v) {
  Call call("unit", v);
  const Shape sizes = call.shape(v, "v", v.dim());
  const Tensor inverse_norm = call.empty(leading_sizes(call, v)), out = call.empty(sizes);
  call.run(UnitArgs{inverse_norm.numel(), sizes.back(), call.input(v, "v", sizes), data(out),
                    data(inverse_norm)});
  return {out, inverse_norm};
}

Tensor unit_backward(Tensor grad, Tensor units, Tensor inverse_norm) {
  Call call("unit_backward", grad);
  const Shape sizes = call.shape(grad, "grad", grad.dim()), leading = leading_sizes(call, grad);
  Tensor out = call.empty(sizes);
  torch::stable::copy_(out, grad);
  call.run(UnitBackwardArgs{inverse_norm.numel(), sizes.back(), call.input(units, "units", sizes),
                            call.input(inverse_norm, "inverse_norm", leading), data(out)});
  return out;
}

// [rows, width, intents]
Shape attention_sizes(const Call& call, const Tensor& x, const Tensor& prototypes) {
  const Shape sizes = call.shape(prototypes, "prototypes", 2);
  call.require(prototypes.numel() > 0, "prototypes cannot be empty");
  return {call.shape(x, "x", 2)[0], sizes[0], sizes[1]};
}

Shape kept_sizes(const Shape& sizes) {
  return {ceil_div(sizes[0], kKeptRows), sizes[2] + 1, kKeptRows};
}

std::tuple<Tensor, Tensor> intent_attention(Tensor x, Tensor prototypes, bool keep, bool bf16) {
  Call call("intent_attention", x);
  const Shape sizes = attention_sizes(call, x, prototypes);
  const Shape nodes{sizes[0], sizes[1]}, intents{sizes[1], sizes[2]};
  const Tensor out = call.empty(nodes), kept = call.empty(kept_sizes(sizes), keep);
  call.run(IntentAttentionArgs{sizes[0], sizes[1], sizes[2], call.input(x, "x", nodes),
                               call.input(prototypes, "prototypes", intents), data(out), data(kept),
                               bf16});
  return {out, kept};
}

std::tuple<Tensor, Tensor> intent_attention_backward(Tensor grad, Tensor x, Tensor prototypes,
                                                     Optional kept, bool bf16) {
  Call call("intent_attention_backward", grad);
  const Shape sizes = attention_sizes(call, x, prototypes);
  const Shape nodes{sizes[0], sizes[1]}, intents{sizes[1], sizes[2]};
  const Tensor grad_x = call.empty(nodes), grad_prototypes = call.empty(intents);
  call.run(IntentAttentionBackwardArgs{
      sizes[0], sizes[1], sizes[2], call.input(x, "x", nodes),
      call.input(prototypes, "prototypes", intents),
      kept ? call.input(*kept, "kept", kept_sizes(sizes)) : nullptr,
      call.input(grad, "grad", nodes), data(grad_x), data(grad_prototypes), bf16});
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

DISEN_OP(unit, "(Tensor v) -> (Tensor, Tensor)")
DISEN_OP(unit_backward, "(Tensor grad, Tensor units, Tensor inverse_norm) -> Tensor")
DISEN_OP(intent_attention,
         "(Tensor x, Tensor prototypes, bool keep, bool bf16=False) -> (Tensor, Tensor)")
DISEN_OP(
    intent_attention_backward,
    "(Tensor grad, Tensor x, Tensor prototypes, Tensor? kept, bool bf16=False) -> (Tensor, Tensor)")
DISEN_OP(affinity_walk,
         "(Tensor z, int steps, float temperature, float alpha, bool squared) -> Tensor")
DISEN_OP(topk,
         "(Tensor queries, Tensor items, int k, Tensor? offsets, Tensor? cols) -> (Tensor, Tensor)")

}  // namespace disen
