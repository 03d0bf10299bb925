// Tables of any size of values, laid out for products on tensor cores.
#pragma once

#include "common/tile.cuh"

namespace disen::gpu {

// Rows as factors [tiles, chunks], each row under its own scale.
template <class Side>
struct Scaled {
  Side* factors;
  float* downs;  // times 1 / kUp, which stands for the scale of a query: that changes no order
  int chunks;

  Scaled(Context& context, int64_t rows, int64_t width)
      : chunks(larger(1, ceil_div(width, kTile))) {
    factors = scratch<Side>(context, ceil_div(rows, kTile) * chunks);
    downs = scratch<float>(context, round_up(rows, kTile));
  }
};

template <class Side>
void lay_out(Context& context, const Matrix& table, const Scaled<Side>& out) {
  for_warps(context, ceil_div(table.rows, kTile), [=] __device__(int64_t tile) {
    const int64_t top = tile * kTile;
    const Scales scales = Magnitudes().cover(table, top).by_row();
#pragma unroll 1
    for (int chunk = 0; chunk < out.chunks; ++chunk) {
      out.factors[tile * out.chunks + chunk].put(
          Halves<true>::of(table.read(top, chunk * kTile), scales.up));
    }
    unrolled<4>([&](int i) {
      if (lane() % 4 == 0) out.downs[top + Tile::row(i)] = scales.down.at[i] / kUp;
    });
  });
}

}  // namespace disen::gpu
