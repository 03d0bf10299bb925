// Kernels on a number for each edge and intent. Arrays are [edges, heads] or [rows, heads].
#pragma once

#include <math.h>

#include "common/csr.h"

namespace disen {

// out[row] = the sum of the row's values.
struct EdgeSumArgs {
  Csr graph;
  int64_t heads;
  const float* values;
  float* out;
};

// out[edge] = values[its row].
struct EdgeSpreadArgs {
  Csr graph;
  int64_t heads;
  const float* values;
  float* out;
};

// out = the softmax over each row's edges, or 0 where all of a row's scores are -inf. Given that
// result's `grad`, out is the scores' gradient instead.
struct EdgeSoftmaxArgs {
  Csr graph;
  int64_t heads;
  const float* scores;
  const float* grad;
  float* out;
};

// On a square graph, with p the softmax of each edge's logits over the heads:
// root = (each row's sum of p)^-1/2, and weights = root[row] * p * root[col].
struct RoutingArgs {
  Csr graph;
  int64_t heads;
  const float* logits;
  float *weights, *root;
};

struct RoutingBackwardArgs {
  Pattern graph;
  int64_t heads;
  const float *logits, *weights, *root, *grad;
  float* grad_logits;
};

constexpr float kLeastDegree = 1e-12f;  // below it, a root is 0

}  // namespace disen
