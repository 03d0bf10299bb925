// loss[i] = -weight * sum_j walk[i][j] * log(sum_k prior[i][k] * p[k][i][j]),
// with p[k][i] = softmax_j(decoded[i][k] . target[j][k] / t), and the gradients of their sum.
//
// With the posterior r[k][i][j] = walk[i][j] * prior[i][k] * p[k][i][j] / (their sum over k) and
// R[k][i] = sum_j r[k][i][j], log_prior has the gradient -weight * R, and the logits have
// weight * (R * p - r).
#pragma once

#include "common/context.h"

namespace disen {

struct InterDomainArgs {
  int64_t rows, heads, width;
  float inverse_temperature, weight;
  const float* decoded;    // [rows, heads, width], unit vectors
  const float* target;     // likewise
  const float* log_prior;  // [rows, heads]
  const float* walk;       // [rows, rows]
  float* loss;             // [rows]
  float* grad_decoded;     // for the unit vectors; null for no gradients
  float* grad_log_prior;
  bool bf16;  // allows products of reduced precision
};

}  // namespace disen
