// Top-k inner products, with no score matrix.
//
// The k best items lie in the k runs of neighbouring items that have the best maxima. Tensor cores
// find each run's maximum, in a loop that never waits for a selection. Only the items of a query's
// best runs are then scored again, in plain float32, and ranked.
#include "topk/scaled.cuh"
#include "topk/select.cuh"

namespace disen::gpu {

// Walks up a query's excluded items.
struct Exclusions {
  const int32_t *next = nullptr, *end = nullptr;

  __device__ Exclusions(const TopkArgs& args, int64_t query, int64_t first_item) {
    if (!args.exclude.offsets || query >= args.queries) return;
    next = args.exclude.cols + args.exclude.offsets[query];
    end = args.exclude.cols + args.exclude.offsets[query + 1];
    for (const int32_t* high = end; next < high;) {
      const int32_t* middle = next + (high - next) / 2;
      *middle < first_item ? next = middle + 1 : high = middle;
    }
  }

  // A bit for each of the next `count` items, which start at `first`.
  __device__ uint32_t take(int64_t first, int count) {
    uint32_t bits = 0;
#pragma unroll 1
    for (; next < end && *next < first + count; ++next) bits |= 1u << (*next - first);
    return bits;
  }
};

__device__ inline uint32_t upper_half(float score) { return rank_of(score, 0) >> 32; }

// Each lane's best among each of its runs of four items, as the upper half of a rank; 0 for none.
struct Maxima {
  uint32_t at[8];

  // `absent` has a bit for each item that does not count, for the query of this lane's number.
  // Returns a bit for each cell that counts but is NaN, and so is left out.
  __device__ __forceinline__ uint32_t find(Tile& scores, uint32_t absent) {
    uint32_t skipped = 0, unknown = 0;  // a bit a cell
    if (__ballot_sync(kAllLanes, absent)) {
      unrolled<4>([&](int i) {
        const uint32_t bits = __shfl_sync(kAllLanes, absent, Tile::row(i)) >> Tile::column(0);
        skipped |= ((bits & 15) | (bits >> 12 & 240)) << 8 * i;
      });
      Tile::each([&](int i, int j) {
        if (skipped >> (8 * i + j) & 1) scores.at[i][j] = -INFINITY;
      });
    }
    float probe = 0;
    unrolled<8>([&](int run) {
      const Pack<4> four = scores.run(run / 2, run % 2);
      const float most =
          fmaxf(fmaxf(fmaxf(four.at[0], four.at[1]), fmaxf(four.at[2], four.at[3])), -INFINITY);
      probe += four.at[0] + four.at[1] + four.at[2] + four.at[3];
      at[run] = (~skipped >> 4 * run & 15) ? upper_half(most) : 0;
    });
    if (probe == probe) return 0;
    Tile::each([&](int i, int j) {
      unknown |= uint32_t{scores.at[i][j] != scores.at[i][j]} << (8 * i + j);
    });
    return unknown;
  }

  // Halves cannot hold an infinity, and give NaN for it, so such cells are scored in plain float32.
  __device__ __forceinline__ void include(const TopkArgs& args, uint32_t cells, int64_t top,
                                          int64_t left) {
#pragma unroll 1
    for (; cells; cells &= cells - 1) {
      const int cell = __ffs(cells) - 1;
      const int64_t query = top + Tile::row(cell / 8), item = left + Tile::column(cell % 8);
      float score = 0;
#pragma unroll 1
      for (int64_t k = 0; k < args.width && query < args.queries; ++k) {
        score += args.query[query * args.width + k] * args.item[item * args.width + k];
      }
      unrolled<8>([&](int run) { raise(run, run == cell / 4 ? upper_half(score) : 0); });
    }
  }

  __device__ __forceinline__ void raise(int run, uint32_t other) {
    if (other > at[run]) at[run] = other;
  }
};

// maxima [queries, runs] gets the upper half of each run's best rank, or 0 if it has no item.
template <bool kWide>
void find_maxima(Context& context, const TopkArgs& args, const Scaled<Left>& queries,
                 const Scaled<Right>& items, int run, uint32_t* maxima) {
  constexpr int64_t kEnoughWarps = 8192;
  const int64_t tiles = ceil_div(args.queries, kTile), steps = ceil_div(args.items, kTile);
  const int64_t splits = splits_for(tiles, steps, kEnoughWarps);
  const int per_half = 16 / run, runs = steps * 2 * per_half;
  for_warps(context, tiles * splits, [=] __device__(unsigned index) {
    const int64_t tile = next_index(index, tiles), top = tile * kTile;
    const Range range(steps, index, splits);
    const Left* own = queries.factors + tile * queries.chunks;
    const Halves<true> resident = own->get<true>();
    Exclusions exclusions(args, top + lane(), int64_t{range.begin} * kTile);
    const int own_run = Tile::column(0) / run;
    const bool writes = Tile::column(0) % run == 0;
#pragma unroll 1
    for (int step = range.begin; step < range.end; ++step) {
      const int64_t first = int64_t{step} * kTile, left = args.items - first;
      const uint32_t absent = exclusions.take(first, kTile) | (left < kTile ? ~0u << left : 0);
      const PerColumn down(items.downs + first);
      const Right* others = items.factors + int64_t{step} * items.chunks;
      Tile scores =
          kWide ? product<true>(own, others, items.chunks) : product(resident, others->get<true>());
      Tile::each([&](int i, int j) { scores.at[i][j] *= down[j]; });
      Maxima best;
      best.include(args, best.find(scores, absent), top, first);
#pragma unroll 1
      for (int offset = 1; offset < run / 4; offset *= 2) {
        unrolled<8>(
            [&](int at) { best.raise(at, __shfl_xor_sync(kAllLanes, best.at[at], offset)); });
      }
      unrolled<4>([&](int i) {
        uint32_t* to = maxima + (top + Tile::row(i)) * runs + (step * 2 * per_half + own_run);
        if (writes) to[0] = best.at[2 * i], to[per_half] = best.at[2 * i + 1];
      });
    }
  });
}

// ranks [queries, chosen, run] gets the items of each query's chosen runs.
template <int V>
void score_runs(Context& context, const TopkArgs& args, const Rank* runs, int64_t chosen, int run,
                Rank* ranks) {
  for_groups(context, args.queries * chosen, Group::covering(args.width / V),
             [=] __device__(int64_t at, Group group) {
               const int64_t query = at / chosen;
               const int64_t first = runs[at] ? id_of(runs[at]) * run : args.items;
               const uint32_t excluded = Exclusions(args, query, first).take(first, run);
#pragma unroll 1
               for (int start = 0; start < run; start += 4) {
                 int ids[4];
                 unrolled<4>([&](int j) {
                   ids[j] = first + start + j < args.items ? first + start + j : -1;
                 });
                 const Pack<4> scores = group.dots<V>(args.query + query * args.width, args.item,
                                                      ids, args.width, args.width);
                 unrolled<4>([&](int j) {
                   const bool absent = ids[j] < 0 || excluded >> (start + j) & 1;
                   if (group.lane() == 0)
                     ranks[at * run + start + j] = absent ? 0 : rank_of(scores.at[j], ids[j]);
                 });
               }
             });
}

void run(Context& context, const TopkArgs& args) {
  constexpr int64_t kMostBytes = 64 << 20;  // for a batch of queries
  const int64_t width = args.width, kept = larger(1, smaller(args.k, args.items));
  require_narrow(width);
  // Longer runs leave fewer maxima to select from, and more items to score again.
  const int run = args.items >= 512 * kept ? 16 : args.items >= 128 * kept ? 8 : 4;
  const int64_t runs = round_up(args.items, kTile) / run, chosen = larger(1, smaller(kept, runs));
  const int64_t bytes = runs * sizeof(uint32_t) + chosen * run * sizeof(Rank);
  const int64_t batch = smaller(args.queries, round_up(ceil_div(kMostBytes, bytes), kTile));

  const Scaled<Left> queries(context, batch, width);
  const Scaled<Right> items(context, args.items, width);
  lay_out(context, {args.item, args.items, width, width}, items);
  uint32_t* maxima = scratch<uint32_t>(context, round_up(batch, kTile) * runs);
  Rank* ranks = scratch<Rank>(context, batch * chosen * run);
  const Selector best_runs(context, batch, runs, chosen),
      best_items(context, batch, chosen * run, kept);
  for (int64_t first = 0; first < args.queries; first += batch) {
    TopkArgs part = args;
    part.queries = smaller(batch, args.queries - first), part.query += first * width;
    part.scores += first * args.k, part.ids += first * args.k;
    if (part.exclude.offsets) part.exclude.offsets += first;
    lay_out(context, {part.query, part.queries, width, width}, queries);
    (items.chunks > 1 ? find_maxima<true> : find_maxima<false>)(context, part, queries, items, run,
                                                                maxima);
    (can_pack(width, part.query, part.item)
         ? score_runs<4>
         : score_runs<1>)(context, part, best_runs(part.queries, {nullptr, maxima, runs}), chosen,
                          run, ranks);
    const Rank* best = best_items(part.queries, {ranks, nullptr, chosen * run});
    write_places(context, best, part.queries, kept, part.k, part.scores, part.ids);
  }
}

}  // namespace disen::gpu
