// For each query, sum over the keys of weight * value, with no matrix of pairs in memory.
//
// Arithmetic sets the speed. A warp takes 32 queries and a share of the keys, 32 at a step. One
// product gives a tile's weights, which stay in registers as a factor of the second. The tables are
// split into halves beforehand, so the loop has no shared memory and no barrier.
//
// A head is a group of queries and keys of its own. What a weight is, with any bias or factor of a
// key or a query, is up to the caller's `weigh`.
#pragma once

#include <float.h>

#include "common/tile.cuh"

namespace disen::gpu {

constexpr float kDown = 1 / kUp;

// A count that may be lowered on the device, for rows that are padded to a static shape.
struct Count {
  int64_t most;
  const int64_t* actual = nullptr;

  __device__ int64_t get() const { return actual ? larger(0, smaller(*actual, most)) : most; }
  __host__ __device__ int64_t tiles() const { return ceil_div(most, kTile); }
  __host__ __device__ int64_t padded() const { return tiles() * kTile; }
};

// A table [count, heads, width] as factors [heads, tiles, chunks], padded with zeros.
struct Laid {
  Count count;
  int64_t heads, chunks;
  Left* queries;  // each is null unless the table has that role
  Right* keys;
  Right* values;                 // each factor transposed, to multiply over the rows
  const float* bound = nullptr;  // a power of two by which the table was divided

  __device__ float size() const { return bound ? *bound : 1.0f; }

  __device__ int64_t at(int64_t head, int64_t tile) const {
    return (head * count.tiles() + tile) * chunks;
  }
};

enum Role { kQueries = 1, kKeys = 2, kValues = 4 };

// Lays out numbers within [-1, 1], or within a `bound` on the device, times kUp, for a sum of
// roles.
Laid lay_out(Context& context, const float* table, Count count, int64_t heads, int64_t width,
             int roles, const float* bound = nullptr);
// The same, into the memory of an earlier table of that shape.
void lay_out(Context& context, const float* table, int64_t width, const Laid& laid);

// A softmax at 2^(scale * score) that meets its keys a tile at a time.
struct Running {
  PerRow top = same(kLowest);
  PerRow total = {};  // this lane's part

  // Turns scores into weights, kUp at the top so far. Returns the factor for earlier sums. A NaN
  // is dropped by the maximum, and comes back in its weight.
  __device__ __forceinline__ PerRow weigh(Tile& tile, const PerRow& scale) {
    PerRow shrink;
    unrolled<4>([&](int i) {
      float best = top.at[i], sum = 0;
      unrolled<8>([&](int j) { best = fmaxf(best, tile.at[i][j]); });
      best = row_max(best);
      unrolled<8>([&](int j) {
        tile.at[i][j] = kUp * quick_exp2((tile.at[i][j] - best) * scale.at[i]);
        sum = j ? sum + tile.at[i][j] : tile.at[i][j];
      });
      shrink.at[i] = quick_exp2((top.at[i] - best) * scale.at[i]);
      top.at[i] = best, total.at[i] = total.at[i] * shrink.at[i] + sum;
    });
    return shrink;
  }
};

// A masked score is -inf, which a scale of 0 would turn into NaN.
DISEN_SHARED float usable_scale(float scale) { return scale < FLT_MIN ? FLT_MIN : scale; }

// The scale for Pairs::scores that gives a softmax of cosine / temperature.
DISEN_SHARED float score_scale(float inverse_temperature) {
  return usable_scale(inverse_temperature * kLog2E * (kDown * kDown));
}

// As on a CPU, a low temperature magnifies a cosine's rounding too much for a single product.
inline bool needs_exact(bool bf16, float inverse_temperature) {
  return !bf16 || inverse_temperature * kLog2E > kLargestBoundedScale;
}

// A warp's sums for kChunks * 32 columns of the values, of which `wanted` chunks exist.
template <bool kExact, int kChunks>
struct Strip {
  int wanted;
  Tile sums[kChunks] = {};

  // Adds one step. form() makes the weights a factor, and join(sum, part, i) updates a cell.
  template <class Form, class Join>
  __device__ __forceinline__ void add(const Right* values, Form form, Join join) {
    Halves<kExact> next;
    if (kChunks == 1 && wanted > 0)
      next = values->get<kExact>();  // arrives while the weights are formed
    const Halves<kExact> weights = form();
    unrolled<kChunks>([&](int chunk) {
      if (chunk >= wanted) return;
      const Tile part = product(weights, kChunks > 1 ? values[chunk].get<kExact>() : next);
      Tile::each([&](int i, int j) { join(sums[chunk].at[i][j], part.at[i][j], i); });
    });
  }

  __device__ __forceinline__ void add_softmax(Tile& scores, const PerRow& scale, Running& running,
                                              const Right* values) {
    PerRow shrink;
    add(
        values,
        [&] {
          shrink = running.weigh(scores, scale);
          return Halves<kExact>::of(scores);
        },
        [&](float& sum, float part, int i) { sum = sum * shrink.at[i] + part; });
  }

  // For weights of any size and sign.
  __device__ __forceinline__ void add_weighted(const Tile& weights, const Right* values) {
    Scales scales;
    add(
        values,
        [&] {
          scales = Magnitudes().cover(weights).by_row();
          return Halves<kExact>::of(weights, scales.up);
        },
        [&](float& sum, float part, int i) { sum += part * scales.down.at[i]; });
  }
};

// Up to a width of 32 the queries stay in registers. Beyond it a warp takes 64 columns of the
// values, and other warps form the same weights for the rest.
DISEN_SHARED constexpr int strip_chunks(bool wide) { return wide ? 2 : 1; }

struct Sweep {
  Laid queries, keys;  // if the keys are not values too, only the totals are formed

  float scale = 0;  // of a softmax
};

// One step's pairs, as `weigh` sees them.
template <bool kExact, bool kWide>
struct Pairs {
  int64_t head, first_query, first_key;
  const Left* queries;
  const Right* keys;
  int chunks;
  Halves<kExact> resident, current;  // the same, in registers, up to a width of 32

  // Inner products, times kUp^2.
  template <bool kSwapped = false>
  __device__ __forceinline__ Tile scores() const {
    if constexpr (kWide)
      return product<kExact, kSwapped>(queries, keys, chunks);
    else
      return product<kSwapped>(resident, current);
  }
};

// A sweep's result, in a part for each share of the keys. The caller's last kernel adds them.
struct Sums {
  int64_t splits, padded, size, width;  // size is heads * padded, and width is padded too
  float scale;
  float *tops, *totals;  // [splits, size]; tops are null unless it is a softmax
  float* sums;           // [splits, size, width]

  // One query's. A softmax's weights are 1 at its top score.
  struct Query {
    const Sums& all;
    int64_t at;
    float top = kLowest;

    __device__ float add(const float* parts, int64_t stride) const {
      float sum = 0;
#pragma unroll 2
      for (int64_t part = at; part < all.splits * all.size; part += all.size) {
        sum += parts[part * stride] * (all.tops ? exp2f((all.tops[part] - top) * all.scale) : 1.0f);
      }
      return sum;
    }
    __device__ float total() const { return add(all.totals, 1); }
    __device__ float sum(int64_t column) const { return add(all.sums + column, all.width); }
  };

  __device__ Query of(int64_t row, int64_t head) const {
    Query query{*this, head * padded + row};
#pragma unroll 2
    for (int64_t split = 0; tops && split < splits; ++split) {
      query.top = fmaxf(query.top, tops[split * size + query.at]);
    }
    return query;
  }
};

template <bool kExact, bool kWide, class Weigh>
__global__ void __launch_bounds__(kWarpThreads, kWide || kExact || !Weigh::kAhead ? 2 : 3)
    sweep_kernel(Sweep job, Weigh weigh, Sums out, int strips) {
  constexpr int kChunks = strip_chunks(kWide);
  unsigned index = warp_index();  // a block's warps take the same keys, and share them in the cache
  const int tile = next_index(index, job.queries.count.tiles());
  const int first_chunk = next_index(index, strips) * kChunks;
  const int head = next_index(index, job.keys.heads), split = index;
  if (split >= out.splits || int64_t{tile} * kTile >= job.queries.count.get()) return;
  const int chunks = kWide ? job.keys.chunks : 1;
  const int64_t keys = job.keys.count.get();
  const Range steps(ceil_div(keys, kTile), split, out.splits);

  Pairs<kExact, kWide> pairs{head,    int64_t{tile} * kTile,
                             0,       job.queries.queries + job.queries.at(head, tile),
                             nullptr, chunks};
  if (!kWide && job.queries.queries) pairs.resident = pairs.queries->template get<kExact>();
  Strip<kExact, kChunks> strip{job.keys.values ? chunks - first_chunk : 0};
  Running running;
  int64_t at = job.keys.at(head, steps.begin);
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; ++step, at += chunks) {
    pairs.first_key = int64_t{step} * kTile, pairs.keys = job.keys.keys + at;
    if (!kWide && job.keys.keys && (!Weigh::kAhead || step == steps.begin))
      pairs.current = pairs.keys->template get<kExact>();
    Tile tile = weigh(pairs);
    if (!kWide && Weigh::kAhead && step + 1 < steps.end)
      pairs.current = pairs.keys[1].template get<kExact>();
    tile.fill_from(keys - pairs.first_key, Weigh::kSoftmax ? -INFINITY : 0.0f);
    if constexpr (Weigh::kSoftmax) {
      strip.add_softmax(tile, same(job.scale), running, job.keys.values + at + first_chunk);
    } else {
      if constexpr (Weigh::kTotals)
        Tile::each([&](int i, int j) { running.total.at[i] += tile.at[i][j]; });
      strip.add_weighted(tile, job.keys.values + at + first_chunk);
    }
  }

  constexpr float kWeightDown = Weigh::kSoftmax ? kDown : 1;
  unrolled<kChunks>([&](int chunk) { strip.sums[chunk].scale(same(kWeightDown * kDown)); });
  unrolled<4>([&](int i) {
    const int64_t row = split * out.size + head * out.padded + pairs.first_query + Tile::row(i);
    const float total = row_sum(running.total.at[i]) * kWeightDown;
    if (first_chunk == 0 && lane() % 4 == 0) {
      out.totals[row] = total;
      if (Weigh::kSoftmax) out.tops[row] = running.top.at[i];
    }
    unrolled<2 * kChunks>([&](int run) {
      if (run / 2 >= strip.wanted) return;

      store<4>(out.sums + row * out.width + first_chunk * kTile + Tile::column(4 * run),
               strip.sums[run / 2].run(i, run % 2));
    });
  });
}

Sums plan(Context& context, const Sweep& job, bool softmax, int64_t strips);

// weigh(pairs) returns a Tile: with Weigh::kSoftmax the scores of a softmax, and otherwise the
// weights themselves, whose totals are formed only with Weigh::kTotals. It may be anything outside
// the real pairs. Weigh::kAhead says that it leaves registers to load the next keys early.
//
// `reused` is an earlier result of the same sizes, whose memory is to serve again.
template <bool kExact, class Weigh>
Sums sweep(Context& context, const Sweep& job, const Weigh& weigh, const Sums* reused = nullptr) {
  const bool wide = job.keys.chunks > 1;
  const int strips = job.keys.values ? ceil_div(job.keys.chunks, strip_chunks(wide)) : 1;
  const Sums out = reused ? *reused : plan(context, job, Weigh::kSoftmax, strips);
  launch_warps(context,
               wide ? sweep_kernel<kExact, true, Weigh> : sweep_kernel<kExact, false, Weigh>,
               out.size / kTile * strips * out.splits, job, weigh, out, strips);
  return out;
}

template <class Weigh>
Sums sweep(Context& context, const Sweep& job, const Weigh& weigh, bool exact) {
  return exact ? sweep<true>(context, job, weigh) : sweep<false>(context, job, weigh);
}

// The softmax of cosine / temperature, with the keys as values if they have that role.
Sums softmax(Context& context, const Laid& queries, const Laid& keys, float inverse_temperature,
             bool exact);

}  // namespace disen::gpu
