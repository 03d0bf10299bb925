// Intent attention in one kernel each way, after the prototypes are split into halves. Rows of x
// are scaled and split as they are read, and the probabilities never leave the registers.
//
// Forward, a warp sweeps 32 rows over the intents. Backward, a block takes 32 rows at a time and
// each of its warps 32 intents, so up to 128 intents need five products and none is repeated.
#include "common/sweep.cuh"
#include "intent_attention/intent_attention.h"

namespace disen::gpu {

// Factors [steps, chunks] under one scale, with the steps padded to a whole block's.
struct Prototypes {
  int64_t intents;
  int steps, chunks;
  float* magnitude;
  Right *keys, *values;

  // For a softmax of the products with rows that were scaled too.
  __device__ PerRow logit_scale(PerRow down) const {
    const float own = Scale(*magnitude).down * kLog2E;
    unrolled<4>([&](int i) { down.at[i] = usable_scale(down.at[i] * own); });
    return down;
  }
};

__global__ void magnitude_kernel(const float* values, int64_t count, float* magnitude) {
  float most = 0;
  for (int64_t at = threadIdx.x; at < count; at += kThreads) most = fmaxf(most, fabsf(values[at]));
  auto& by_warp = shared<float[kThreads / kWarp]>();
  most = Group{kWarp}.max(most);
  if (lane() == 0) by_warp[threadIdx.x / kWarp] = most;
  __syncthreads();
  for (const float other : by_warp) most = fmaxf(most, other);
  if (threadIdx.x == 0) *magnitude = most;
}

Prototypes lay_prototypes(Context& context, const float* data, int64_t width, int64_t intents) {
  const int steps = round_up(ceil_div(intents, kTile), kWarps), chunks = ceil_div(width, kTile);
  const int64_t size = int64_t{steps} * chunks;
  Right* factors = scratch<Right>(context, 2 * size);
  const Prototypes laid{intents, steps,         chunks, scratch<float>(context, 1),
                        factors, factors + size};
  launch(context, magnitude_kernel, 1, data, width * intents, laid.magnitude);
  for_warps(context, size, [=] __device__(unsigned at) {
    const Tile tile =
        Matrix{data, width, intents, intents}.read(at % chunks * kTile, at / chunks * kTile);
    const auto halves = Halves<true>::of(tile, same(Scale(*laid.magnitude).up));
    laid.values[at].put(halves);
    laid.keys[at].put(halves.transposed());
  });
  return laid;
}

template <bool kExact, bool kWide>
void attend(Context& context, const IntentAttentionArgs& args, const Prototypes& prototypes) {
  constexpr int kChunks = strip_chunks(kWide);
  const int64_t strips = ceil_div(prototypes.chunks, kChunks);
  for_warps(context, ceil_div(args.rows, kTile) * strips, [=] __device__(unsigned index) {
    const int first_chunk = next_index(index, strips) * kChunks,
              chunks = kWide ? prototypes.chunks : 1;
    const int64_t top = int64_t{index} * kTile;
    const Matrix x{args.x, args.rows, args.width, args.width};
    const Tile first = x.read(top, 0);
    const Scales scales = (kWide ? Magnitudes().cover(x, top) : Magnitudes().cover(first)).by_row();
    const auto resident = Halves<kExact>::of(first, scales.up);
    const PerRow scale = prototypes.logit_scale(scales.down);
    Strip<kExact, kChunks> strip{chunks - (kWide ? first_chunk : 0)};
    Running running;
#pragma unroll 1
    for (int64_t intent = 0, at = 0; intent < args.intents; intent += kTile, at += chunks) {
      Tile scores = kWide ? Tile{} : product(resident, prototypes.keys[at].get<kExact>());
#pragma unroll 1
      for (int chunk = 0; kWide && chunk < chunks; ++chunk) {
        scores.add(product(Halves<kExact>::of(x.read(top, chunk * kTile), scales.up),
                           prototypes.keys[at + chunk].get<kExact>()));
      }
      scores.fill_from(args.intents - intent, -INFINITY);
      strip.add_softmax(scores, scale, running, prototypes.values + at + first_chunk);
    }
    PerRow inverse;
    unrolled<4>([&](int i) { inverse.at[i] = 1 / row_sum(running.total.at[i]); });
    unrolled<kChunks>([&](int chunk) {
      strip.sums[chunk].scale(inverse);
      strip.sums[chunk].scale(same(Scale(*prototypes.magnitude).down));
      Output{args.out, args.rows, args.width, args.width}.write(strip.sums[chunk], top,
                                                                (first_chunk + chunk) * kTile);
    });
  });
}

void run(Context& context, const IntentAttentionArgs& args) {
  const Prototypes prototypes = lay_prototypes(context, args.prototypes, args.width, args.intents);
  const auto narrow = args.bf16 ? attend<false, false> : attend<true, false>;
  const auto wide = args.bf16 ? attend<false, true> : attend<true, true>;
  (prototypes.chunks > 1 ? wide : narrow)(context, args, prototypes);
}

// A block's rows as factors, [kinds, chunks]. Each warp makes one kind.
enum Kind { kX, kGrad, kXColumns, kGradColumns };

struct Staging {
  Left* factors;
  float* downs;  // each factor's scale; rows have their own in its place
  int chunks;

  __device__ int at(int kind, int chunk = 0) const { return kind * chunks + chunk; }
};

struct BackwardShared {
  Left factors[kWarps];  // the staging, up to a width of 32
  float downs[kWarps];
  Pack<4> softmax[kWarps][kTile];  // top, total and sum of weight * pull, over a warp's intents
  Pack<4> grad_x[kWarps][4][2][kWarp];  // likewise
};

template <bool kExact>
__device__ __forceinline__ void stage(const Staging& staging, int kind, const Matrix& source,
                                      int64_t top, const Scales& x, const Scales& grad) {
  // The logits' gradient keeps the scale of grad's rows, which x takes off in a sum over rows.
  PerRow factor;
  unrolled<4>([&](int i) {
    factor.at[i] = kind == kX          ? x.up.at[i]
                   : kind == kGrad     ? grad.up.at[i]
                   : kind == kXColumns ? grad.down.at[i]
                                       : 1.0f;
  });
#pragma unroll 1
  for (int chunk = 0; chunk < staging.chunks; ++chunk) {
    Tile tile = source.read(top, chunk * kTile);
    tile.scale(factor);
    const int at = staging.at(kind, chunk);
    if (kind < kXColumns) {
      staging.factors[at].put(Halves<kExact>::of(tile));
    } else {
      const Scales scales = Magnitudes().cover(tile).overall();
      staging.factors[at].put(Halves<kExact>::of(tile, scales.up).transposed());
      if (lane() == 0) staging.downs[at] = scales.down.at[0];
    }
  }
}

// A row's softmax over all the warps' intents.
struct Normaliser {
  float top = kLowest, inverse_total, along;  // along is grad . out

  // From the very pulls that `along` is later taken from, so a one-hot softmax gives exactly 0.
  __device__ __forceinline__ Normaliser(const BackwardShared& block, int row, float scale) {
    unrolled<kWarps>([&](int warp) { top = fmaxf(top, block.softmax[warp][row].at[0]); });
    float total = 0, pulled = 0;
    unrolled<kWarps>([&](int warp) {
      const Pack<4> part = block.softmax[warp][row];
      const float shrink = quick_exp2((part.at[0] - top) * scale);
      total += part.at[1] * shrink, pulled += part.at[2] * shrink;
    });
    inverse_total = kUp / total, along = pulled / total;
  }
};

// Adds up the warps' tiles, each warp a quarter, into `out` or on top of it.
__device__ __forceinline__ void add_warps(BackwardShared& block, int warp, const Tile& tile,
                                          const Output& out, int64_t top, int64_t left,
                                          bool on_top) {
  unrolled<8>(
      [&](int run) { block.grad_x[warp][run / 2][run % 2][lane()] = tile.run(run / 2, run % 2); });
  __syncthreads();  // the parts are written
  unrolled<2>([&](int half) {
    const int64_t row = top + Tile::row(warp), column = left + Tile::column(4 * half);
    Pack<4> sum{};
    unrolled<4 * kWarps>(
        [&](int at) { sum.at[at % 4] += block.grad_x[at / 4][warp][half][lane()].at[at % 4]; });
    if (on_top)
      unrolled<4>(
          [&](int j) { sum.at[j] += j < out.held(row, column) ? out.at(row, column)[j] : 0.0f; });
    out.is_whole(top, left + 16 * half) ? store<4>(out.at(row, column), sum)
                                        : out.write_singly(row, column, sum);
  });
  __syncthreads();  // and read
}

// `parts` is [blocks, width, intents], for the prototypes' gradient.
template <bool kExact>
__global__ void __launch_bounds__(kWarpThreads)
    backward_kernel(IntentAttentionBackwardArgs args, Prototypes prototypes, Staging wide,
                    int blocks, float* parts) {
  BackwardShared& block = shared<BackwardShared>();
  const int warp = warp_index() % kWarps, chunks = prototypes.chunks;
  const int64_t rows = args.rows, width = args.width, own = int64_t{blockIdx.x} * kWarps * chunks;
  const Staging staging = chunks > 1 ? Staging{wide.factors + own, wide.downs + own, chunks}
                                     : Staging{block.factors, block.downs, 1};
  const Output part{parts + blockIdx.x * width * args.intents, width, args.intents, args.intents};
  const float down = Scale(*prototypes.magnitude).down;
  const int64_t first_top = int64_t{blockIdx.x} * kTile;

  for (int64_t top = first_top; top < rows; top += int64_t{blocks} * kTile) {
    const Scales x = Magnitudes().cover({args.x, rows, width, width}, top).by_row();
    const Scales grad = Magnitudes().cover({args.grad, rows, width, width}, top).by_row();
    stage<kExact>(staging, warp, {warp % 2 ? args.grad : args.x, rows, width, width}, top, x, grad);
    __syncthreads();  // the rows are staged

    const PerRow scale = prototypes.logit_scale(x.down);
    Tile logits, pulls;
    const auto form = [&](int step) {
      const Right* keys = prototypes.keys + int64_t{step} * chunks;
      logits = product<kExact>(staging.factors + staging.at(kX), keys, chunks);
      pulls = product<kExact>(staging.factors + staging.at(kGrad), keys, chunks);
      logits.fill_from(args.intents - int64_t{step} * kTile, -INFINITY);
    };
    Running running;
    PerRow pulled = {};
    int step = warp;
    for (;; step += kWarps) {
      form(step);
      Tile weights = logits;
      const PerRow shrink = running.weigh(weights, scale);
      unrolled<4>([&](int i) { pulled.at[i] *= shrink.at[i]; });
      Tile::each([&](int i, int j) { pulled.at[i] += weights.at[i][j] * pulls.at[i][j]; });
      if (step + kWarps >= prototypes.steps) break;
    }
    unrolled<4>([&](int i) {
      const Pack<4> sums{{running.top.at[i], row_sum(running.total.at[i]), row_sum(pulled.at[i])}};
      if (lane() % 4 == 0) block.softmax[warp][Tile::row(i)] = sums;
    });
    __syncthreads();  // the softmax is complete

    // Back down the steps, from the one that is still in the registers.
    for (bool is_first = true;; is_first = false) {
      unrolled<4>([&](int i) {
        const Normaliser norm(block, Tile::row(i), scale.at[i]);
        unrolled<8>([&](int j) {
          logits.at[i][j] =
              quick_exp2((logits.at[i][j] - norm.top) * scale.at[i]) * norm.inverse_total;
          pulls.at[i][j] = logits.at[i][j] * (pulls.at[i][j] - norm.along);
        });
      });
      const Scales slope = Magnitudes().cover(pulls).overall();
      const float slope_down = slope.down.at[0] * down;
      const auto slopes = Halves<kExact>::of(pulls, slope.up);
      const auto by_intent = Halves<kExact>::of(logits, same(kUp)).transposed();
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        // A prototype is both a value and a key.
        const int as_value = staging.at(kGradColumns, chunk), as_key = staging.at(kXColumns, chunk);
        Tile sum = product(staging.factors[as_value].get<kExact>(), by_intent);
        sum.scale(same(staging.downs[as_value] * kDown));
        sum.add(product(staging.factors[as_key].get<kExact>(), slopes.transposed()),
                same(staging.downs[as_key] * slope_down));
        if (top != first_top) sum.add(part.read(chunk * kTile, int64_t{step} * kTile));
        part.write(sum, chunk * kTile, int64_t{step} * kTile);

        sum = product(slopes, prototypes.values[int64_t{step} * chunks + chunk].get<kExact>());
        sum.scale(same(slope_down * down));
        sum.scale(grad.down);
        add_warps(block, warp, sum, {args.grad_x, rows, width, width}, top, chunk * kTile,
                  !is_first);
      }
      if ((step -= kWarps) < 0) break;
      form(step);
    }
  }
}

void run(Context& context, const IntentAttentionBackwardArgs& args) {
  constexpr int64_t kEnoughBlocks = 528, kMostParts = 1 << 24;  // floats
  const Prototypes prototypes = lay_prototypes(context, args.prototypes, args.width, args.intents);
  const int64_t size = args.width * args.intents, tiles = ceil_div(args.rows, kTile);
  const int blocks =
      smaller(ceil_div(tiles, 2), smaller(kEnoughBlocks, ceil_div(kMostParts, size)));
  const int64_t staged = prototypes.chunks > 1 ? int64_t{blocks} * kWarps * prototypes.chunks : 0;
  const Staging wide{scratch<Left>(context, staged), scratch<float>(context, staged),
                     prototypes.chunks};
  float* parts = scratch<float>(context, blocks * size);
  launch_warps(context, args.bf16 ? backward_kernel<false> : backward_kernel<true>, blocks * kWarps,
               args, prototypes, wide, blocks, parts);
  add_parts(context, parts, blocks, size,
            [=] __device__(int64_t at, float sum) { args.grad_prototypes[at] = sum; });
}

}  // namespace disen::gpu
