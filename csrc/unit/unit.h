// unit(v) = v / |v|, with value and gradient 0 below a norm of 1e-12.
#pragma once

#include <math.h>

#include "common/context.h"

namespace disen {

struct UnitArgs {
  int64_t rows, width;
  const float* x;       // [rows, width]
  float* unit;          // [rows, width]
  float* inverse_norm;  // [rows]
};

// Turns a gradient for unit(x) into the gradient for x, in place.
struct UnitBackwardArgs {
  int64_t rows, width;
  const float* unit;
  const float* inverse_norm;
  float* grad;
  const int64_t* count = nullptr;  // for the CUDA kernel: rows from *count on are left alone
};

// A NaN fails the comparison, and so is kept.
DISEN_SHARED float inverse_norm(float sum_of_squares) {
  return sum_of_squares < 1e-24f ? 0.0f : 1.0f / sqrtf(sum_of_squares);
}

}  // namespace disen
