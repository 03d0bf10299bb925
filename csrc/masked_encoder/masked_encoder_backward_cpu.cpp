// The encoder's backward pass: four gathers an edge and a layer, where separate ops take five.
//
// Every view has the next layer's gradient g, so one gather of g serves both masks; the selected
// rows add their own along their few edges. Then each kind of key is gathered for its gradient,
// and z's goes back through A. The maths is in masked_propagate.h. Three tables hold it all.
#include "intent_attention/intent_attention_cpu.h"
#include "masked_encoder/layer_cpu.h"
#include "unit/unit_cpu.h"

namespace disen::DISEN_BACKEND {
namespace {

class Gradients {
 public:
  Gradients(Context& context, const MaskedEncoderBackwardArgs& args)
      : context_(context),
        args_(args),
        model_(args.model),
        graph_(model_.graph.forward),
        width_(model_.width),
        view_(model_.rows.count * width_),
        tasks_(RowTasks::gathering(context, graph_, width_, width_ * kStreamCost)),
        span_(context, model_),
        gathered_(context, graph_, width_, model_.bf16),
        scale_((Both*)scratch<float>(context, 4 * graph_.rows)),
        offset_(scale_ + graph_.rows),
        both_ways_((Both*)scratch<float>(context, 2 * graph_.edges)),
        grad_coordinates_(span_.is_used() ? scratch<float>(context, graph_.rows * span_.width())
                                          : nullptr),
        place_(scratch<int32_t>(context, graph_.rows)) {}

  void run() {
    const int64_t table = graph_.rows * width_, prototypes = width_ * model_.intents;
    // The arriving dots are spent before the keys' gradients begin.
    float* grad_keys = scratch<float>(context_, larger(table, 2 * graph_.edges));
    float* odd = model_.layers > 1 ? scratch<float>(context_, table) : nullptr;
    float* summed = model_.is_share ? scratch<float>(context_, table) : nullptr;
    float* partial = scratch<float>(context_, prototypes);
    if (prototypes) clear(args_.grad_prototypes, 2 * prototypes);
    const float *views = merged_views(), *g = args_.grad;
    for (int64_t index = model_.layers - 1; index >= 0; --index) {
      const Layer layer(model_, args_.state, index);
      const float* own = views + index * kViews * view_;
      float* out = index % 2 ? odd : args_.grad_tables;
      if (summed) {  // every rank's edges need an item's whole gradient
        scale_row(summed, g, 1, table);
        sum_items(context_, model_, summed, width_);
      }
      spread(layer, g, summed ? summed : g, own + kMasked * view_, (Both*)grad_keys, out);
      join_directions(layer, (Both*)grad_keys);
      pull_keys(layer, kLocal, g, own, grad_keys);
      // A share has a table to spare, so it forms r's gradient while z's is summed.
      float* grad_r = summed ? summed : grad_keys;
      auto pull_intents = [&] {
        if (prototypes) pull_keys(layer, kIntent, g, own + view_, grad_r);
      };
      if (summed) sum_items(context_, model_, grad_keys, width_, pull_intents);
      gathered_.hold(grad_keys, width_);
      multiply(tasks_, gathered_.product(graph_, args_.transposed_weight, out, true));
      if (!summed) pull_intents();
      for (int side = 0; side < 2 && prototypes; ++side) {
        const int64_t start = side * model_.sizes[0] * width_;
        add_attention_gradient(
            context_, {model_.sizes[side], width_, model_.intents, layer.e[side],
                       model_.prototypes[side], nullptr, grad_r + start, out + start, partial});
        add_row(args_.grad_prototypes + side * prototypes, partial, 1, prototypes);
      }
      g = out;
    }
  }

 private:
  // Notes each selected node's first place, and returns the views' gradients summed there.
  const float* merged_views() {
    const int64_t views = model_.layers * kViews;
    __builtin_memset(place_, -1, graph_.rows * sizeof(int32_t));
    float* merged = nullptr;
    for (int64_t place = 0; place < model_.rows.count; ++place) {
      int32_t& first = place_[model_.rows.ids[place]];
      if (first < 0) {
        first = place;
        continue;
      }
      if (!merged) {
        merged = scratch<float>(context_, views * view_);
        scale_row(merged, args_.grad_views, 1, views * view_);
      }
      for (float* view = merged; view < merged + views * view_; view += view_) {
        add_row(view + first * width_, view + place * width_, 1, width_);
      }
    }
    return merged ? merged : args_.grad_views;
  }

  // Writes e's gradient as a term and as the masks' values, and for each edge h[col] . e[row].
  void spread(const Layer<const float>& layer, const float* g, const float* whole_g,
              const float* grad_masked, Both* arriving, float* out) {
    for_rows(context_, graph_.rows, 2,
             [&](int64_t row) { scale_[row] = scales_of(layer.mask_sum[row]); });
    auto add_own_terms = [&](int64_t first, int64_t last, int) {
      const int64_t start = first * width_;
      for_vectors((last - first) * width_, [&](int64_t column, auto part) {
        const int64_t at = start + column;
        part.store(out + at, part.load(out + at) + part.load(g + at) + part.load(args_.grad + at));
      });
    };
    gathered_.hold(whole_g, width_);
    gathered_.walk(graph_, [&](const auto walk, const float* table) {
      tasks_.sum(
          out, width_,
          [=, this, scale = scale_, mask = layer.mask](int64_t row, int64_t begin, int64_t end,
                                                       float* into) DISEN_LAMBDA {
            walk.sum_and_dots(
                begin, end, table,
                [=](int64_t edge, int64_t col) DISEN_LAMBDA {
                  return mask[edge][0] * scale[col][0] + mask[edge][1] * scale[col][1];
                },
                into, layer.input(row),
                [=](int64_t edge, int64_t col, float dot)
                    DISEN_LAMBDA { arriving[edge] = dot * scale[col]; });
            if (view_)
              spread_selected(begin, end, layer.input(row), mask, grad_masked, arriving, into);
          },
          add_own_terms);
    });
  }

  __attribute__((noinline)) void spread_selected(int64_t begin, int64_t end, const float* own,
                                                 const Both* mask, const float* grad_masked,
                                                 Both* arriving, float* into) const {
    int32_t edges[kTaskEdges];
    int64_t count = 0;
    for (int64_t edge = begin; edge < end; ++edge) {  // with no branch to mispredict
      edges[count] = edge;
      count += place_[graph_.cols[edge]] >= 0;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t edge = edges[i], col = graph_.cols[edge];
      const float* grad = grad_masked + place_[col] * width_;
      const Both weight = mask[edge] * scale_[col];
      Vec dots[2] = {};
      for_vectors(width_, [&, view = view_](int64_t at, auto part) {
        const Vec local = part.load(grad + at), intent = part.load(grad + view + at);
        part.store(into + at, part.load(into + at) + weight[0] * local + weight[1] * intent);
        dots[0] += part.load(own + at) * local;
        dots[1] += part.load(own + at) * intent;
      });
      arriving[edge] += Both{sum_lanes(dots[0]), sum_lanes(dots[1])} * scale_[col];
    }
  }

  // Adds each edge's dots to its twin's, and forms each row's t.
  void join_directions(const Layer<const float>& layer, const Both* arriving) {
    auto sum = [&](const auto& finish) {
      tasks_.sum((float*)offset_, 2,
                 [=, mask = layer.mask, twin = model_.graph.order, edges = graph_.edges,
                  both_ways = both_ways_](int64_t, int64_t begin, int64_t end, float* into)
                     DISEN_LAMBDA {
                       const int32_t* ahead = twin + smaller(kTwinsAhead, edges - end);
                       Both sum{};
                       for (int64_t edge = begin; edge < end; ++edge) {
                         __builtin_prefetch(arriving + ahead[edge]);
                         const Both leaving = arriving[twin[edge]];
                         both_ways[edge] = leaving + arriving[edge];
                         sum += mask[edge] * leaving;
                       }
                       *(Both*)into = sum;
                     },
                 finish);
    };
    sum_whole_rows(
        context_, model_, (float*)offset_, 2, sum, [&](int64_t first, int64_t last, int) {
          for (int64_t row = first; row < last; ++row) {
            const Both sum = layer.mask_sum[row], dots = offset_[row];
            offset_[row] = Both{mask_offset(sum[0], dots[0]), mask_offset(sum[1], dots[1])};
          }
        });
  }

  // Writes the gradient of z or r: as a term, as a view, and as its mask's keys.
  void pull_keys(const Layer<const float>& layer, int kind, const float* g, const float* grad_view,
                 float* out) {
    const MaskKeys keys(layer, kind, span_);
    const float* inverse = (const float*)layer.inverse_norm + kind;
    float* pulled = keys.are_coordinates ? grad_coordinates_ : out;
    auto finish = [&](int64_t first, int64_t last, int) {
      for (int64_t row = first; row < last; ++row) {
        float* to = out + row * width_;
        if (model_.masks[kind])
          through_norm(pulled + row * keys.width, keys[row], inverse[2 * row], keys.width);
        const bool holds_pull = model_.masks[kind] && !keys.are_coordinates;
        holds_pull ? add_row(to, g + row * width_, 1, width_)
                   : scale_row(to, g + row * width_, 1, width_);
        if (place_[row] >= 0) add_row(to, grad_view + place_[row] * width_, 1, width_);
      }
      if (keys.are_coordinates)
        span_.add_vectors(pulled + first * keys.width, last - first, out + first * width_);
    };
    if (!model_.masks[kind]) return for_shares(context_, tasks_.workers(), graph_.rows, finish);
    const float *mask = (const float*)layer.mask + kind, *offset = (const float*)offset_ + kind;
    const float* dots = (const float*)both_ways_ + kind;
    gathered_.hold(keys.rows, keys.width);
    gathered_.walk(graph_, [&](const auto walk, const float* table) {
      tasks_.sum(
          pulled, keys.width,
          [=](int64_t row, int64_t begin, int64_t end, float* into) DISEN_LAMBDA {
            auto weight = [=, mine = offset[2 * row]](int64_t edge, int64_t col) DISEN_LAMBDA {
              const float gradient = dots[2 * edge] - mine - offset[2 * col];
              return cosine_gradient(mask[2 * edge], gradient) * inverse[2 * col];
            };
            walk.sum(begin, end, table, weight, into);
          },
          finish);
    });
  }

  Context& context_;
  const MaskedEncoderBackwardArgs& args_;
  const EncoderModel& model_;
  const Csr graph_;
  const int64_t width_, view_;
  const RowTasks tasks_;
  const Span span_;
  Gathered gathered_;
  Both *const scale_, *const offset_, *const both_ways_;
  float* const grad_coordinates_;
  int32_t* const place_;  // of each node among the selected rows, or -1
};

}  // namespace

void run(Context& context, const MaskedEncoderBackwardArgs& args) {
  Gradients(context, args).run();
}

}  // namespace disen::DISEN_BACKEND
