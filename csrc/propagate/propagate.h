// out[i][k] = sum over the edges e of row i of weight[e][k] * x[col[e]][k].
#pragma once

#include "common/context.h"
#include "common/csr.h"

namespace disen {

struct PropagateArgs {
  Csr graph;
  Selection rows;
  int64_t heads, width;
  const float* weight;  // [edges, heads]
  const float* x;       // [columns, heads, width]
  float* out;           // [rows.count, heads, width]
};

struct PropagateBackwardArgs {
  Pattern graph;
  Selection rows;
  int64_t heads, width;
  const float* weight;             // [edges, heads]
  const float* transposed_weight;  // weight in the transpose's order, if at hand
  const float* x;                  // read only for grad_weight
  const float* grad;               // [rows.count, heads, width]
  float* grad_x;                   // like x, or null
  float* grad_weight;              // like weight, or null
};

}  // namespace disen
