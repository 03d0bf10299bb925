// The softmax loss, on InfoNCE's sweep, between two sparse products.
//
// The first gives each user the mean of its items. A worker then packs one group's items, which
// stay in its cache with their gradient, and sweeps the group's users a block at a time. The second
// product, over the transposed graph, gives the items their users.
#include "contrast/contrast_cpu.h"
#include "propagate/gathered_cpu.h"
#include "softmax_loss/softmax_loss.h"
#include "unit/unit_cpu.h"

namespace disen::DISEN_BACKEND {
namespace {

// What the stages hand on, by id.
struct Tables {
  float* item_inverse;  // 1 / norm
  float* totals;        // of each user's edges' weights
  float* losses;        // of the present users. At first, minus the mean of their items' biases
  float* pulls;         // a user's share of the mean, over its total
  float* scaled_pulls;  // the same, times -1 / (t * norm)
  float* positives;     // the mean of each user's items' unit vectors, in its gradient's place
  float* edge_weights;  // of one sparse product, and then of the other
  int32_t* dealt;       // the present users, in the order of dealing
  int64_t present = 0;
  float inverse_weight = 0;  // of all of them

  Tables(Context& context, const SoftmaxLossArgs& args) {
    const Csr& graph = args.graph;
    item_inverse = scratch<float>(context, graph.columns + 4 * graph.rows + graph.edges);
    totals = item_inverse + graph.columns, losses = totals + graph.rows;
    pulls = losses + graph.rows, scaled_pulls = pulls + graph.rows;
    edge_weights = scaled_pulls + graph.rows;
    positives =
        args.grad_users ? args.grad_users : scratch<float>(context, graph.rows * args.width);
    dealt = scratch<int32_t>(context, graph.rows);
    form_positives(context, args);
    double weight = 0;
    for (int64_t place = 0; place < graph.rows; ++place) {
      const int64_t user = id_at(args.user_order, place);
      if (totals[user] != 0) dealt[present++] = user, weight += weight_of(args, user);
    }
    if (weight != 0) inverse_weight = 1 / weight;
  }

 private:
  void form_positives(Context& context, const SoftmaxLossArgs& args) {
    const Csr& graph = args.graph;
    const int64_t width = args.width;
    Gathered items(context, graph, width, args.bf16);
    items.hold(args.items, width, [&](int64_t item) {
      const float* row = args.items + item * width;
      item_inverse[item] = inverse_norm(dot(row, row, width));
    });
    for_rows(context, graph.rows, width, [&](int64_t user) {
      const int64_t begin = graph.offsets[user], end = graph.offsets[user + 1];
      Vec sum{};
      for_vectors(end - begin,
                  [&](int64_t at, auto part) { sum += part.load(args.weight + begin + at); });
      totals[user] = sum_lanes(sum), pulls[user] = scaled_pulls[user] = 0;
      const float part = totals[user] != 0 ? 1 / totals[user] : 0;
      double bias = 0;
      for (int64_t edge = begin; edge < end; ++edge) {
        const float weight = args.weight[edge] * part;
        edge_weights[edge] = weight * item_inverse[graph.cols[edge]];
        if (args.bias) bias += weight * args.bias[graph.cols[edge]];
      }
      losses[user] = -bias;
    });
    multiply(RowTasks::gathering(context, graph, width, width * kStreamCost),
             items.product(graph, edge_weights, positives));
  }
};

// Every `groups`-th of `count` places, from `group` on.
int64_t members(int64_t count, int64_t group, int64_t groups) {
  return ceil_div(count - group, groups);
}

// One worker's memory, and the group of items that it holds.
class Worker {
 public:
  static int64_t floats(const SoftmaxLossArgs& args) { return Worker(args).lay_out(nullptr); }

  Worker(const SoftmaxLossArgs& args, const Tables& tables, float* memory) : Worker(args) {
    tables_ = &tables;
    lay_out(memory);
  }

  void load(int64_t group) {
    group_ = group, keys_ = {packed_, size(group), width_, spread_stride(width_)};
    top_bias_ = args_.bias ? kLowest : 0;
    for (int64_t key = 0; key < keys_.count; ++key) {
      const int64_t id = item(key);
      prefetch(args_.items + item(smaller(key + 8, keys_.count - 1)) * width_, width_);
      scale_row(packed_ + key * keys_.stride, args_.items + id * width_, tables_->item_inverse[id],
                width_);
      if (!args_.bias) continue;
      bias_[key] = args_.bias[id];
      if (bias_[key] > top_bias_) top_bias_ = bias_[key];
    }
    for (int64_t key = 0; args_.bias && key < keys_.count; ++key) {
      bias_[key] = (bias_[key] - top_bias_) / args_.inverse_temperature;
    }
    for (int64_t first = 0; is_rounded_ && first < keys_.count; first += kKeyChunk) {
      RoundedKeys(keys_, pairs_).round(first);
    }
    if (args_.grad_items) clear(pushed_, keys_.count * padded_), clear(mass_, keys_.count);
  }

  // The loss and the gradient of the group's users from `first` on, and their push on its items.
  void take_block(int64_t first) {
    const int64_t count = smaller(kBlock, members(tables_->present, group_, args_.groups) - first);
    if (count <= 0) return;
    const float inverse_temperature = args_.inverse_temperature;
    int64_t ids[kBlock];
    float inverse[kBlock], pull[kBlock];
    for (int64_t i = 0; i < count; ++i) {
      ids[i] = tables_->dealt[(first + i) * args_.groups + group_];
      prefetch(args_.users + ids[i] * width_, width_);
    }
    for (int64_t i = 0; i < count; ++i) {
      prefetch(tables_->positives + ids[i] * width_, width_);
      const float* row = args_.users + ids[i] * width_;
      inverse[i] = inverse_norm(dot(row, row, width_));
      scale_row(units_ + i * width_, row, inverse[i], width_);
    }
    to_lanes(units_, width_, count, width_, queries_, kBlock);

    const bool learns = args_.grad_users;
    const Sweep work{queries_, learns ? mean_ : nullptr, weights_, learns ? tops_ : nullptr,
                     Offsets{args_.bias ? bias_ : nullptr}};
    const RoundedKeys rounded(keys_, pairs_);
    const float scale = inverse_temperature * kLog2E;
    const Normaliser norm =
        is_rounded_ ? rounded.sweep(scale, work) : sweep(keys_, count, scale, true, work);
    float* expected = queries_;
    if (learns) transpose(mean_, kBlock, width_, count, expected, width_);

    for (int64_t i = 0; i < count; ++i) {
      const int64_t user = ids[i];
      const float *unit = units_ + i * width_, *positive = tables_->positives + user * width_;
      tables_->losses[user] = (norm.top[i] - dot(unit, positive, width_)) * inverse_temperature +
                              logf(norm.total[i]) + (top_bias_ + tables_->losses[user]);
      if (!learns) continue;
      const float share = weight_of(args_, user) * tables_->inverse_weight;
      pull[i] = share * inverse_temperature;
      tables_->pulls[user] = share / tables_->totals[user];
      tables_->scaled_pulls[user] = -pull[i] * inverse[i] / tables_->totals[user];
      float* grad = expected + i * width_;
      add_row(grad, positive, -1, width_);
      unit_backward_row(grad, unit, inverse[i] * pull[i], width_);
      scale_row(args_.grad_users + user * width_, grad, 1, width_);
    }
    if (!learns) return;
    const Push push{units_, count, pull, queries_, pushed_, args_.grad_bias ? mass_ : nullptr};
    is_rounded_ ? rounded.push(push, norm, work) : push_keys(keys_, push, scale, norm, work);
  }

  // Writes what this worker has pushed on a group's items, or adds it to another worker's.
  void hand_in(int64_t group, bool add) {
    group_ = group;
    for (int64_t key = 0, count = size(group); key < count; ++key) {
      const int64_t id = item(key);
      prefetch(args_.grad_items + item(smaller(key + 8, count - 1)) * width_, width_);
      (add ? add_row : scale_row)(args_.grad_items + id * width_, pushed_ + key * padded_, 1,
                                  width_);
      if (!args_.grad_bias) continue;
      args_.grad_bias[id] =
          mass_[key] / args_.inverse_temperature + (add ? args_.grad_bias[id] : 0);
    }
  }

 private:
  explicit Worker(const SoftmaxLossArgs& args)
      : args_(args),
        width_(args.width),
        padded_(round_up(width_, kLanes)),
        is_rounded_(RoundedKeys::suits(args.bf16, args.inverse_temperature)) {}

  int64_t lay_out(float* memory) {
    const int64_t keys = size(0), kept = args_.grad_items ? keys : 0;
    int64_t used = 0;
    auto take = [&](int64_t count) {
      float* start = memory ? memory + used : nullptr;
      used += round_up(count, 16);
      return start;
    };
    packed_ = take(keys * spread_stride(width_)), bias_ = take(keys);
    pairs_ = take(is_rounded_ ? RoundedKeys::floats(keys, width_) : 0);
    pushed_ = take(kept * padded_), mass_ = take(kept);
    units_ = take(kBlock * width_), queries_ = take(kBlock * spread_stride(padded_));
    mean_ = take(kBlock * padded_), tops_ = take(ceil_div(kept, kKeyChunk) * kBlock);
    weights_ = take(larger(kept, kKeyChunk) * kBlock);
    return used;
  }

  int64_t size(int64_t group) const { return members(args_.graph.columns, group, args_.groups); }
  int64_t item(int64_t key) const { return id_at(args_.item_order, key * args_.groups + group_); }

  const SoftmaxLossArgs& args_;
  const Tables* tables_;
  const int64_t width_, padded_;
  const bool is_rounded_;
  int64_t group_;
  Keys keys_;
  float top_bias_;
  float *packed_, *bias_, *pairs_, *pushed_, *mass_, *units_, *queries_, *mean_, *tops_, *weights_;
};

// Workers take even shares of all groups' blocks, so only a share's first group can have begun in
// another's. They go backwards, which leaves that group's push in their memory, to be added last.
void sweep_groups(Context& context, const SoftmaxLossArgs& args, const Tables& tables) {
  const int64_t blocks = ceil_div(members(tables.present, 0, args.groups), kBlock);
  const int64_t tasks = smaller(args.groups, tables.present) * blocks;
  if (tasks == 0) return;
  const int64_t keys = members(args.graph.columns, 0, args.groups);
  const int workers = workers_for(context, tasks, 3.0 * tasks * kBlock * keys * args.width);
  const PerWorker<> memory(context, workers, Worker::floats(args));
  int64_t* unfinished = scratch<int64_t>(context, workers);
  for_shares(context, workers, tasks, [&](int64_t first, int64_t last, int index) {
    const FlushDenormals flush;
    Worker worker(args, tables, memory[index]);
    unfinished[index] = first % blocks ? first / blocks : -1;
    for (int64_t group = (last - 1) / blocks; group >= first / blocks; --group) {
      worker.load(group);
      const int64_t start = group * blocks;
      for (int64_t task = larger(first, start); task < smaller(last, start + blocks); ++task) {
        worker.take_block((task - start) * kBlock);
      }
      if (args.grad_items && group != unfinished[index]) worker.hand_in(group, false);
    }
  });
  for (int index = 0; args.grad_items && index < workers; ++index) {
    if (unfinished[index] >= 0)
      Worker(args, tables, memory[index]).hand_in(unfinished[index], true);
  }
}

// Adds the positives to the items' gradient, and takes it from their unit vectors back to them.
void finish_items(Context& context, const SoftmaxLossArgs& args, const Tables& tables) {
  const Csr graph = args.transposed;
  const int64_t width = args.width;
  if (tables.present < args.groups) {
    for_rows(context, graph.rows, width, [&](int64_t place) {
      if (place % args.groups < tables.present) return;
      clear(args.grad_items + id_at(args.item_order, place) * width, width);
      if (args.grad_bias) args.grad_bias[id_at(args.item_order, place)] = 0;
    });
  }
  auto finish = [&](int64_t first, int64_t last, int) {
    for (int64_t item = first; item < last; ++item) {
      through_norm(args.grad_items + item * width, args.items + item * width,
                   tables.item_inverse[item], width);
      if (!args.grad_bias) continue;
      double pulled = 0;
      for (int64_t edge = graph.offsets[item]; edge < graph.offsets[item + 1]; ++edge) {
        pulled += args.transposed_weight[edge] * tables.pulls[graph.cols[edge]];
      }
      args.grad_bias[item] -= pulled;
    }
  };
  for_rows(context, graph.edges, 1, [&](int64_t edge) {
    tables.edge_weights[edge] =
        args.transposed_weight[edge] * tables.scaled_pulls[graph.cols[edge]];
  });
  Gathered users(context, graph, width, args.bf16);
  users.hold(args.users, width);
  multiply(RowTasks::gathering(context, graph, width, width * kStreamCost),
           users.product(graph, tables.edge_weights, args.grad_items, true), finish);
}

}  // namespace

void run(Context& context, const SoftmaxLossArgs& args) {
  const Tables tables(context, args);
  sweep_groups(context, args, tables);
  if (args.grad_items) finish_items(context, args, tables);
  double sum = 0;
  for (int64_t user = 0; user < args.graph.rows; ++user) {
    if (tables.totals[user] != 0) sum += 1.0 * weight_of(args, user) * tables.losses[user];
  }
  *args.loss = sum * tables.inverse_weight;
  for (int64_t user = 0; args.grad_user_weight && user < args.graph.rows; ++user) {
    args.grad_user_weight[user] =
        tables.totals[user] != 0 ? (tables.losses[user] - *args.loss) * tables.inverse_weight : 0;
  }
}

}  // namespace disen::DISEN_BACKEND
