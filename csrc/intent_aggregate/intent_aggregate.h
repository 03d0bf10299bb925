// With m = A @ x: out[i][k] = leaky_relu((x[i] + m[i]) @ w1[k] + (x[i] * m[i]) @ w2[k]).
#pragma once

#include "common/context.h"
#include "common/csr.h"

namespace disen {

struct AggregateLayer {
  int64_t width, heads, head_width;
  float negative_slope;
  const float* w1;  // [heads, width, head_width]
  const float* w2;
};

// `positive` has a bit for each output that was not at or below 0 before the activation: output c
// of a row is bit c % 32 of its word c / 32.
DISEN_SHARED int64_t sign_words(int64_t outputs) { return ceil_div(outputs, 32); }

struct IntentAggregateArgs {
  Csr graph;  // square
  Selection rows;
  AggregateLayer layer;
  const float* weight;  // [edges]
  const float* x;       // [nodes, width]
  float* out;           // [rows.count, heads, head_width]
  float* message;       // [rows.count, width]: m
  uint32_t* positive;   // [rows.count, sign_words]
  bool bf16;            // allows products of reduced precision
};

struct IntentAggregateBackwardArgs {
  Pattern graph;
  Selection rows;
  AggregateLayer layer;
  const float* weight;
  const float* transposed_weight;
  const float* x;
  const float* message;
  const uint32_t* positive;
  const float* grad;
  float* grad_x;
  float* grad_w1;
  float* grad_w2;
  bool bf16;
};

}  // namespace disen
