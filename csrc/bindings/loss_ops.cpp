// torch.ops.disen: the losses. Each returns its gradients too when asked, since the sweep that
// finds a loss is most of the way to them.
#include <algorithm>

#include "bindings/call.h"

namespace disen {
namespace {

float mean_weight(int64_t terms) { return terms ? 1.0 / terms : 0; }

void clear_from(const Tensor& out, int64_t row) {
  if (float* values = data(out)) {
    std::fill(values + row * (out.numel() / out.size(0)), values + out.numel(), 0.0f);
  }
}

// Returns each row's weighted loss, and the gradients of their sum: with `want_grad` for anchor
// and positive, and with `want_negative` as well for the denominator, whichever tensor that is.
// With a `count`, only that many rows of anchor and positive exist, and the others get zeros.
std::tuple<Tensor, Tensor, Tensor, Tensor> contrast(
    Call& call, const Tensor& anchor, const Tensor& positive, const Optional& negatives,
    double temperature, bool mean, const Optional& row_weight, bool bf16, bool want_grad,
    bool want_negative, const Optional& count, bool normalize, bool exclude) {
  const Shape sizes = call.shape(anchor, "anchor", 2);
  const Shape others{negatives ? call.shape(*negatives, "negatives", 2)[0] : sizes[0], sizes[1]};
  call.require(others[0] > 0 || sizes[0] == 0, "negatives cannot be empty");
  want_negative &= want_grad;
  call.require(!(exclude && negatives), "exclude_positive needs the positives as the negatives");
  call.require(sizes[1] > 0, "vectors cannot be empty");
  auto vectors = [&](const Tensor& tensor, const char* name, const Shape& shape) {
    if (normalize) return call.units(tensor, name, shape);
    return Units{shape[0], shape[1], const_cast<float*>(call.input(tensor, name, shape)), nullptr};
  };
  Units a = vectors(anchor, "anchor", sizes), p = vectors(positive, "positive", sizes);
  const Units n = negatives ? vectors(*negatives, "negatives", others) : p;
  const Tensor loss = call.empty({sizes[0]});
  const Tensor grad_a = call.empty(sizes, want_grad), grad_p = call.empty(sizes, want_grad);
  const Tensor grad_n = call.empty(others, want_negative && negatives);
  if (count && call.runs_cuda()) {
    a.count = p.count = call.input<int64_t>(*count, "count", {});
  } else if (count) {
    a.rows = p.rows = *call.input<int64_t>(*count, "count", {});
    call.require(a.rows >= 0 && a.rows <= sizes[0], "count must lie between 0 and anchor's rows");
    for (const Tensor& out : {loss, grad_a, grad_p}) clear_from(out, a.rows);
  }
  call.run(ContrastArgs{a.rows,
                        negatives ? n.rows : p.rows,
                        1,
                        sizes[1],
                        call.inverse_temperature(temperature),
                        mean && !a.count ? mean_weight(a.rows) : 1,
                        row_weight ? call.input(*row_weight, "grad", {sizes[0]}) : nullptr,
                        a.unit,
                        p.unit,
                        n.unit,
                        data(loss),
                        data(grad_a),
                        data(grad_p),
                        data(want_negative && !negatives ? grad_p : grad_n),
                        bf16,
                        normalize,
                        !negatives,
                        exclude,
                        a.count,
                        mean});
  if (!normalize) return {loss, grad_a, grad_p, grad_n};
  call.unit_backward(a, data(grad_a));
  call.unit_backward(p, data(grad_p));
  call.unit_backward(n, data(grad_n));
  return {loss, grad_a, grad_p, grad_n};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> info_nce(Tensor anchor, Tensor positive,
                                                    Optional negatives, double temperature,
                                                    std::string reduction, bool bf16,
                                                    bool want_grad, bool want_negative,
                                                    Optional count, bool normalize,
                                                    bool exclude_positive) {
  Call call("info_nce", anchor);
  auto result =
      contrast(call, anchor, positive, negatives, temperature, reduction == "mean", std::nullopt,
               bf16, want_grad, want_negative, count, normalize, exclude_positive);
  if (reduction != "none") std::get<0>(result) = call.total(std::get<0>(result));
  return result;
}

std::tuple<Tensor, Tensor, Tensor> info_nce_backward(Tensor grad, Tensor anchor, Tensor positive,
                                                     Optional negatives, double temperature,
                                                     bool want_negative, Optional count,
                                                     bool normalize, bool exclude_positive) {
  Call call("info_nce_backward", grad);
  const auto [loss, grad_a, grad_p, grad_n] =
      contrast(call, anchor, positive, negatives, temperature, false, grad, false, true,
               want_negative, count, normalize, exclude_positive);
  return {grad_a, grad_p, grad_n};
}

// InfoNCE on inner products, with no positives.
ContrastArgs log_sums(Call& call, const Tensor& a, const Tensor& b, double temperature) {
  const Shape sizes = call.shape(a, "a", 2), others{call.shape(b, "b", 2)[0], sizes[1]};
  call.require(others[0] > 0, "b cannot be empty");
  call.require(sizes[1] > 0, "vectors cannot be empty");
  ContrastArgs args{sizes[0], others[0], 1, sizes[1], call.inverse_temperature(temperature), 1};
  args.anchor = call.input(a, "a", sizes);
  args.negative = call.input(b, "b", others);
  args.units = false;
  return args;
}

Tensor logsumexp_scores(Tensor a, Tensor b, double temperature) {
  Call call("logsumexp_scores", a);
  ContrastArgs args = log_sums(call, a, b, temperature);
  const Tensor out = call.empty({args.rows});
  args.loss = data(out);
  call.run(args);
  return out;
}

std::tuple<Tensor, Tensor> logsumexp_scores_backward(Tensor grad, Tensor a, Tensor b,
                                                     double temperature, bool want_b) {
  Call call("logsumexp_scores_backward", grad);
  ContrastArgs args = log_sums(call, a, b, temperature);
  const Tensor grad_a = call.empty({args.rows, args.width});
  const Tensor grad_b = call.empty({args.negatives, args.width}, want_b);
  args.row_weight = call.input(grad, "grad", {args.rows});
  args.loss = scratch<float>(call, args.rows);
  args.grad_anchor = data(grad_a);
  args.grad_negative = data(grad_b);
  call.run(args);
  return {grad_a, grad_b};
}

// The walk's rows sum to 1, so the cross entropy is InfoNCE with T @ unit(target) as positives.
std::tuple<Tensor, Tensor> intra_domain_loss(Tensor online, Tensor target, double temperature,
                                             int64_t steps, double affinity_temperature,
                                             double alpha, bool bf16, bool want_grad) {
  Call call("intra_domain_loss", online);
  const Shape sizes = call.shape(online, "online", 3);
  const int64_t rows = sizes[0], heads = sizes[1], width = sizes[2];
  const Units a = call.units(online, "online", sizes), n = call.units(target, "target", sizes);
  float* positive = n.unit;
  if (steps > 0) {
    positive = scratch<float>(call, online.numel());
    call.run(
        WalkMeanArgs{{rows, heads, width, steps, call.inverse_temperature(affinity_temperature),
                      static_cast<float>(alpha), false, n.unit},
                     positive});
  }
  const Tensor loss = call.empty({rows, heads}), grad = call.empty(sizes, want_grad);
  call.run(ContrastArgs{rows, rows, heads, width, call.inverse_temperature(temperature),
                        mean_weight(rows * heads), nullptr, a.unit, positive, n.unit, data(loss),
                        data(grad), nullptr, nullptr, bf16});
  call.unit_backward(a, data(grad));
  return {call.total(loss), grad};
}

std::tuple<Tensor, Tensor, Tensor> inter_domain_loss(Tensor decoded, Tensor target,
                                                     Tensor log_prior, Tensor walk,
                                                     double temperature, bool want_grad,
                                                     bool bf16) {
  Call call("inter_domain_loss", decoded);
  const Shape sizes = call.shape(decoded, "decoded", 3);
  const int64_t rows = sizes[0], heads = sizes[1];
  call.require(heads > 0, "there must be at least one intent");
  const Units a = call.units(decoded, "decoded", sizes), n = call.units(target, "target", sizes);
  const Tensor loss = call.empty({rows}), grad = call.empty(sizes, want_grad);
  const Tensor grad_prior = call.empty({rows, heads}, want_grad);
  call.run(InterDomainArgs{
      rows, heads, sizes[2], call.inverse_temperature(temperature), mean_weight(rows), a.unit,
      n.unit, call.input(log_prior, "log_prior", {rows, heads}),
      call.input(walk, "walk", {rows, rows}), data(loss), data(grad), data(grad_prior), bf16});
  call.unit_backward(a, data(grad));
  return {call.total(loss), grad, grad_prior};
}

// A permutation's range is checked on the CPU alone, where that needs no wait.
const int64_t* order_of(Call& call, const Optional& order, const char* name, int64_t size) {
  if (!order) return nullptr;
  const int64_t* ids = call.input<int64_t>(*order, name, {size});
  std::vector<bool> seen(order->is_cpu() ? size : 0);
  for (size_t place = 0; place < seen.size(); ++place) {
    const int64_t id = ids[place];
    if (id < 0 || id >= size || seen[id]) call.fail(name + std::string(" must be a permutation"));
    seen[id] = true;
  }
  return ids;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> softmax_loss(
    Tensor users, Tensor items, Optional user_weight, Optional item_bias, Tensor weight,
    Tensor t_weight, Tensor offsets, Tensor cols, Tensor t_offsets, Tensor t_cols,
    Optional user_order, Optional item_order, int64_t groups, double temperature, bool bf16,
    bool want_grad) {
  Call call("softmax_loss", users);
  const Csr graph = call.csr(offsets, cols, t_offsets.numel() - 1);
  const Csr transposed = call.csr(t_offsets, t_cols, graph.rows);
  const int64_t height = graph.rows, count = graph.columns,
                width = call.shape(users, "users", 2)[1];
  call.require(graph.edges == transposed.edges,
               "a graph and its transpose must have the same edges");
  call.require(width > 0, "vectors cannot be empty");
  call.require(groups >= 1 && groups <= larger(count, 1), "every group needs an item");
  const Tensor loss = call.empty({}), grad_users = call.empty({height, width}, want_grad);
  const Tensor grad_items = call.empty({count, width}, want_grad);
  const Tensor grad_weight = call.empty({height}, want_grad && user_weight);
  const Tensor grad_bias = call.empty({count}, want_grad && item_bias);
  call.run(SoftmaxLossArgs{
      graph, transposed, call.input(weight, "weight", {graph.edges}),
      call.input(t_weight, "t_weight", {graph.edges}), width, groups,
      order_of(call, user_order, "user_order", height),
      order_of(call, item_order, "item_order", count), call.inverse_temperature(temperature),
      call.input(users, "users", {height, width}), call.input(items, "items", {count, width}),
      user_weight ? call.input(*user_weight, "user_weight", {height}) : nullptr,
      item_bias ? call.input(*item_bias, "item_bias", {count}) : nullptr, data(loss),
      data(grad_users), data(grad_items), data(grad_weight), data(grad_bias), bf16});
  return {loss, grad_users, grad_items, grad_weight, grad_bias};
}

}  // namespace

DISEN_OP(softmax_loss,
         "(Tensor users, Tensor items, Tensor? user_weight, Tensor? item_bias, Tensor weight, "
         "Tensor t_weight, Tensor offsets, Tensor cols, Tensor t_offsets, Tensor t_cols, "
         "Tensor? user_order, Tensor? item_order, SymInt groups, float temperature, bool bf16, "
         "bool want_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
DISEN_OP(info_nce,
         "(Tensor anchor, Tensor positive, Tensor? negatives, float temperature, str reduction, "
         "bool bf16, bool want_grad, bool want_negative, Tensor? count=None, bool normalize=True, "
         "bool exclude_positive=False) -> (Tensor, Tensor, "
         "Tensor, Tensor)")
DISEN_OP(info_nce_backward,
         "(Tensor grad, Tensor anchor, Tensor positive, Tensor? negatives, float temperature, "
         "bool want_negative, Tensor? count=None, bool normalize=True, bool "
         "exclude_positive=False) -> (Tensor, Tensor, Tensor)")
DISEN_OP(logsumexp_scores, "(Tensor a, Tensor b, float temperature) -> Tensor")
DISEN_OP(logsumexp_scores_backward,
         "(Tensor grad, Tensor a, Tensor b, float temperature, bool want_b) -> (Tensor, Tensor)")
DISEN_OP(intra_domain_loss,
         "(Tensor online, Tensor target, float temperature, int steps, float affinity_temperature, "
         "float alpha, bool bf16, bool want_grad) -> (Tensor, Tensor)")
DISEN_OP(inter_domain_loss,
         "(Tensor decoded, Tensor target, Tensor log_prior, Tensor walk, float temperature, "
         "bool want_grad, bool bf16=False) -> (Tensor, Tensor, Tensor)")

}  // namespace disen
