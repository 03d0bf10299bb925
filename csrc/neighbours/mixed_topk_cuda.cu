// The best items by a model's scores plus a sparse walk's, for a batch of users at a time.
//
// Memory sets the speed: a batch's scores are written out. A warp sums each user's walk into its
// row, tensor cores add the model's scores, the boosts and exclusions follow, and then the best of
// each row are selected, with no sort.
#include "common/reduce.cuh"
#include "neighbours/terms.cuh"
#include "topk/scaled.cuh"
#include "topk/select.cuh"

namespace disen::gpu {

// A batch's scores [users, stride], in whole tiles.
struct Batch {
  float* scores;
  int64_t stride;
  float* inverse_lengths;  // [users], of the walks
};

// Checks the ids, and returns the inverse of the order, if there is one.
const int64_t* checked_places(Context& context, const MixedTopkArgs& args) {
  int64_t* places = args.order ? scratch<int64_t>(context, args.items) : nullptr;
  for_each(context, larger(args.count, places ? args.items : 0), [=] __device__(int64_t at) {
    if (at < args.count && args.known_users >= 0) {
      assert(args.users[at] >= 0 && args.users[at] < args.known_users && "disen_ops: no such user");
    }
    if (at < args.count && args.exclude.offsets) {
      assert(args.exclude_rows[at] < args.exclude.rows && "disen_ops: no such excluded row");
    }
    if (places && at < args.items) {
      assert(args.order[at] >= 0 && args.order[at] < args.items && "disen_ops: no such item");
      places[args.order[at]] = at;
    }
  });
  return places;
}

void sum_walks(Context& context, const MixedTopkArgs& args, const Batch& batch) {
  fill(context, batch.scores, args.count * batch.stride, 0);
  for_warps(context, args.count, [=] __device__(int64_t at) {
    const SparseProduct walk{args.history, args.neighbours, nullptr};
    float* sums = batch.scores + at * batch.stride;
    walk.add(args.users[at], sums);
    // Each term times its column's sum adds up to the squares, with no pass over all the items.
    float squares = 0, lost = 0;
    walk.each(args.users[at], [&](const Terms& terms) {
      const auto found = terms.read(sums);
      float part = -lost;  // Kahan's sum, for a long history
      unrolled<Terms::kCount>([&](int i) { part += terms.values[i] * found.at[i]; });
      const float next = squares + part;
      lost = (next - squares) - part, squares = next;
    });
    squares = Group{kWarp}.sum(squares);
    if (lane() == 0) batch.inverse_lengths[at] = inverse_length(squares);
  });
}

// Turns the walks' sums into scores, with the model's and the bias.
void add_model(Context& context, const MixedTopkArgs& args, const Scaled<Left>& queries,
               const Scaled<Right>& items, const Batch& batch) {
  const int64_t tiles = ceil_div(args.count, kTile);
  for_warps(context, tiles * (batch.stride / kTile), [=] __device__(unsigned index) {
    const int64_t tile = next_index(index, tiles), top = tile * kTile,
                  left = int64_t{index} * kTile;
    const Output out{batch.scores, args.count, batch.stride, batch.stride};
    Tile scores = product<true>(queries.factors + tile * queries.chunks,
                                items.factors + int64_t{index} * items.chunks, items.chunks);
    const PerColumn down(items.downs + left);
    unrolled<4>([&](int i) {
      const int64_t row = top + Tile::row(i);
      if (row >= args.count) return;
      const float scale = args.width ? args.query_scale[args.users[row]] : 0.0f;
      const float own_down = queries.downs[row] * kUp;
      unrolled<8>([&](int j) {
        const int64_t item = left + Tile::column(j);
        const float model = scores.at[i][j] * own_down * (down[j] * kUp) * scale;
        scores.at[i][j] = item < args.items ? model + args.bias[item] : -INFINITY;
      });
    });
    if (args.history.offsets) {  // in a pass of its own, so that all fits in the registers
      const Tile sums = out.read(top, left);
      unrolled<4>([&](int i) {
        const int64_t row = top + Tile::row(i);
        if (row >= args.count) return;
        const float inverse = batch.inverse_lengths[row];
        unrolled<8>([&](int j) {
          const float share = sums.at[i][j] * inverse;
          if (left + Tile::column(j) >= args.items) return;
          scores.at[i][j] += args.walk_weight * (args.root ? sqrtf(share) : share);
        });
      });
    }
    out.write(scores, top, left);
  });
}

void boost_and_exclude(Context& context, const MixedTopkArgs& args, const Batch& batch) {
  for_warps(context, args.count, [=] __device__(int64_t at) {
    float* scores = batch.scores + at * batch.stride;
    const Entries boosted = entries_of(args.boosts, args.users[at]);
#pragma unroll 1
    for (int64_t entry = boosted.begin + lane(); entry < boosted.end; entry += kWarp) {
      scores[args.boosts.cols[entry]] += weight_at(args.boosts, entry);
    }
    __syncwarp(kAllLanes);
    const Entries excluded = entries_of(args.exclude, args.exclude_rows[at]);
#pragma unroll 1
    for (int64_t entry = excluded.begin + lane(); entry < excluded.end; entry += kWarp) {
      const int64_t place = args.exclude.cols[entry];
      scores[args.order ? args.order[place] : place] = -INFINITY;
    }
  });
}

void run(Context& context, const MixedTopkArgs& args) {
  constexpr int64_t kMostScores = 1 << 26;
  const int64_t width = args.width, kept = larger(1, smaller(args.k, args.items));
  const int64_t stride = round_up(args.items, kTile);
  const int64_t size = smaller(args.count, round_up(kMostScores / (stride + 1) + 1, kTile));
  const int64_t* places = checked_places(context, args);
  const Scaled<Left> queries(context, size, width);
  const Scaled<Right> items(context, args.items, width);
  lay_out(context, {args.item, args.items, width, width}, items);
  const Batch batch{scratch<float>(context, size * stride), stride, scratch<float>(context, size)};
  const Selector best_items(context, size, stride, kept);
  for (int64_t first = 0; first < args.count; first += size) {
    MixedTopkArgs part = args;
    part.count = smaller(size, args.count - first);
    part.users += first, part.exclude_rows += first;
    if (args.history.offsets) sum_walks(context, part, batch);
    lay_out(context, {args.query, part.count, width, width, part.users}, queries);
    add_model(context, part, queries, items, batch);
    boost_and_exclude(context, part, batch);
    const Rank* best = best_items(part.count, {nullptr, nullptr, stride, batch.scores, places});
    write_places(context, best, part.count, kept, args.k, args.scores + first * args.k,
                 args.places + first * args.k);
  }
}

}  // namespace disen::gpu
