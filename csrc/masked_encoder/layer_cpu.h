// One layer's part of the encoder's state, for both passes.
#pragma once

#include "common/bf16.h"
#include "common/edge_walk.h"
#include "masked_encoder/masked_encoder.h"
#include "masked_propagate/masked_propagate.h"
#include "propagate/propagate_cpu.h"

namespace disen::DISEN_BACKEND {

// A value for each mask, side by side, so that one random read serves both.
typedef float Both __attribute__((vector_size(8), aligned(4), may_alias));

// An edge's twin is the same edge in the other direction. Reading it is random, so look ahead.
constexpr int64_t kTwinsAhead = 32;

template <class Float>
struct Layer {
  Layer(const EncoderModel& model, const EncoderState<Float>& state, int64_t layer) {
    const int64_t nodes = model.graph.forward.rows, table = nodes * model.width;
    const int64_t slot = layer % state.slots;
    keys[kLocal] = state.keys + slot * (model.intents ? 2 : 1) * table;
    keys[kIntent] = model.intents ? keys[kLocal] + table : nullptr;
    mask = (Both*)state.mask + slot * model.graph.forward.edges;
    inverse_norm = (Both*)state.inverse_norm + slot * nodes;
    mask_sum = (Both*)state.mask_sum + slot * nodes;
    e[0] = layer ? state.inner + (layer - 1) * table : model.tables[0];
    e[1] = layer ? e[0] + model.sizes[0] * model.width : model.tables[1];
    users = model.sizes[0], width = model.width;
  }

  // A row of the layer's input.
  DISEN_INLINE const float* input(int64_t row) const {
    return row < users ? e[0] + row * width : e[1] + (row - users) * width;
  }

  const float* e[2];
  Float* keys[2];
  Both *mask, *inverse_norm, *mask_sum;
  int64_t users, width;
};

// Gathers from a table, or from a copy in bfloat16, which halves the traffic. Sums stay float32.
class Neighbours {
 public:
  Neighbours(Context& context, const EncoderModel& model)
      : context_(context), graph_(model.graph.forward), width_(model.width) {
    // The copy costs as much as some edges a row.
    const bool pays = width_ % 64 == 0 && graph_.edges >= kEdgesARow * graph_.rows;
    if (model.bf16 && pays) halves_ = scratch<float>(context, graph_.rows * width_ / 2);
  }

  bool are_halved() const { return halves_; }

  // body(walk, the table as that walk reads it)
  template <class Body>
  void of(const float* table, const Body& body) const {
    if (!halves_) return with_walk(graph_, width_, [&](const auto walk) { body(walk, table); });
    for_rows(context_, graph_.rows * width_ / (2 * kLanes), 2 * kLanes,
             [=, to = halves_](int64_t pair) {
               const float* low = table + 2 * pair * kLanes;
               store(to + pair * kLanes, pack_halves(load(low), load(low + kLanes)));
             });
    if constexpr (kStrip > 64) {
      if (width_ == 64) return body(EdgeWalk<4, true, true>(graph_, width_), halves_);
      if (width_ % kStrip) return body(EdgeWalk<4, false, true>(graph_, width_), halves_);
    }
    body(EdgeWalk<kStripVectors, false, true>(graph_, width_), halves_);
  }

  // out = A @ table, with RowTasks::sum's `finish`. With halves, the two may be one array.
  template <class Finish>
  void product(const RowTasks& tasks, const float* weight, const float* table, float* out,
               const Finish& finish) const {
    if (!halves_) return multiply(tasks, {graph_, 1, width_, weight, table, out}, finish);
    of(table, [&]<class Walk>(const Walk walk, const float* halves) {
      if constexpr (Walk::kReadsHalves) {
        auto piece = [=](int64_t, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
          walk.sum(begin, end, halves, [=](int64_t edge, int64_t) { return weight[edge]; }, into);
        };
        tasks.sum(out, width_, piece, finish);
      }
    });
  }

 private:
  static constexpr int64_t kEdgesARow = 16;

  Context& context_;
  const Csr graph_;
  const int64_t width_;
  float* halves_ = nullptr;
};

// Calls sum(finish), which fills `out` with sums over each row's edges and has finish(first, last,
// worker) see each row once. On a share, the items' rows wait for the other ranks' parts.
template <class Sum, class Finish>
void sum_whole_rows(Context& context, const EncoderModel& model, float* out, int64_t width,
                    const Sum& sum, const Finish& finish) {
  const int64_t items = model.is_share ? model.sizes[1] : 0;
  const int64_t whole = model.graph.forward.rows - items;
  sum([&](int64_t first, int64_t last, int worker) {
    if (first < whole) finish(first, smaller(last, whole), worker);
  });
  if (!items) return;
  context.sum_over_ranks(out + whole * width, items * width);
  for_rows(context, items, width, [&](int64_t item) { finish(whole + item, whole + item + 1, 0); });
}

DISEN_INLINE Both scales_of(Both mask_sum) {
  return Both{mask_scale(mask_sum[0]), mask_scale(mask_sum[1])};
}

}  // namespace disen::DISEN_BACKEND
