// out[i] = sum_j m_ij x[j] / max(sum_j m_ij, 1e-6), with m_ij = max(0, (1 + u[i] . u[j]) / 2).
//
// Backward, with h[i] = grad[i] / max(sum_j m_ij, 1e-6): an edge's mask has the gradient
// h[i] . x[j] - t[i], where t[i] = h[i] . out[i], or 0 under the floor. Half of that goes to each
// end's u, unless the edge was clamped.
#pragma once

#include "common/context.h"
#include "common/csr.h"

namespace disen {

struct MaskedPropagateArgs {
  Csr graph;
  int64_t key_width, width;
  const float* unit_keys;  // [nodes, key_width]
  const float* x;          // [nodes, width]
  float* out;
  float* mask;      // [edges]
  float* mask_sum;  // [nodes]
};

struct MaskedPropagateBackwardArgs {
  Pattern graph;
  int64_t key_width, width;
  const float* unit_keys;
  const float* inverse_norm;
  const float* x;
  const float* mask;
  const float* mask_sum;
  const float* grad;
  float* grad_keys;  // for the keys themselves, not their units
  float* grad_x;
};

constexpr float kMaskSumFloor = 1e-6f;

// The comparisons below are written so that a NaN is kept.

DISEN_SHARED float mask_of(float cosine) {
  const float mask = 0.5f + 0.5f * cosine;
  return mask < 0.0f ? 0.0f : mask;
}

DISEN_SHARED float mask_scale(float mask_sum) {
  return 1.0f / (mask_sum < kMaskSumFloor ? kMaskSumFloor : mask_sum);
}

// t[i], from sum_j m_ij h[i] . x[j].
DISEN_SHARED float mask_offset(float mask_sum, float masked_dots) {
  return mask_sum < kMaskSumFloor ? 0.0f : masked_dots / mask_sum;
}

DISEN_SHARED float cosine_gradient(float mask, float mask_gradient) {
  return mask <= 0.0f ? 0.0f : 0.5f * mask_gradient;
}

}  // namespace disen
