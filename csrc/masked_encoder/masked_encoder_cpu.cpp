// The encoder's forward pass: three gathers an edge and a layer, where separate ops take five.
//
// Memory sets the speed. A mask is the same in both directions, so half of the edges compute it.
// Both masks then weigh one gather of e, which ends in the layer's sum. h_z and h_r exist only at
// the selected rows, and the last layer only within the total.
#include "common/subgraph.h"
#include "intent_attention/intent_attention_cpu.h"
#include "masked_encoder/layer_cpu.h"
#include "unit/unit.h"

namespace disen::DISEN_BACKEND {
namespace {

// The edges of a piece that compute their own masks: those that lead towards the smaller side,
// whose keys stay longer in the cache.
struct OwnEdges {
  DISEN_INLINE OwnEdges(const int32_t* cols, bool to_users, int64_t row, int64_t begin, int64_t end)
      : first(begin), last(end) {
    const int64_t bound = row + to_users;
    int64_t cut = begin < end && cols[end - 1] < bound ? end : begin;
    while (cut < end && cols[cut] < bound) ++cut;
    (to_users ? last : first) = cut;
  }
  int64_t first, last;
};

class Encoder {
 public:
  Encoder(Context& context, const MaskedEncoderArgs& args)
      : context_(context),
        args_(args),
        model_(args.model),
        graph_(model_.graph.forward),
        width_(model_.width),
        to_users_(model_.sizes[0] <= model_.sizes[1]),
        tasks_(RowTasks::gathering(context, graph_, width_, width_ * kStreamCost)),
        span_(context, model_),
        inputs_(context, graph_, width_, model_.bf16),
        keys_(context, graph_, width_, model_.bf16),
        selected_(select_rows(context, graph_, model_.rows)) {}

  void run() {
    const int64_t table = graph_.rows * width_, last = model_.layers - 1;
    for (int64_t index = 0; index <= last; ++index) {
      const Layer layer(model_, args_.state, index);
      inputs_.hold(layer.e[0], model_.sizes[0], layer.e[1], width_);
      multiply(tasks_, inputs_.product(graph_, args_.weight, layer.keys[kLocal]));
      sum_items(context_, model_, layer.keys[kLocal], width_, [&] {
        attend(layer);
        if (model_.masks[kIntent]) form_own_masks(layer, kIntent);
      });
      if (model_.masks[kLocal]) form_own_masks(layer, kLocal);
      complete_masks(layer);
      add_up(layer, index, index == last ? args_.total : args_.state.inner + index * table);
      write_views(layer, args_.views + index * kViews * model_.rows.count * width_);
    }
  }

 private:
  void attend(const Layer<float>& layer) {
    for (int side = 0; side < 2 && model_.intents; ++side) {
      float* r = layer.keys[kIntent] + side * model_.sizes[0] * width_;
      DISEN_BACKEND::run(context_, IntentAttentionArgs{model_.sizes[side], width_, model_.intents,
                                                       layer.e[side], model_.prototypes[side], r});
    }
  }

  void form_own_masks(const Layer<float>& layer, int kind) {
    const MaskKeys keys(layer, kind, span_);
    float *mask = (float*)layer.mask + kind, *inverse = (float*)layer.inverse_norm + kind;
    keys_.hold(keys.rows, keys.width, [=](int64_t row) {
      inverse[2 * row] = inverse_norm(dot(keys[row], keys[row], keys.width));
    });
    keys_.walk(graph_, [&](const auto walk, const float* table) {
      tasks_.visit(
          [=, cols = graph_.cols, to_users = to_users_](int64_t row, int64_t begin, int64_t end,
                                                        int64_t) DISEN_LAMBDA {
            const OwnEdges own(cols, to_users, row, begin, end);
            if (own.first == own.last) return;
            const float mine = inverse[2 * row];
            walk.dots(own.first, own.last, table, keys[row],
                      [=](int64_t edge, int64_t col, float dot) DISEN_LAMBDA {
                        mask[2 * edge] = mask_of(dot * mine * inverse[2 * col]);
                      });
          },
          kNoFinish);
    });
  }

  // Gives the other edges their twins' masks, and sums each row's. A mask that is off is 0.
  void complete_masks(const Layer<float>& layer) {
    if (!model_.masks[kLocal] || !model_.masks[kIntent]) {
      for_rows(context_, graph_.edges, 2,
               [=, off = int{model_.masks[kLocal]}](int64_t edge) { layer.mask[edge][off] = 0; });
    }
    tasks_.sum((float*)layer.mask_sum, 2,
               [mask = layer.mask, graph = graph_, to_users = to_users_, twin = model_.graph.order](
                   int64_t row, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
                 const OwnEdges own(graph.cols, to_users, row, begin, end);
                 const int32_t* ahead = twin + smaller(kTwinsAhead, graph.edges - end);
                 Both sum{};
                 for (int64_t edge = own.first; edge < own.last; ++edge) sum += mask[edge];
                 const int64_t stop = to_users ? end : own.first;
                 for (int64_t edge = to_users ? own.last : begin; edge < stop; ++edge) {
                   __builtin_prefetch(mask + ahead[edge]);
                   sum += mask[edge] = mask[twin[edge]];
                 }
                 *(Both*)into = sum;
               },
               kNoFinish);
    sum_items(context_, model_, (float*)layer.mask_sum, 2);
  }

  void add_up(const Layer<float>& layer, int64_t index, float* out) {
    const bool is_last = index == model_.layers - 1;
    const Layer first(model_, args_.state, 0);
    auto add_own_terms = [&](int64_t from, int64_t to, int) {
      const float *z = layer.keys[kLocal], *r = layer.keys[kIntent];
      const float times = is_last ? 2 : 1;  // e is in the total and in the last layer
      for (int64_t row = from; row < to; ++row) {
        const int64_t start = row * width_;
        const float* e = layer.input(row);
        for_vectors(width_, [&](int64_t column, auto part) {
          const int64_t at = start + column;
          Vec sum = part.load(out + at) + part.load(z + at) + times * part.load(e + column);
          if (r) sum += part.load(r + at);
          if (is_last && index) sum += part.load(first.input(row) + column);
          for (int64_t earlier = 1; is_last && earlier < index; ++earlier) {
            sum += part.load(args_.state.inner + (earlier - 1) * graph_.rows * width_ + at);
          }
          part.store(out + at, sum);
        });
      }
    };
    auto sum = [&](const auto& finish) {
      inputs_.walk(graph_, [&](const auto walk, const float* table) {
        tasks_.sum(
            out, width_,
            [=, mask = layer.mask, mask_sum = layer.mask_sum](
                int64_t row, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
              const Both scale = scales_of(mask_sum[row]);
              auto weight = [=](int64_t edge, int64_t) DISEN_LAMBDA {
                return mask[edge][0] * scale[0] + mask[edge][1] * scale[1];
              };
              walk.sum(begin, end, table, weight, into);
            },
            finish);
      });
    };
    sum_whole_rows(context_, model_, out, width_, sum, add_own_terms);
  }

  void write_views(const Layer<float>& layer, float* views) {
    const Selection rows = model_.rows;
    const Csr& part = selected_.csr;
    const int64_t view = rows.count * width_;
    if (!view) return;
    float* weight = scratch<float>(context_, part.edges);
    for (int kind = 0; kind < 2; ++kind) {
      float *keys = views + kind * view, *masked = keys + kMasked * view;
      if (!layer.keys[kind]) clear(keys, view);
      if (!model_.masks[kind]) clear(masked, view);
      if (!layer.keys[kind]) continue;
      for_rows(context_, rows.count, width_, [&](int64_t place) {
        const int64_t row = rows.ids[place];
        scale_row(keys + place * width_, layer.keys[kind] + row * width_, 1, width_);
        const float scale = mask_scale(layer.mask_sum[row][kind]);
        for (int64_t edge = part.offsets[place]; edge < part.offsets[place + 1]; ++edge) {
          weight[edge] = layer.mask[selected_.source[edge]][kind] * scale;
        }
      });
      if (!model_.masks[kind]) continue;
      multiply(RowTasks(context_, part, width_ * kStreamCost),
               inputs_.product(part, weight, masked));
    }
  }

  Context& context_;
  const MaskedEncoderArgs& args_;
  const EncoderModel& model_;
  const Csr graph_;
  const int64_t width_;
  const bool to_users_;
  const RowTasks tasks_;
  const Span span_;
  Gathered inputs_, keys_;
  const Subgraph selected_;
};

}  // namespace

void run(Context& context, const MaskedEncoderArgs& args) { Encoder(context, args).run(); }

}  // namespace disen::DISEN_BACKEND
