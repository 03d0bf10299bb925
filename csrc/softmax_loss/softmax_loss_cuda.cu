// The softmax loss in InfoNCE's two sweeps, with a head for each group, and two sparse products.
//
// Place p of a dealt table is row p / groups of head p % groups. The present users come first, and
// their number stays on the device, where the sweeps skip the tiles beyond it.
#include "common/reduce.cuh"
#include "common/sweep.cuh"
#include "edges/edges.cuh"
#include "propagate/propagate.cuh"
#include "softmax_loss/softmax_loss.h"
#include "unit/unit.cuh"

namespace disen::gpu {

// One number for each place of a dealt table, as [groups, padded rows].
struct ByHead {
  float* values;
  int64_t padded;

  ByHead(Context& context, int64_t groups, Count rows)
      : values(scratch<float>(context, groups * rows.padded())), padded(rows.padded()) {}
  __device__ float* at(int64_t head, int64_t row) const { return values + head * padded + row; }
};

struct BiasedCosines {
  static constexpr bool kSoftmax = true, kAhead = false;
  ByHead bias;  // in the scores' units; -inf where a group has no item

  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    Tile tile = pairs.scores();
    const PerColumn offset(bias.at(pairs.head, pairs.first_key));
    Tile::each([&](int i, int j) { tile.at[i][j] += offset[j]; });
    return tile;
  }
};

// Each user's push on an item. The queries are the items, and the totals are the bias's gradient.
struct BiasedPushes {
  static constexpr bool kSoftmax = false, kTotals = true, kAhead = false;
  float scale;
  ByHead bias, tops, factors;

  template <class Pairs>
  __device__ __forceinline__ Tile operator()(const Pairs& pairs) const {
    Tile tile = pairs.template scores<true>();  // so that a top score cancels exactly
    const PerColumn top(tops.at(pairs.head, pairs.first_key));
    const PerColumn factor(factors.at(pairs.head, pairs.first_key));
    unrolled<4>([&](int i) {
      const float offset = *bias.at(pairs.head, pairs.first_query + Tile::row(i));
      unrolled<8>([&](int j) {
        tile.at[i][j] = quick_exp2((tile.at[i][j] + offset - top[j]) * scale) * factor[j];
      });
    });
    return tile;
  }
};

// A table's unit vectors in the order of dealing, with zeros up to a whole row of the heads.
struct Dealt {
  const int64_t* order;
  Count places, rows;
  float *units, *inverse;  // the second by id
};

Dealt deal(Context& context, const SoftmaxLossArgs& args, const float* table, const int64_t* order,
           Count places, Count rows) {
  const int64_t width = args.width, groups = args.groups;
  const Dealt dealt{order, places, rows, scratch<float>(context, rows.most * groups * width),
                    scratch<float>(context, places.most)};
  for_groups(context, rows.most * groups, Group::covering(width),
             [=] __device__(int64_t place, Group group) {
               if (place >= rows.get() * groups) return;
               const bool exists = place < places.get();
               const int64_t id = exists ? id_at(order, place) : 0;
               const float* x = table + id * width;
               const float inverse = inverse_norm(group.dot(x, x, width));
               if (exists && group.lane() == 0) dealt.inverse[id] = inverse;
#pragma unroll 1
               for (int64_t at = group.lane(); at < width; at += group.lanes) {
                 dealt.units[place * width + at] = exists ? x[at] * inverse : 0.0f;
               }
             });
  return dealt;
}

Dealt deal_users(Context& context, const SoftmaxLossArgs& args, const float* totals) {
  const int64_t users = args.graph.rows;
  int64_t *absent = scratch<int64_t>(context, 2 * users + 2), *order = absent + users;
  int64_t* counts = order + users;
  for_each(context, users, [=] __device__(int64_t place) {
    absent[place] = totals[id_at(args.user_order, place)] == 0;
  });
  const int64_t* sorted = context.sorting_order(absent, users);
  for_each(context, users, [=] __device__(int64_t place) {
    order[place] = id_at(args.user_order, sorted[place]);
    const bool is_absent = absent[sorted[place]];
    if (is_absent ? place == 0 : place + 1 == users || absent[sorted[place + 1]]) {
      counts[0] = is_absent ? 0 : place + 1, counts[1] = ceil_div(counts[0], args.groups);
    }
  });
  return deal(context, args, args.users, order, {users, counts},
              {ceil_div(users, args.groups), counts + 1});
}

void clear_outputs(Context& context, const SoftmaxLossArgs& args) {
  auto clear = [&](float* out, int64_t count) { fill(context, out, out ? count : 0, 0); };
  clear(args.loss, 1);
  clear(args.grad_users, args.graph.rows * args.width);
  clear(args.grad_items, args.graph.columns * args.width);
  clear(args.grad_user_weight, args.graph.rows);
  clear(args.grad_bias, args.graph.columns);
}

void finish_items(Context& context, const SoftmaxLossArgs& args, const Dealt& users,
                  const Dealt& items, const Sums& pushed, const float* pulls) {
  const Csr graph = args.transposed;
  const int64_t width = args.width;
  sum_rows(context, {graph, all_rows(graph), 1, width, args.users, args.grad_items, false},
           [=] __device__(unsigned edge, int user, unsigned) {
             if (pulls[user] == 0) return Term{-1, 0};
             return Term{user, args.transposed_weight[edge] * pulls[user] * users.inverse[user]};
           });
  if (args.grad_bias) {
    sum_edges(context, graph, 1, args.grad_bias, [=] __device__(int64_t, int64_t edge, int64_t) {
      return args.transposed_weight[edge] * pulls[graph.cols[edge]];
    });
  }
  for_groups(context, graph.rows, Group::covering(width),
             [=] __device__(int64_t place, Group group) {
               const int64_t item = id_at(items.order, place);
               const Sums::Query query = pushed.of(place / args.groups, place % args.groups);
               if (args.grad_bias && group.lane() == 0) {
                 args.grad_bias[item] = query.total() - args.grad_bias[item];
               }
               float* grad = args.grad_items + item * width;
#pragma unroll 1
               for (int64_t at = group.lane(); at < width; at += group.lanes) {
                 grad[at] = query.sum(at) - grad[at];
               }
               unit_backward_row(group, grad, items.units + place * width,
                                 items.inverse[item] * args.inverse_temperature, width);
             });
}

void run(Context& context, const SoftmaxLossArgs& args) {
  const Csr graph = args.graph;
  if (graph.edges == 0) return clear_outputs(context, args);
  const int64_t width = args.width, groups = args.groups;
  const float inverse_temperature = args.inverse_temperature;
  const bool learns = args.grad_users, exact = needs_exact(args.bf16, inverse_temperature);

  float *totals = scratch<float>(context, 4 * graph.rows), *losses = totals + graph.rows;
  float *pulls = losses + graph.rows, *positive_bias = pulls + graph.rows;
  sum_edges(context, graph, 1, totals,
            [=] __device__(int64_t, int64_t edge, int64_t) { return args.weight[edge]; });
  const float* weight = reduce<Add>(context, graph.rows, [=] __device__(int64_t user) {
    return totals[user] != 0 ? weight_of(args, user) : 0.0f;
  });
  const Dealt users = deal_users(context, args, totals);
  const Dealt items = deal(context, args, args.items, args.item_order, {graph.columns},
                           {ceil_div(graph.columns, groups)});

  const ByHead bias(context, groups, items.rows);
  for_each(context, bias.padded * groups, [=] __device__(int64_t place) {
    float value = place < graph.columns ? 0.0f : -INFINITY;
    if (args.bias && place < graph.columns) value = args.bias[id_at(items.order, place)];
    *bias.at(place % groups, place / groups) = value / inverse_temperature * (kUp * kUp);
  });
  const Laid anchors = lay_out(context, users.units, users.rows, groups, width,
                               kQueries | (learns ? kKeys | kValues : 0));
  const Laid negatives = lay_out(context, items.units, items.rows, groups, width,
                                 kKeys | (learns ? kQueries | kValues : 0));
  const Sums pulled = sweep(context, {anchors, negatives, score_scale(inverse_temperature)},
                            BiasedCosines{bias}, exact);

  float* positives = learns ? args.grad_users : scratch<float>(context, graph.rows * width);
  sum_rows(context, {graph, all_rows(graph), 1, width, args.items, positives, false},
           [=] __device__(unsigned edge, int item, unsigned) {
             return Term{item, args.weight[edge] * items.inverse[item]};
           });
  if (args.bias) {
    sum_edges(context, graph, 1, positive_bias, [=] __device__(int64_t, int64_t edge, int64_t) {
      return args.weight[edge] * args.bias[graph.cols[edge]];
    });
  }

  const ByHead tops(context, groups, users.rows), factors(context, groups, users.rows);
  for_groups(context, users.rows.most * groups, Group::covering(width),
             [=] __device__(int64_t place, Group group) {
               const int64_t row = place / groups, head = place % groups;
               if (place >= users.places.get()) {
                 if (group.lane() == 0) *tops.at(head, row) = FLT_MAX, *factors.at(head, row) = 0;
                 if (place >= graph.rows) return;
                 if (group.lane() == 0) pulls[users.order[place]] = 0;
#pragma unroll 1
                 for (int64_t at = group.lane(); learns && at < width; at += group.lanes) {
                   positives[users.order[place] * width + at] = 0;
                 }
                 return;
               }
               const int64_t user = users.order[place];
               const float *unit = users.units + place * width, part = 1 / totals[user];
               float* positive = positives + user * width;
               const float agreement = group.dot(unit, positive, width) * part;
               const Sums::Query query = pulled.of(row, head);
               const float total = query.total();
               const float share = *weight != 0 ? weight_of(args, user) / *weight : 0.0f;
               if (group.lane() == 0) {
                 losses[user] = (query.top * (kDown * kDown) - agreement) * inverse_temperature +
                                logf(total) - (args.bias ? positive_bias[user] * part : 0.0f);
                 *tops.at(head, row) = query.top, *factors.at(head, row) = share / total;
                 pulls[user] = share * part;
               }
               if (!learns) return;
#pragma unroll 1
               for (int64_t at = group.lane(); at < width; at += group.lanes) {
                 positive[at] = query.sum(at) / total - positive[at] * part;
               }
               unit_backward_row(group, positive, unit,
                                 users.inverse[user] * share * inverse_temperature, width);
             });

  const float* sum = reduce<Add>(context, graph.rows, [=] __device__(int64_t user) {
    return totals[user] != 0 ? weight_of(args, user) * losses[user] : 0.0f;
  });
  for_each(context, args.grad_user_weight ? graph.rows : 1, [=] __device__(int64_t user) {
    const float inverse = *weight != 0 ? 1 / *weight : 0.0f, loss = *sum * inverse;
    if (user == 0) *args.loss = loss;
    if (!args.grad_user_weight) return;
    args.grad_user_weight[user] = totals[user] != 0 ? (losses[user] - loss) * inverse : 0.0f;
  });
  if (!learns) return;
  const BiasedPushes pushes{pulled.scale, bias, tops, factors};
  finish_items(context, args, users, items, sweep(context, {negatives, anchors}, pushes, exact),
               pulls);
}

}  // namespace disen::gpu
