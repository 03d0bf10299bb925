// DCCF's encoder on a symmetric pattern. A layer takes e to e + z + r + h_z + h_r, where z = A e,
// r is the intent attention, and h_k = masked_propagate(k, e). The result sums layers 0 to L.
//
// On a rank's share of the users, a sum over an item's edges is only a part, so both passes pause
// to add the other ranks'. The items' h_z and h_r, and their gradients, are left as parts.
#pragma once

#include "common/csr.h"

namespace disen {

// The rows of a layer's views come in this order: the keys, and then what each one's mask gives.
constexpr int kLocal = 0, kIntent = 1, kMasked = 2, kViews = 4;

struct EncoderModel {
  Pattern graph;
  Selection rows;
  int64_t layers, width;
  int64_t intents;             // 0 leaves r out
  bool masks[2];               // by z and by r
  int64_t sizes[2];            // of the users, who come first, and of the items
  const float* tables[2];      // [size, width]
  const float* prototypes[2];  // [width, intents]
  bool bf16;                   // allows neighbours to be read in reduced precision
  bool is_share;               // whether other ranks have more users of these items
};

// What the backward pass needs. Without one, `slots` is 1 and each layer overwrites the last.
template <class Float>
struct EncoderState {
  int64_t slots;
  Float* inner;         // [layers - 1, nodes, width], the layers between the first and the last
  Float* keys;          // [slots, 2 or 1, nodes, width], z and r
  Float* mask;          // [slots, edges, 2]
  Float* inverse_norm;  // [slots, nodes, 2]
  Float* mask_sum;      // [slots, nodes, 2]
};

struct MaskedEncoderArgs {
  EncoderModel model;
  const float* weight;
  EncoderState<float> state;
  float* total;  // [nodes, width]
  float* views;  // [layers, kViews, rows.count, width], zero for a view that is left out
};

struct MaskedEncoderBackwardArgs {
  EncoderModel model;
  const float* transposed_weight;
  EncoderState<const float> state;
  const float* grad;
  const float* grad_views;
  float* grad_tables;      // [nodes, width]
  float* grad_prototypes;  // [2, width, intents]
};

}  // namespace disen
