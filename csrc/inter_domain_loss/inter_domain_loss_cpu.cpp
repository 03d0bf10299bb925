// The inter-domain loss and its gradients in one sweep, a panel of users across the vector lanes.
//
// A pair and intent costs two tile products and one exp. At temperatures where the mixture over
// intents could underflow, each pair is shifted by its own maximum, at the cost of a second exp.
#include "common/softmax.h"
#include "inter_domain_loss/inter_domain_loss.h"

namespace disen::DISEN_BACKEND {
namespace {

// One panel of users. Every array is kPanel lanes wide.
class Block {
 public:
  static int64_t size(const InterDomainArgs& args) {
    const int64_t matrices = is_sharp(args) ? 2 : 1;
    return (matrices * args.heads * (args.rows + 1) + args.rows + args.width + 4 * args.heads) *
           kPanel;
  }

  Block(const InterDomainArgs& args, HeadKeys targets, float* memory)
      : args_(args),
        targets_(targets),
        scale_(args.inverse_temperature * kLog2E),
        head_stride_((args.rows + 1) * kPanel) {
    auto take = [&](int64_t rows) { return (memory += rows * kPanel) - rows * kPanel; };
    joint_ = take(args.heads * (args.rows + 1));
    weights_ = is_sharp(args) ? take(args.heads * (args.rows + 1)) : joint_;
    walk_ = take(args.rows);
    lanes_ = take(args.width);
    top_ = take(args.heads), total_ = take(args.heads);
    factor_ = take(args.heads), posterior_ = take(args.heads);
  }

  void run(int64_t first, int64_t count) const {
    const int64_t heads = args_.heads, width = args_.width, stride = heads * width;
    clear(total_, heads * kPanel);
    for (int64_t head = 0; head < heads; ++head) {
      to_lanes(args_.decoded + first * stride + head * width, stride, count, width, lanes_, kPanel);
      float *joint = joint_ + head * head_stride_, *weights = weights_ + head * head_stride_;
      float *top = top_ + head * kPanel, *total = total_ + head * kPanel;
      if (is_sharp(args_)) {
        for (int lane = 0; lane < kPanel; ++lane) top[lane] = kLowest;
        score_panel<kPanel>(targets_[head], lanes_, joint, top);
        exponentiate_panel<kPanel>(args_.rows, joint, top, scale_, weights, total);
      } else {
        scale_row(lanes_, lanes_, scale_, width * kPanel);
        bounded_panel<kPanel>(targets_[head], lanes_, weights, total);
      }
    }
    to_lanes(args_.log_prior + first * heads, heads, count, heads, factor_, kPanel);
    to_lanes(args_.walk + first * args_.rows, args_.rows, count, args_.rows, walk_, kPanel);
    alignas(64) float loss[kPanel];
    mix(loss);
    scale_row(args_.loss + first, loss, -args_.weight * kLn2, count);
    if (!args_.grad_decoded) return;

    for (int64_t head = 0; head < heads; ++head) {
      pull(head);
      transpose(lanes_, kPanel, width, count, args_.grad_decoded + first * stride + head * width,
                stride);
    }
    transpose(posterior_, kPanel, heads, count, args_.grad_log_prior + first * heads, heads);
  }

 private:
  static bool is_sharp(const InterDomainArgs& args) {
    return args.inverse_temperature * kLog2E > kLargestBoundedScale;
  }

  // Rewrites one pair's cosines as joint probabilities over their maximum, and returns its log2.
  DISEN_INLINE Vec shift_pair(int64_t pair, int lane) const {
    Vec peak = splat(kLowest);
    for (int64_t head = 0; head < args_.heads; ++head) {
      float* joint = joint_ + head * head_stride_ + pair;
      const int64_t stat = head * kPanel + lane;
      store(joint, (load(joint) - load(top_ + stat)) * scale_ + load(posterior_ + stat));
      peak = at_least(peak, load(joint));
    }
    for (int64_t head = 0; head < args_.heads; ++head) {
      float* joint = joint_ + head * head_stride_ + pair;
      store(joint, exp2(load(joint) - peak));
    }
    return peak;
  }

  // Writes sum_j walk * log2(mixture) for each user. Afterwards r = factor * joint * walk.
  void mix(float* likelihood) const {
    const bool sharp = is_sharp(args_);
    Panel best, sum = {};
    for (int v = 0; v < kPanelVectors; ++v) {
      const int lane = v * kLanes;
      // posterior_ holds log2(prior / total) for now, less its maximum over the intents.
      best[v] = splat(kLowest);
      for (int64_t stat = lane; stat < args_.heads * kPanel; stat += kPanel) {
        store(posterior_ + stat, load(factor_ + stat) * kLog2E - log2(load(total_ + stat)));
        best[v] = at_least(best[v], load(posterior_ + stat));
      }
      for (int64_t stat = lane; stat < args_.heads * kPanel; stat += kPanel) {
        store(posterior_ + stat, load(posterior_ + stat) - best[v]);
        store(factor_ + stat, sharp ? splat(1) : exp2(load(posterior_ + stat)));
      }
    }
    for (int64_t j = 0; j < args_.rows; ++j) {
      const int64_t pair = j * kPanel;
      Panel shift, mixture = {};
      DISEN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        shift[v] = sharp ? best[v] + shift_pair(pair + v * kLanes, v * kLanes) : best[v];
      }
      for (int64_t head = 0; head < args_.heads; ++head) {
        DISEN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          mixture[v] += load(factor_ + head * kPanel + v * kLanes) *
                        load(joint_ + head * head_stride_ + pair + v * kLanes);
        }
      }
      DISEN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        float* walk = walk_ + pair + v * kLanes;
        sum[v] += load(walk) * (log2(mixture[v]) + shift[v]);
        store(walk, load(walk) / mixture[v]);
      }
    }
    for (int v = 0; v < kPanelVectors; ++v) store(likelihood + v * kLanes, sum[v]);
  }

  // One intent's gradients for each user: the prior's to posterior_, the decoded vectors' to
  // lanes_.
  void pull(int64_t head) const {
    const float *joint = joint_ + head * head_stride_, *walk = walk_;
    const float* weights = weights_ + head * head_stride_;
    Panel own = {}, pairs;
    for (int64_t j = 0; j < args_.rows * kPanel; j += kPanel) {
      DISEN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        own[v] += load(joint + j + v * kLanes) * load(walk + j + v * kLanes);
      }
    }
    alignas(64) float ones[kPanel], grad_logits[kKeyChunk * kPanel];
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t stat = head * kPanel + v * kLanes;
      const Vec factor = load(factor_ + stat) * args_.weight;
      store(posterior_ + stat, -own[v] * factor);
      pairs[v] = factor * args_.inverse_temperature;
      own[v] *= pairs[v] / load(total_ + stat);
      store(ones + v * kLanes, splat(1));
    }
    for (int64_t first = 0; first < args_.rows; first += kKeyChunk) {
      const Keys chunk = targets_[head].slice(first, kKeyChunk);
      for (int64_t j = 0; j < chunk.count * kPanel; j += kPanel) {
        DISEN_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const int64_t at = first * kPanel + j + v * kLanes;
          store(grad_logits + j + v * kLanes,
                own[v] * load(weights + at) - pairs[v] * (load(joint + at) * load(walk + at)));
        }
      }
      mix_panel<kPanel>(chunk, grad_logits, first ? ones : nullptr, lanes_);
    }
  }

  const InterDomainArgs args_;
  const HeadKeys targets_;
  const float scale_;
  const int64_t head_stride_;  // with a spare row, so that the intents fall in different cache sets
  float *joint_, *weights_;    // [heads, rows]; one array unless the temperature is sharp
  float* walk_;                // [rows]
  float* lanes_;               // [width]
  float *top_, *total_, *factor_, *posterior_;  // [heads]
};

}  // namespace

void run(Context& context, const InterDomainArgs& args) {
  const int64_t panels = ceil_div(args.rows, kPanel);
  const int workers =
      workers_for(context, panels, 2.0 * args.rows * args.rows * args.heads * args.width);
  const PerWorker<> memory(context, workers, Block::size(args));
  const HeadKeys targets(context, args.target, args.rows, args.heads, args.width);
  for_tasks(context, workers, panels, [&](int64_t panel, int worker) {
    const FlushDenormals flush;
    const Block block(args, targets, memory[worker]);
    block.run(panel * kPanel, smaller(kPanel, args.rows - panel * kPanel));
  });
}

}  // namespace disen::DISEN_BACKEND
