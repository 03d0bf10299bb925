// torch.ops.disen: the kernels that serving uses. They have no gradient and run on the CPU alone.
#include <string.h>

#include "bindings/cpu_only.h"

namespace disen {
namespace {

Weighted weighted(Call& call, const Tensor& offsets, const Tensor& cols, const Optional& weight,
                  int64_t columns) {
  return {call.csr(offsets, cols, columns),
          weight ? call.input(*weight, "weight", {cols.numel()}) : nullptr};
}

// The columns and values may be longer than the last offset says.
std::tuple<Tensor, Tensor, Tensor> sparse_topk(Tensor a_offsets, Tensor a_cols, Optional a_weight,
                                               Tensor b_offsets, Tensor b_cols, Optional b_weight,
                                               Tensor row_scale, Tensor inner_scale,
                                               Tensor column_scale, int64_t k,
                                               bool skips_diagonal) {
  Call call("sparse_topk", a_offsets);
  call.require(a_offsets.is_cpu(), "the matrices must be on the CPU");
  call.require(k > 0, "k must be at least 1");
  const Weighted b = weighted(call, b_offsets, b_cols, b_weight, column_scale.numel());
  const Weighted a = weighted(call, a_offsets, a_cols, a_weight, b.rows);
  const float* by_row = call.input(row_scale, "row_scale", {a.rows});
  k = smaller(k, b.columns);
  int64_t* starts = scratch<int64_t>(call, a.rows + 1);
  starts[0] = 0;
  for (int64_t row = 0; row < a.rows; ++row) {
    int64_t terms = 0;
    for (int64_t e = a.offsets[row]; by_row[row] && e < a.offsets[row + 1] && terms < k; ++e) {
      terms += b.offsets[a.cols[e] + 1] - b.offsets[a.cols[e]];
    }
    starts[row + 1] = starts[row] + smaller(terms, k);
  }
  const Tensor offsets = call.empty({a.rows + 1}, true, ScalarType::Long);
  const Tensor cols = call.empty({starts[a.rows]}, true, ScalarType::Int);
  const Tensor values = call.empty({starts[a.rows]});
  int64_t* ends = data<int64_t>(offsets);
  const SparseTopkArgs args{a,
                            b,
                            by_row,
                            call.input(inner_scale, "inner_scale", {b.rows}),
                            call.input(column_scale, "column_scale", {b.columns}),
                            k,
                            skips_diagonal,
                            starts,
                            ends + 1,
                            data<int32_t>(cols),
                            data(values)};
  run_on_cpu(call, args);
  ends[0] = 0;
  for (int64_t row = 0; row < a.rows; ++row) {
    if (const int64_t count = ends[row + 1]; count && ends[row] < starts[row]) {
      memmove(args.cols + ends[row], args.cols + starts[row], count * sizeof(int32_t));
      memmove(args.values + ends[row], args.values + starts[row], count * sizeof(float));
    }
    ends[row + 1] += ends[row];
  }
  return {offsets, cols, values};
}

std::tuple<Tensor, Tensor> mixed_topk(Tensor users, Tensor queries, Tensor query_scale,
                                      Tensor packed, Tensor bias, Optional history_offsets,
                                      Optional history_cols, Optional near_offsets,
                                      Optional near_cols, Optional near_weight, double walk_weight,
                                      Tensor exclude_offsets, Tensor exclude_cols,
                                      Tensor exclude_rows, Optional order, int64_t k) {
  Call call("mixed_topk", users);
  call.require(users.is_cpu(), "the tensors must be on the CPU");
  call.require(k >= 0, "k cannot be negative");
  const Shape sizes = call.shape(queries, "queries", 2);
  const int64_t count = users.numel(), items = bias.numel(), width = sizes[1];
  const Tensor scores = call.empty({count, k});
  const Tensor places = call.empty({count, k}, true, ScalarType::Long);
  MixedTopkArgs args{count, items, width, k};
  args.users = call.input<int64_t>(users, "users", {count});
  args.query = call.input(queries, "queries", sizes);
  args.query_scale = call.input(query_scale, "query_scale", {sizes[0]});
  args.packed = call.input(packed, "packed", {ceil_div(items, kPackedItems), width, kPackedItems});
  args.bias = call.input(bias, "bias", {items});
  if (history_offsets) {
    call.require(history_cols && near_offsets && near_cols && near_weight,
                 "a walk needs both the histories and the neighbours");
    args.neighbours = weighted(call, *near_offsets, *near_cols, near_weight, items);
    args.history = call.csr(*history_offsets, *history_cols, args.neighbours.rows);
    call.selection(users, args.history.rows);
  }
  if (width) call.selection(users, sizes[0]);
  args.walk_weight = walk_weight;
  args.exclude = call.csr(exclude_offsets, exclude_cols, items);
  args.exclude_rows = call.input<int64_t>(exclude_rows, "exclude_rows", {count});
  for (int64_t i = 0; i < count; ++i) {
    call.require(args.exclude_rows[i] < args.exclude.rows, "an excluded row is out of range");
  }
  if (order) {
    call.require(order->numel() == items, "order must have a place for each item");
    args.order = call.selection(order, items).ids;
    int64_t* place = scratch<int64_t>(call, items);
    memset(place, 0, items * sizeof(int64_t));
    for (int64_t i = 0; i < items; ++i) place[args.order[i]] = i;
    args.place = place;
  }
  args.scores = data(scores), args.places = data<int64_t>(places);
  if (args.scores) run_on_cpu(call, args);
  return {scores, places};
}

}  // namespace

DISEN_OP(sparse_topk,
         "(Tensor a_offsets, Tensor a_cols, Tensor? a_weight, Tensor b_offsets, Tensor b_cols, "
         "Tensor? b_weight, Tensor row_scale, Tensor inner_scale, Tensor column_scale, int k, "
         "bool skips_diagonal) -> (Tensor, Tensor, Tensor)")
DISEN_OP(mixed_topk,
         "(Tensor users, Tensor queries, Tensor query_scale, Tensor packed, Tensor bias, "
         "Tensor? history_offsets, Tensor? history_cols, Tensor? near_offsets, Tensor? near_cols, "
         "Tensor? near_weight, float walk_weight, Tensor exclude_offsets, "
         "Tensor exclude_cols, Tensor exclude_rows, Tensor? order, int k) -> (Tensor, Tensor)")

}  // namespace disen
