// A row's numbers lie together, so these kernels stream, a row at a time while it is in cache.
#include "edges/edges.h"

#include "common/row_sums.h"
#include "common/simd_math.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr auto kAdd = [](Vec a, Vec b) DISEN_LAMBDA { return a + b; };
constexpr auto kLarger = [](Vec a, Vec b) DISEN_LAMBDA { return at_least(a, b); };

DISEN_INLINE Ints lane_numbers() {
  Ints lanes{};
  DISEN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

DISEN_INLINE Vec permuted(Vec value, Ints picks) {
#ifdef __clang__
  Vec out;
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = value[picks[lane]];
  return out;
#else
  return __builtin_shuffle(value, picks);
#endif
}

// Combines the lanes whose numbers differ only in the bits from kFrom up to kTo.
template <int kFrom, int kTo, class Combine>
DISEN_INLINE Vec folded(Vec value, Combine combine) {
  if constexpr (kFrom >= kTo) {
    return value;
  } else {
    return folded<2 * kFrom, kTo>(combine(value, permuted(value, lane_numbers() ^ kFrom)), combine);
  }
}

// Lanes outside the part read as -inf.
template <class Part>
DISEN_INLINE Vec load_scores(Part part, const float* from) {
  return part.keep(splat(1)) != 0 ? part.load(from) : splat(-__builtin_inff());
}

DISEN_INLINE Vec exp(Vec x) { return exp2(x * kLog2E); }

// How [edges, heads] numbers fill vectors. If kHeads divides a vector, whole edges share one. With
// kHeads 0, any number of heads takes vectors of its own for each edge.
template <int kHeads>
struct Layout {
  int64_t actual_heads;

  DISEN_INLINE int64_t heads() const { return kHeads ? kHeads : actual_heads; }

  // body(at, part) for the vectors that hold the heads from `first` on, of edges [begin, end).
  template <class Body>
  DISEN_INLINE void down(int64_t begin, int64_t end, int64_t first, Body body) const {
    if constexpr (kHeads) {
      for_vectors((end - begin) * kHeads,
                  [&](int64_t at, auto part) DISEN_LAMBDA { body(begin * kHeads + at, part); });
    } else {
      const Prefix part(heads() - first);
      for (int64_t edge = begin; edge < end; ++edge) body(edge * heads() + first, part);
    }
  }

  // body(at, count) for runs of whole edges, which over_heads can reduce.
  template <class Body>
  DISEN_INLINE void across(int64_t begin, int64_t end, Body body) const {
    int64_t at = begin * heads();
    for (const int64_t step = kHeads ? kLanes : heads(); at + step <= end * heads(); at += step) {
      body(at, step);
    }
    if (kHeads && at < end * heads()) body(at, (end * heads() - at) % kLanes);
  }

  template <class Combine>
  DISEN_INLINE Vec over_edges(Vec value, Combine combine) const {
    return folded<kHeads ? kHeads : kLanes, kLanes>(value, combine);
  }
  template <class Combine>
  DISEN_INLINE Vec over_heads(Vec value, Combine combine) const {
    return folded<1, kHeads ? kHeads : kLanes>(value, combine);
  }

  // A row's own numbers, in the lanes of their heads.
  DISEN_INLINE Vec load_row(const float* table, int64_t row, int64_t first) const {
    const Vec own = Prefix(heads() - first).load(table + row * heads() + first);
    return kHeads ? permuted(own, lane_numbers() & (kHeads - 1)) : own;
  }
  DISEN_INLINE void store_row(float* table, int64_t row, int64_t first, Vec value) const {
    Prefix(heads() - first).store(table + row * heads() + first, value);
  }

  // The row's sum of value(at, part), which must be 0 outside the part.
  template <class Value>
  DISEN_INLINE Vec sum(int64_t begin, int64_t end, int64_t first, Value value) const {
    Vec total{};
    down(begin, end, first, [&](int64_t at, auto part) DISEN_LAMBDA { total += value(at, part); });
    return over_edges(total, kAdd);
  }

  // out = each edge's softmax over its heads.
  DISEN_INLINE void softmax(int64_t begin, int64_t end, const float* logits, float* out) const {
    across(begin, end, [&](int64_t start, int64_t count) DISEN_LAMBDA {
      const float* from = logits + start;
      float* to = out + start;
      Vec top = splat(kLowest), total{};
      for_vectors(
          count, [&](int64_t at, auto part) { top = at_least(top, load_scores(part, from + at)); });
      top = over_heads(top, kLarger);
      for_vectors(count,
                  [&](int64_t at, auto part) { total += exp(load_scores(part, from + at) - top); });
      const Vec inverse = 1.0f / over_heads(total, kAdd);
      for_vectors(count, [&](int64_t at, auto part) {
        part.store(to + at, exp(load_scores(part, from + at) - top) * inverse);
      });
    });
  }
};

template <int kHeads = kLanes, class Body>
void with_layout(int64_t heads, const Body& body) {
  if constexpr (kHeads > 0) {
    if (heads != kHeads) return with_layout<kHeads / 2>(heads, body);
  }
  body(Layout<kHeads>{heads});
}

// body(layout, row, begin, end) for each whole row.
template <class Body>
void for_graph_rows(Context& context, const Csr& graph, int64_t heads, const Body& body) {
  const RowTasks tasks(context, graph, 4 * heads * kStreamCost, heads * kStreamCost);
  with_layout(heads, [&](const auto layout) {
    tasks.visit(
        [=, offsets = graph.offsets](int64_t row, int64_t begin, int64_t, int64_t) DISEN_LAMBDA {
          if (begin == offsets[row]) body(layout, row, begin, offsets[row + 1]);
        },
        kNoFinish);
  });
}

// body(layout, row, begin, end, first) for each vector's worth of a row's heads.
template <class Body>
void for_strips(Context& context, const Csr& graph, int64_t heads, const Body& body) {
  for_graph_rows(context, graph, heads,
                 [=](auto layout, int64_t row, int64_t begin, int64_t end) DISEN_LAMBDA {
                   for (int64_t first = 0; first < layout.heads(); first += kLanes) {
                     body(layout, row, begin, end, first);
                   }
                 });
}

// to[head] = combine(to[head], a[head], b[head]). A known count makes it a few plain instructions.
template <class Combine>
DISEN_INLINE void update(int64_t heads, float* __restrict to, const float* __restrict a,
                         const float* __restrict b, Combine combine) {
#pragma GCC unroll 1
  for (int64_t head = 0; head < heads; ++head) to[head] = combine(to[head], a[head], b[head]);
}

}  // namespace

void run(Context& context, const EdgeSumArgs& args) {
  for_strips(context, args.graph, args.heads,
             [=](auto layout, int64_t row, int64_t begin, int64_t end, int64_t first) DISEN_LAMBDA {
               auto value = [&](int64_t at, auto part) { return part.load(args.values + at); };
               layout.store_row(args.out, row, first, layout.sum(begin, end, first, value));
             });
}

void run(Context& context, const EdgeSpreadArgs& args) {
  for_strips(context, args.graph, args.heads,
             [=](auto layout, int64_t row, int64_t begin, int64_t end, int64_t first) DISEN_LAMBDA {
               const Vec own = layout.load_row(args.values, row, first);
               layout.down(begin, end, first,
                           [&](int64_t at, auto part) { part.store(args.out + at, own); });
             });
}

void run(Context& context, const EdgeSoftmaxArgs& args) {
  for_strips(
      context, args.graph, args.heads,
      [=](auto layout, int64_t, int64_t begin, int64_t end, int64_t first) DISEN_LAMBDA {
        Vec top = splat(kLowest), pull{};
        layout.down(begin, end, first, [&](int64_t at, auto part) {
          top = at_least(top, load_scores(part, args.scores + at));
        });
        top = layout.over_edges(top, kLarger);
        auto term = [&](int64_t at, auto part)
                        DISEN_LAMBDA { return exp(load_scores(part, args.scores + at) - top); };
        const Vec total = layout.sum(begin, end, first, [&](int64_t at, auto part) DISEN_LAMBDA {
          const Vec value = term(at, part);
          if (args.grad) pull += value * part.load(args.grad + at);
          return value;
        });
        const Vec inverse = 1.0f / at_least(splat(1), total);
        if (args.grad) pull = layout.over_edges(pull, kAdd) * inverse;
        layout.down(begin, end, first, [&](int64_t at, auto part) DISEN_LAMBDA {
          const Vec share = term(at, part) * inverse;
          part.store(args.out + at, args.grad ? share * (part.load(args.grad + at) - pull) : share);
        });
      });
}

void run(Context& context, const RoutingArgs& args) {
  for_graph_rows(context, args.graph, args.heads,
                 [=](auto layout, int64_t row, int64_t begin, int64_t end) DISEN_LAMBDA {
                   layout.softmax(begin, end, args.logits, args.weights);
                   for (int64_t first = 0; first < layout.heads(); first += kLanes) {
                     const Vec degree = layout.sum(begin, end, first, [&](int64_t at, auto part) {
                       return part.load(args.weights + at);
                     });
                     layout.store_row(args.root, row, first,
                                      degree < kLeastDegree ? Vec{} : 1.0f / sqrt(degree));
                   }
                 });
  for_graph_rows(context, args.graph, args.heads,
                 [=](auto layout, int64_t row, int64_t begin, int64_t end) DISEN_LAMBDA {
                   const int64_t heads = layout.heads();
                   for (int64_t edge = begin; edge < end; ++edge) {
                     update(heads, args.weights + edge * heads, args.root + row * heads,
                            args.root + args.graph.cols[edge] * heads,
                            [](float p, float a, float b) { return p * a * b; });
                   }
                 });
}

// With q = grad * weights, a degree's gradient is -root^2 / 2 times q's sum over its row and
// column.
void run(Context& context, const RoutingBackwardArgs& args) {
  const Csr graph = args.graph.forward;
  const int64_t size = graph.rows * args.heads;
  // Each worker sums the columns of its own share of the edges, so more must not cost more.
  const int workers = workers_for(context, graph.edges / larger(graph.rows, 1),
                                  1.0 * graph.edges * args.heads * kStreamCost);
  const PerWorker<> columns(context, workers, size);
  if (size == 0) return;
  with_layout(args.heads, [&](const auto layout) {
    for_shares(context, workers, graph.edges, [&](int64_t begin, int64_t end, int worker) {
      const int64_t heads = layout.heads();
      float* sums = columns[worker];
      clear(sums, size);
      for (int64_t edge = begin; edge < end; ++edge) {
        update(heads, sums + graph.cols[edge] * heads, args.grad + edge * heads,
               args.weights + edge * heads,
               [](float sum, float a, float b) { return sum + a * b; });
      }
    });
  });
  float* pulls = scratch<float>(context, size);
  for_graph_rows(
      context, graph, args.heads,
      [=](auto layout, int64_t row, int64_t begin, int64_t end) DISEN_LAMBDA {
        auto q = [&](int64_t at, auto part) DISEN_LAMBDA {
          return part.load(args.grad + at) * part.load(args.weights + at);
        };
        Vec pull{};  // stays at hand when one vector holds all heads
        for (int64_t first = 0; first < layout.heads(); first += kLanes) {
          pull = layout.sum(begin, end, first, q);
          for (int worker = 0; worker < workers; ++worker) {
            pull += layout.load_row(columns[worker], row, first);
          }
          const Vec root = layout.load_row(args.root, row, first);
          pull *= -0.5f * root * root;
          if (layout.heads() > kLanes) layout.store_row(pulls, row, first, pull);
        }
        float* out = args.grad_logits;
        layout.softmax(begin, end, args.logits, out);
        layout.across(begin, end, [&](int64_t start, int64_t count) DISEN_LAMBDA {
          auto term = [&](int64_t at, auto part) DISEN_LAMBDA {
            const Vec own = layout.heads() > kLanes ? layout.load_row(pulls, row, at) : pull;
            return part.keep(q(start + at, part) + part.load(out + start + at) * own);
          };
          Vec total{};
          for_vectors(count, [&](int64_t at, auto part) { total += term(at, part); });
          total = layout.over_heads(total, kAdd);
          for_vectors(count, [&](int64_t at, auto part) {
            part.store(out + start + at, term(at, part) - part.load(out + start + at) * total);
          });
        });
      });
}

}  // namespace disen::DISEN_BACKEND
