// DisCo's walk. For each head, R[i][j] = exp(-distance(z[i], z[j]) / t), P is R with its rows
// normalised, and T = alpha I + (1 - alpha) P^steps.
#pragma once

#include "common/context.h"

namespace disen {

struct Walk {
  int64_t rows, heads, width, steps;  // steps is at least 1
  float inverse_temperature, alpha;
  bool squared;    // the distance is squared
  const float* z;  // [rows, heads, width]
};

// base^steps by squaring. multiply(a, b, out) returns out, which is each of `spare` in turn. For a
// power of two, the second of those may be the base itself, and for 1 neither is used.
template <class Matrix, class Multiply>
static inline Matrix matrix_power(Matrix base, int64_t steps, const Matrix (&spare)[2],
                                  Multiply multiply) {
  Matrix result = base;
  for (int bit = 62 - __builtin_clzll(steps), turn = 0; bit >= 0; --bit) {
    result = multiply(result, result, spare[turn++ % 2]);
    if (steps >> bit & 1) result = multiply(result, base, spare[turn++ % 2]);
  }
  return result;
}

DISEN_SHARED bool is_power_of_two(int64_t steps) { return (steps & (steps - 1)) == 0; }

struct AffinityWalkArgs {
  Walk walk;
  float* out;  // [heads, rows, rows]: T
};

// T @ z through thin products, with no matrix power. Here z must be unit vectors.
struct WalkMeanArgs {
  Walk walk;
  float* out;  // [rows, heads, width]
};

}  // namespace disen
