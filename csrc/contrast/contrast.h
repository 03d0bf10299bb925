// The sweep under info_nce, logsumexp_scores and intra_domain_loss. For each anchor i and head k,
//
//   loss[i][k] = w[i] * (logsumexp_j(a[i][k] . n[j][k] / t) - a[i][k] . p[i][k] / t),
//
// with w[i] = weight * row_weight[i], and the gradients of the losses' sum.
#pragma once

#include <math.h>

#include "common/context.h"

namespace disen {

struct ContrastArgs {
  int64_t rows, negatives, heads, width;
  float inverse_temperature, weight;
  const float* row_weight;  // [rows], or null for ones
  const float* anchor;      // [rows, heads, width]
  const float* positive;    // [rows, heads, width], or null to leave out its term
  const float* negative;    // [negatives, heads, width], at least one
  float* loss;              // [rows, heads]
  // Each may be null. The last two need one head and grad_anchor. When the positives are the
  // negatives they may be one array, which then gets the sum.
  float* grad_anchor;
  float* grad_positive;
  float* grad_negative;
  bool bf16;             // allows products of reduced precision
  bool units = true;     // whether anchors and negatives are unit vectors
  bool paired = false;   // whether the negatives are the positives
  bool exclude = false;  // with `paired`, j skips i. A lone row then gets zeros
  // The rest is for the CUDA kernels, and needs one head. Only the first *count rows exist, also as
  // negatives if `paired`; the others get zeros. Null for every row.
  const int64_t* count = nullptr;
  bool mean = false;  // with a count, `weight` is to be divided by it
};

DISEN_SHARED float weight_of(const ContrastArgs& args, int64_t row) {
  return args.row_weight ? args.weight * args.row_weight[row] : args.weight;
}

// From the softmax's normaliser, total = sum_j exp((a . n[j] - top) / t), and from a . p.
DISEN_SHARED float contrast_loss(const ContrastArgs& args, int64_t row, float top, float total,
                                 float agreement) {
  return weight_of(args, row) * ((top - agreement) * args.inverse_temperature + logf(total));
}

}  // namespace disen
