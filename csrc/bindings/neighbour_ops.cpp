// torch.ops.disen: the kernels that serving uses. They have no gradient.
#include "bindings/call.h"

namespace disen {
namespace {

// With no offsets, the matrix is absent.
Weighted weighted(Call& call, const Optional& offsets, const Optional& cols, const Optional& weight,
                  int64_t columns) {
  if (!offsets) return {};
  call.require(cols.has_value(), "a sparse matrix needs both its offsets and its columns");
  return {call.csr(*offsets, *cols, columns),
          weight ? call.input(*weight, "weight", {cols->numel()}) : nullptr};
}

// The columns and values may be longer than the last offset says.
std::tuple<Tensor, Tensor, Tensor> sparse_topk(Tensor a_offsets, Tensor a_cols, Optional a_weight,
                                               Tensor b_offsets, Tensor b_cols, Optional b_weight,
                                               Tensor row_scale, Tensor inner_scale,
                                               Tensor column_scale, int64_t k,
                                               bool skips_diagonal) {
  Call call("sparse_topk", a_offsets);
  call.require(k > 0, "k must be at least 1");
  const Weighted b = weighted(call, b_offsets, b_cols, b_weight, column_scale.numel());
  const Weighted a = weighted(call, a_offsets, a_cols, a_weight, b.rows);
  k = smaller(k, b.columns);
  const Tensor offsets = call.empty({a.rows + 1}, true, ScalarType::Long);
  const Tensor cols = call.empty({a.rows * k}, true, ScalarType::Int);
  const Tensor values = call.empty({a.rows * k});
  call.run(SparseTopkArgs{a, b, call.input(row_scale, "row_scale", {a.rows}),
                          call.input(inner_scale, "inner_scale", {b.rows}),
                          call.input(column_scale, "column_scale", {b.columns}), k, skips_diagonal,
                          data<int64_t>(offsets), data<int32_t>(cols), data(values)});
  return {offsets, cols, values};
}

std::tuple<Tensor, Tensor> mixed_topk(
    Tensor users, Tensor queries, Tensor query_scale, Tensor items, Optional packed, Tensor bias,
    Optional history_offsets, Optional history_cols, Optional history_weight, Optional near_offsets,
    Optional near_cols, Optional near_weight, double walk_weight, bool root, Optional boost_offsets,
    Optional boost_cols, Optional boost_weight, Optional exclude_offsets, Optional exclude_cols,
    Tensor exclude_rows, Optional order, int64_t k) {
  Call call("mixed_topk", users);
  call.require(k >= 0, "k cannot be negative");
  call.require(packed || call.runs_cuda(), "on a CPU, the items must be packed");
  call.require(near_offsets || !history_offsets, "a walk needs the neighbours too");
  const Shape sizes = call.shape(queries, "queries", 2);
  const int64_t count = users.numel(), columns = bias.numel(), width = sizes[1];
  MixedTopkArgs args{count, columns, width, k, call.input<int64_t>(users, "users", {count}), -1};
  args.query = call.input(queries, "queries", sizes);
  args.query_scale = call.input(query_scale, "query_scale", {sizes[0]});
  args.item = call.input(items, "items", {columns, width});
  if (!call.runs_cuda()) {
    args.packed =
        call.input(*packed, "packed", {ceil_div(columns, kPackedItems), width, kPackedItems});
  }
  args.bias = call.input(bias, "bias", {columns});
  args.neighbours = weighted(call, near_offsets, near_cols, near_weight, columns);
  args.history =
      weighted(call, history_offsets, history_cols, history_weight, args.neighbours.rows);
  args.walk_weight = walk_weight;
  args.root = root;
  args.boosts = weighted(call, boost_offsets, boost_cols, boost_weight, columns);

  const auto index_by_user = [&](int64_t rows) {
    args.known_users = args.known_users < 0 ? rows : smaller(rows, args.known_users);
  };
  if (width) index_by_user(sizes[0]);
  if (history_offsets) index_by_user(args.history.rows);
  if (boost_offsets) index_by_user(args.boosts.rows);
  if (args.known_users >= 0) call.selection(users, args.known_users);

  args.exclude = weighted(call, exclude_offsets, exclude_cols, std::nullopt, columns);
  args.exclude_rows = call.input<int64_t>(exclude_rows, "exclude_rows", {count});
  for (int64_t i = 0; exclude_offsets && users.is_cpu() && i < count; ++i) {
    call.require(args.exclude_rows[i] < args.exclude.rows, "an excluded row is out of range");
  }
  if (order) {
    call.require(order->numel() == columns, "order must have a place for each item");
    args.order = call.selection(order, columns).ids;
  }
  const Tensor scores = call.empty({count, k});
  const Tensor places = call.empty({count, k}, true, ScalarType::Long);
  args.scores = data(scores), args.places = data<int64_t>(places);
  if (args.scores) call.run(args);
  return {scores, places};
}

}  // namespace

DISEN_OP(sparse_topk,
         "(Tensor a_offsets, Tensor a_cols, Tensor? a_weight, Tensor b_offsets, Tensor b_cols, "
         "Tensor? b_weight, Tensor row_scale, Tensor inner_scale, Tensor column_scale, int k, "
         "bool skips_diagonal) -> (Tensor, Tensor, Tensor)")
DISEN_OP(mixed_topk,
         "(Tensor users, Tensor queries, Tensor query_scale, Tensor items, Tensor? packed, "
         "Tensor bias, Tensor? history_offsets, Tensor? history_cols, Tensor? history_weight, "
         "Tensor? near_offsets, Tensor? near_cols, Tensor? near_weight, float walk_weight, "
         "bool root, Tensor? boost_offsets, Tensor? boost_cols, Tensor? boost_weight, "
         "Tensor? exclude_offsets, Tensor? exclude_cols, Tensor exclude_rows, Tensor? order, "
         "int k) -> (Tensor, Tensor)")

}  // namespace disen
