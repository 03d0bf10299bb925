// out = softmax(x @ prototypes) @ prototypes.T
#pragma once

#include "common/context.h"

namespace disen {

// A CPU's forward pass can keep its softmax, as [blocks, intents + 1, kKeptRows].
constexpr int kKeptRows = 48;

struct IntentAttentionArgs {
  int64_t rows, width, intents;
  const float* x;           // [rows, width]
  const float* prototypes;  // [width, intents]
  float* out;               // [rows, width]
  float* kept;              // or null
  bool bf16;                // allows products of reduced precision
};

struct IntentAttentionBackwardArgs {
  int64_t rows, width, intents;
  const float* x;
  const float* prototypes;
  const float* kept;
  const float* grad;
  float* grad_x;
  float* grad_prototypes;
  bool bf16;
};

}  // namespace disen
