// One layer's part of the encoder's state, for both passes.
#pragma once

#include "masked_encoder/span_cpu.h"
#include "masked_propagate/masked_propagate.h"
#include "propagate/gathered_cpu.h"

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

// The rows whose cosines make a mask.
struct MaskKeys {
  template <class Float>
  MaskKeys(const Layer<Float>& layer, int kind, const Span& span)
      : are_coordinates(kind == kIntent && span.is_used()),
        width(are_coordinates ? span.width() : layer.width),
        rows(are_coordinates ? span.coordinates(layer.keys[kind]) : layer.keys[kind]) {}

  DISEN_INLINE const float* operator[](int64_t row) const { return rows + row * width; }

  const bool are_coordinates;
  const int64_t width;
  const float* const rows;
};

// On a share, adds the other ranks' parts to the items' rows of a table. The sum travels while
// meanwhile() works, which must not touch those rows.
template <class Work>
void sum_items(Context& context, const EncoderModel& model, float* table, int64_t width,
               const Work& meanwhile) {
  if (!model.is_share) return meanwhile();
  context.start_sum(table + model.sizes[0] * width, model.sizes[1] * width);
  try {
    meanwhile();
  } catch (...) {  // the table is about to be freed
    context.await_sums();
    throw;
  }
  context.await_sums();
}

inline void sum_items(Context& context, const EncoderModel& model, float* table, int64_t width) {
  sum_items(context, model, table, width, [] {});
}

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
  sum_items(context, model, out, width);
  for_rows(context, items, width, [&](int64_t item) { finish(whole + item, whole + item + 1, 0); });
}

DISEN_INLINE Both scales_of(Both mask_sum) {
  return Both{mask_scale(mask_sum[0]), mask_scale(mask_sum[1])};
}

}  // namespace disen::DISEN_BACKEND
