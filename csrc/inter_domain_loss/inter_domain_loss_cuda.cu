// The inter-domain loss, with its mixture over intents in the log domain.
//
// Nothing the size of the pairs is stored, so each intent's block computes the mixture again: the
// gradient costs K + 3 tile products a pair and intent.
#include "common/pairs.cuh"
#include "inter_domain_loss/inter_domain_loss.h"

namespace disen::gpu {

struct Mixture {
  Table decoded, target;
  Softmax norm;
  const float* shift;  // [rows, heads]: log2(prior / total)

  // log2(prior * p) for one intent.
  __device__ Cells<> joint(Pairs pairs) const {
    const Cells<> cosines = pairs.scores(decoded, target);
    return pairs.map(decoded.count, target.count, [&](int64_t row, int64_t, int i, int j) {
      const int64_t at = row * decoded.heads + pairs.head;
      return norm.log2_weight(at, cosines.at[i][j]) + shift[at];
    });
  }

  // Their sum over the intents is total * 2^peak. Leaves the block's own intent in `own`.
  __device__ void sum(Pairs pairs, Cells<>& own, Cells<>& peak, Cells<>& total) const {
    peak.each([&](int i, int j) { peak.at[i][j] = kLowest, total.at[i][j] = 0; });
    for (int64_t turn = 1; turn <= decoded.heads; ++turn) {
      own = joint({(pairs.head + turn) % decoded.heads, pairs.first_query, pairs.first_key});
      own.each([&](int i, int j) {
        const float higher = fmaxf(peak.at[i][j], own.at[i][j]);
        total.at[i][j] =
            total.at[i][j] * exp2f(peak.at[i][j] - higher) + exp2f(own.at[i][j] - higher);
        peak.at[i][j] = higher;
      });
    }
  }
};

void run(Context& context, const InterDomainArgs& args) {
  const int64_t rows = args.rows, heads = args.heads, width = args.width;
  const Table decoded{args.decoded, rows, heads, width}, target{args.target, rows, heads, width};
  const Softmax norm =
      softmax(context, decoded, target, args.inverse_temperature * kLog2E, true, args.grad_decoded);
  float* shift = scratch<float>(context, rows * heads);
  for_each(context, rows * heads, [=] __device__(int64_t at) {
    shift[at] = args.log_prior[at] * kLog2E - log2f(norm.totals[at]);
  });
  const Mixture mixture{decoded, target, norm, shift};

  mix(context, {rows, {nullptr, rows, 1, 0}, nullptr, args.loss}, [=] __device__(Pairs pairs) {
    Cells<> own, peak, total;
    mixture.sum(pairs, own, peak, total);
    return pairs.map(rows, rows, [&](int64_t row, int64_t other, int i, int j) {
      return -args.weight * kLn2 * args.walk[row * rows + other] *
             (peak.at[i][j] + log2f(total.at[i][j]));
    });
  });
  if (!args.grad_decoded) return;

  float* pulled = scratch<float>(context, rows * heads * width);  // sum_j -weight * r * target
  mix(context, {rows, target, pulled, args.grad_log_prior}, [=] __device__(Pairs pairs) {
    Cells<> own, peak, total;
    mixture.sum(pairs, own, peak, total);
    return pairs.map(rows, rows, [&](int64_t row, int64_t other, int i, int j) {
      return -args.weight * args.walk[row * rows + other] * exp2f(own.at[i][j] - peak.at[i][j]) /
             total.at[i][j];
    });
  });
  for_each(context, rows * heads * width,
           [=] __device__(int64_t at) {  // grad_decoded holds the mean under p
             args.grad_decoded[at] =
                 (pulled[at] - args.grad_log_prior[at / width] * args.grad_decoded[at]) *
                 args.inverse_temperature;
           });
}

}  // namespace disen::gpu
