// With s[u][j] = cos(users[u], items[j]) / t + bias[j] and a graph's weights a,
//
//   loss = mean over u of logsumexp_j s[u][j] - sum_i a[u][i] s[u][i] / sum_i a[u][i],
//
// and its gradients. A user is present if its weights do not sum to 0, and the mean is over those.
// The present users, and the items, are dealt to the groups like cards; j stays in u's group.
#pragma once

#include "common/csr.h"

namespace disen {

struct SoftmaxLossArgs {
  Csr graph, transposed;  // [users, items], and the reverse
  const float *weight, *transposed_weight;
  int64_t width, groups;                   // no more groups than items, unless there are none
  const int64_t *user_order, *item_order;  // the orders of dealing: permutations, or null
  float inverse_temperature;
  const float* users;        // [users, width]
  const float* items;        // [items, width]
  const float* user_weight;  // [users], or null for ones
  const float* bias;         // [items], or null
  float* loss;
  // All may be null. Otherwise the first two are not, and the others follow their inputs.
  float *grad_users, *grad_items, *grad_user_weight, *grad_bias;
  bool bf16;  // allows products of reduced precision
};

DISEN_SHARED int64_t id_at(const int64_t* order, int64_t place) {
  return order ? order[place] : place;
}

DISEN_SHARED float weight_of(const SoftmaxLossArgs& args, int64_t user) {
  return args.user_weight ? args.user_weight[user] : 1.0f;
}

}  // namespace disen
