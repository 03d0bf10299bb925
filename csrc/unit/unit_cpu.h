// unit() on one row, for kernels that fuse it.
#pragma once

#include "common/simd.h"
#include "unit/unit.h"

namespace disen::DISEN_BACKEND {

// Removes the radial part of a gradient for unit(x), and scales the rest by 1 / |x|.
DISEN_INLINE void unit_backward_row(float* grad, const float* unit, float inverse, int64_t width) {
  const float radial = dot(grad, unit, width);
  for_vectors(width, [&](int64_t at, auto part) {
    part.store(grad + at, (part.load(grad + at) - part.load(unit + at) * radial) * inverse);
  });
}

// The same from x itself.
DISEN_INLINE void through_norm(float* grad, const float* x, float inverse, int64_t width) {
  const float radial = dot(grad, x, width) * inverse;
  for_vectors(width, [&](int64_t at, auto part) {
    part.store(grad + at, (part.load(grad + at) - part.load(x + at) * inverse * radial) * inverse);
  });
}

}  // namespace disen::DISEN_BACKEND
