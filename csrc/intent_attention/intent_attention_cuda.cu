// Intent attention as sums over (node, intent) pairs. The probabilities are computed again wherever
// they are needed, and never stored.
#include "common/pairs.cuh"
#include "intent_attention/intent_attention.h"

namespace disen::gpu {

Table prototype_rows(Context& context, const float* prototypes, int64_t width, int64_t intents) {
  float* rows = scratch<float>(context, intents * width);
  for_each(context, intents * width, [=] __device__(int64_t at) {
    rows[at] = prototypes[at % width * intents + at / width];
  });
  return {rows, intents, 1, width};
}

void run(Context& context, const IntentAttentionArgs& args) {
  const Table keys = prototype_rows(context, args.prototypes, args.width, args.intents);
  softmax(context, {args.x, args.rows, 1, args.width}, keys, kLog2E, false, args.out);
}

void run(Context& context, const IntentAttentionBackwardArgs& args) {
  const int64_t rows = args.rows, width = args.width, intents = args.intents;
  const Table keys = prototype_rows(context, args.prototypes, width, intents);
  const Table x{args.x, rows, 1, width}, grad{args.grad, rows, 1, width};
  const Softmax norm = softmax(context, x, keys, kLog2E, false, nullptr);
  // grad . out, from the very products that it is taken from below: a one-hot softmax then gives 0.
  float* along = scratch<float>(context, rows);
  mix(context, {rows, {nullptr, intents, 1, 0}, nullptr, along}, [=] __device__(Pairs pairs) {
    const Cells<> logits = pairs.scores(x, keys), pulls = pairs.scores(grad, keys);
    return pairs.map(rows, intents, [&](int64_t row, int64_t, int i, int j) {
      return norm.probability(row, logits.at[i][j]) * pulls.at[i][j];
    });
  });
  mix(context, {rows, keys, args.grad_x, nullptr}, [=] __device__(Pairs pairs) {
    const Cells<> logits = pairs.scores(x, keys), pulls = pairs.scores(grad, keys);
    return pairs.map(rows, intents, [&](int64_t row, int64_t, int i, int j) {
      return norm.probability(row, logits.at[i][j]) * (pulls.at[i][j] - along[row]);
    });
  });

  // A prototype is both a key and a value.
  float *as_key = scratch<float>(context, intents * width),
        *as_value = scratch<float>(context, intents * width);
  mix(context, {intents, x, as_key, nullptr}, [=] __device__(Pairs pairs) {
    const Cells<> logits = pairs.scores(keys, x), pulls = pairs.scores(keys, grad);
    return pairs.map(intents, rows, [&](int64_t, int64_t row, int i, int j) {
      return norm.probability(row, logits.at[i][j]) * (pulls.at[i][j] - along[row]);
    });
  });
  mix(context, {intents, grad, as_value, nullptr}, [=] __device__(Pairs pairs) {
    const Cells<> logits = pairs.scores(keys, x);
    return pairs.map(intents, rows, [&](int64_t, int64_t row, int i, int j) {
      return norm.probability(row, logits.at[i][j]);
    });
  });
  for_each(context, intents * width, [=] __device__(int64_t at) {
    args.grad_prototypes[at % width * intents + at / width] = as_key[at] + as_value[at];
  });
}

}  // namespace disen::gpu
