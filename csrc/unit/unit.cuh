// The part of row normalisation that other CUDA kernels build on.
#pragma once

#include "common/device.cuh"
#include "unit/unit.h"

namespace disen::gpu {

// Turns one row's gradient for its unit vector into the gradient for the row itself. Each lane
// reads and writes only every group.lanes-th column, from its own on.
__device__ inline void unit_backward_row(Group group, float* grad, const float* unit,
                                         float inverse_norm, int64_t width) {
  const float radial = group.dot(grad, unit, width);
  for (int64_t at = group.lane(); at < width; at += group.lanes) {
    grad[at] = (grad[at] - unit[at] * radial) * inverse_norm;
  }
}

}  // namespace disen::gpu
