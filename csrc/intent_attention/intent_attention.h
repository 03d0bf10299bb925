// out = softmax(x @ prototypes) @ prototypes.T
#pragma once

#include "common/context.h"

namespace disen {

struct IntentAttentionArgs {
  int64_t rows, width, intents;
  const float* x;           // [rows, width]
  const float* prototypes;  // [width, intents]
  float* out;               // [rows, width]
};

struct IntentAttentionBackwardArgs {
  int64_t rows, width, intents;
  const float* x;
  const float* prototypes;
  const float* grad;
  float* grad_x;
  float* grad_prototypes;
};

}  // namespace disen
