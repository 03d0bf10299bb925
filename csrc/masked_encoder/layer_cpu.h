// One layer's part of the encoder's state, for both passes.
#pragma once

#include "common/edge_walk.h"
#include "masked_encoder/masked_encoder.h"
#include "masked_propagate/masked_propagate.h"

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

DISEN_INLINE Both scales_of(Both mask_sum) {
  return Both{mask_scale(mask_sum[0]), mask_scale(mask_sum[1])};
}

}  // namespace disen::DISEN_BACKEND
