// A warp's [32, 32] tile, and the product of two on tensor cores at float32 accuracy.
//
// A factor is scaled by a power of two to the top of float16's range, and split into a high and a
// low half. Three products of halves then keep 22 bits; with kExact false, one keeps 11. Tensor
// cores truncate as they add, so each product starts from zero, and longer sums are plain floats.
#pragma once

#include "common/mma.cuh"

namespace disen::gpu {

constexpr int kTile = 32;
constexpr float kUp = 1 << 14;  // the scale for values within [-1, 1]

using PerRow = Pack<4>;  // a value for each of a lane's rows

// A lane holds 4 rows by 8 columns. Both axes are in one permutation of mma's order, which leaves
// products unchanged and gives each lane runs of four columns, to move 16 bytes at a time.
struct Tile {
  float at[4][8];

  __device__ static int row(int i) {
    return i / 2 * 16 + lane() / 8 * 4 + i % 2 * 2 + lane() / 4 % 2;
  }
  __device__ static int column(int j) { return j / 4 * 16 + lane() % 4 * 4 + j % 4; }

  template <class Body>
  __device__ __forceinline__ static void each(Body body) {
    unrolled<32>([&](int cell) { body(cell / 8, cell % 8); });
  }

  __device__ __forceinline__ Pack<4> run(int i, int half) const {
    return {{at[i][4 * half], at[i][4 * half + 1], at[i][4 * half + 2], at[i][4 * half + 3]}};
  }
  __device__ __forceinline__ void add(const Tile& other) {
    each([&](int i, int j) { at[i][j] += other.at[i][j]; });
  }
  __device__ __forceinline__ void add(const Tile& other, const PerRow& factor) {
    each([&](int i, int j) { at[i][j] += other.at[i][j] * factor.at[i]; });
  }
  __device__ __forceinline__ void scale(const PerRow& factor) {
    each([&](int i, int j) { at[i][j] *= factor.at[i]; });
  }
  __device__ __forceinline__ void fill_from(int64_t first_column, float value) {
    if (first_column >= kTile) return;
    const int first = larger(first_column, 0);
    each([&](int i, int j) { at[i][j] = column(j) < first ? at[i][j] : value; });
  }
};

__device__ __forceinline__ PerRow same(float value) { return {{value, value, value, value}}; }

// These combine the four lanes that share a row. A maximum drops a NaN.
__device__ __forceinline__ float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}
__device__ __forceinline__ float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// A value for each of a lane's columns, from 32 aligned ones.
struct PerColumn {
  Pack<4> runs[2];

  __device__ explicit PerColumn(const float* values)
      : runs{load<4>(values + Tile::column(0)), load<4>(values + Tile::column(4))} {}
  __device__ float operator[](int j) const { return runs[j / 4].at[j % 4]; }
};

// Floats in memory. What lies outside reads as 0, and is not written.
template <class Float>
struct MatrixOf {
  Float* data;
  int64_t rows, width, stride;
  const int64_t* ids = nullptr;  // where each row is, if not in order

  // Reads 16 columns into one half of a tile.
  __device__ __forceinline__ void read(Tile& tile, int half, int64_t top, int64_t left) const {
    if (is_whole(top, left)) {
      unrolled<4>([&](int i) {
        const Pack<4> run = load<4>(at(top + Tile::row(i), left + Tile::column(0)));
        unrolled<4>([&](int j) { tile.at[i][4 * half + j] = run.at[j]; });
      });
      return;
    }
    unrolled<4>([&](int i) {
      const int64_t row = top + Tile::row(i), column = left + Tile::column(0);
      const int count = held(row, column);
      const Float* from = count > 0 ? at(row, column) : data;
      unrolled<4>([&](int j) { tile.at[i][4 * half + j] = j < count ? from[j] : 0.0f; });
    });
  }
  __device__ __forceinline__ Tile read(int64_t top, int64_t left) const {
    Tile tile;
    unrolled<2>([&](int half) { read(tile, half, top, left + 16 * half); });
    return tile;
  }

  __device__ __forceinline__ void write(const Tile& tile, int half, int64_t top,
                                        int64_t left) const {
    const int64_t column = left + Tile::column(0);
    if (is_whole(top, left)) {
      unrolled<4>([&](int i) { store<4>(at(top + Tile::row(i), column), tile.run(i, half)); });
    } else {
      unrolled<4>([&](int i) { write_singly(top + Tile::row(i), column, tile.run(i, half)); });
    }
  }
  __device__ __forceinline__ void write(const Tile& tile, int64_t top, int64_t left) const {
    unrolled<2>([&](int half) { write(tile, half, top, left + 16 * half); });
  }

  __device__ __forceinline__ void write_singly(int64_t row, int64_t column,
                                               const Pack<4>& run) const {
    const int count = held(row, column);
    unrolled<4>([&](int j) {
      if (j < count) at(row, column)[j] = run.at[j];
    });
  }

  __device__ Float* at(int64_t row, int64_t column) const {
    return data + (ids ? ids[row] : row) * stride + column;
  }
  // How many of the four columns from this one on exist.
  __device__ int held(int64_t row, int64_t column) const {
    return row < rows ? smaller(width - column, 4) : 0;
  }
  // Whether half a tile lies inside, and can move 16 bytes at a time.
  __device__ bool is_whole(int64_t top, int64_t left) const {
    return (top + kTile <= rows) & (left + 16 <= width) &
           ((reinterpret_cast<uintptr_t>(data) | stride * sizeof(float)) % 16 == 0);
  }
};
using Matrix = MatrixOf<const float>;
using Output = MatrixOf<float>;

// The power of two that takes a magnitude into [2^14, 2^15), and its inverse. An infinite one
// turns all that it scales into NaN, where a finite scale would silently turn the rest into 0.
struct Scale {
  float up, down;

  __device__ explicit Scale(float magnitude) {
    const uint32_t found = __float_as_uint(magnitude) >> 23, exponent = found < 15 ? 15 : found;
    up = exponent == 255 ? NAN : __uint_as_float((268 - exponent) << 23);
    down = __uint_as_float((exponent - 14) << 23);
  }
};

// Finds scales for the rows of one or more tiles side by side.
struct Magnitudes {
  PerRow most = {};

  __device__ __forceinline__ Magnitudes& cover(const Tile& tile) {
    Tile::each([&](int i, int j) { most.at[i] = fmaxf(most.at[i], fabsf(tile.at[i][j])); });
    return *this;
  }
  __device__ __forceinline__ Magnitudes& cover(const Matrix& matrix, int64_t top) {
#pragma unroll 1
    for (int64_t left = 0; left < matrix.width; left += kTile) cover(matrix.read(top, left));
    return *this;
  }

  struct Scales {
    PerRow up, down;
  };
  __device__ __forceinline__ Scales by_row() const {
    Scales scales;
    unrolled<4>([&](int i) {
      const Scale scale(row_max(most.at[i]));
      scales.up.at[i] = scale.up, scales.down.at[i] = scale.down;
    });
    return scales;
  }
  __device__ __forceinline__ Scales overall() const {
    const float own = fmaxf(fmaxf(most.at[0], most.at[1]), fmaxf(most.at[2], most.at[3]));
    const Scale scale(Group{kWarp}.max(own));
    return {same(scale.up), same(scale.down)};
  }
};
using Scales = Magnitudes::Scales;

// A tile as a factor. Word [i][j] holds the cells [i][2j] and [i][2j + 1].
template <bool kExact>
struct Halves {
  static constexpr int kParts = kExact ? 2 : 1;
  Pack<4, uint32_t> parts[kParts][4];  // high, then low

  __device__ __forceinline__ static Halves of(Tile tile, const PerRow& up = same(1)) {
    Halves halves;
    tile.scale(up);
    unrolled<16>([&](int word) {
      const int i = word / 4, j = word % 4;
      const float first = tile.at[i][2 * j], second = tile.at[i][2 * j + 1];
      const uint32_t high = halves.parts[0][i].at[j] = to_halves(first, second);
      if constexpr (kExact) {
        halves.parts[1][i].at[j] = to_halves(first - half_at(high, 0), second - half_at(high, 1));
      }
    });
    return halves;
  }

  __device__ __forceinline__ Halves transposed() const {
    Halves moved;
    unrolled<16 * kParts>([&](int word) {
      const int part = word / 16, i = word / 4 % 4, j = word % 4;
      moved.parts[part][i].at[j] = transpose(parts[part][j].at[i]);
    });
    return moved;
  }
};

// A factor in memory, in the order of mma's registers, which differs between its two sides.
template <bool kLeft>
struct Stored {
  Pack<4, uint32_t> loads[2][4][kWarp];

  template <bool kExact>
  __device__ __forceinline__ Halves<kExact> get() const {
    Halves<kExact> halves;
    unrolled<4 * Halves<kExact>::kParts>([&](int at) {
      const Pack<4, uint32_t> words = loads[at / 4][at % 4][lane()];
      unrolled<4>([&](int place) { word(halves, at, place) = words.at[place]; });
    });
    return halves;
  }
  template <bool kExact>
  __device__ __forceinline__ void put(const Halves<kExact>& halves) {
    unrolled<4 * Halves<kExact>::kParts>([&](int at) {
      Pack<4, uint32_t> words;
      unrolled<4>([&](int place) { words.at[place] = word(halves, at, place); });
      loads[at / 4][at % 4][lane()] = words;
    });
  }

  template <class Factor>
  __device__ __forceinline__ static auto& word(Factor& halves, int at, int place) {
    const int i = kLeft ? (at & 2) + place % 2 : at % 4, j = kLeft ? at % 2 * 2 + place / 2 : place;
    return halves.parts[at / 4][i].at[j];
  }
};
using Left = Stored<true>;
using Right = Stored<false>;

// a @ b.T. With kSwapped, its cells have the very bits of b @ a.T.
template <bool kSwapped = false, bool kExact>
__device__ __forceinline__ Tile product(const Halves<kExact>& a, const Halves<kExact>& b) {
  float sums[2][4][4] = {};
  const auto add = [&](const auto& left, const auto& right) {
    unrolled<16>([&](int turn) {
      const int k = turn / 8 * 2, m = turn / 4 % 2, n = turn % 4;
      const auto &upper = left[2 * m].at, &lower = left[2 * m + 1].at;
      mma(sums[m][n], {upper[k], lower[k], upper[k + 1], lower[k + 1]},
          {right[n].at[k], right[n].at[k + 1]});
    });
  };
  if constexpr (kExact) {  // the small terms first, while truncation costs them nothing
    add(a.parts[!kSwapped], b.parts[kSwapped]);
    add(a.parts[kSwapped], b.parts[!kSwapped]);
  }
  add(a.parts[0], b.parts[0]);
  finish_mma();
  Tile tile;
  Tile::each([&](int i, int j) { tile.at[i][j] = sums[i / 2][j / 2][i % 2 * 2 + j % 2]; });
  return tile;
}

// The product of two rows of `chunks` factors each, at least one.
template <bool kExact, bool kSwapped = false>
__device__ __forceinline__ Tile product(const Left* a, const Right* b, int chunks) {
  Tile sum{};
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    sum.add(product<kSwapped>(a[chunk].template get<kExact>(), b[chunk].template get<kExact>()));
  }
  return sum;
}

// A long sum is cut into this many parts, until `enough` tasks fill a large GPU. Only the sizes
// decide, so the order of the additions is the same on every run.
inline int64_t splits_for(int64_t tasks, int64_t steps, int64_t enough) {
  constexpr int64_t kFewestSteps = 4;
  return larger(1, smaller(enough / larger(tasks, 1), steps / kFewestSteps));
}

struct Range {
  int begin, end;

  __device__ Range(int64_t steps, int split, int splits)
      : begin(steps * split / splits), end(steps * (split + 1) / splits) {}
};

// finish(at, sum) with the sum over the splits of parts [splits, size].
template <class Finish>
void add_parts(Context& context, const float* parts, int64_t splits, int64_t size, Finish finish) {
  for_groups(context, size, Group::covering(splits / 16), [=] __device__(int64_t at, Group group) {
    float sum = 0;
#pragma unroll 4
    for (int64_t split = group.lane(); split < splits; split += group.lanes) {
      sum += parts[split * size + at];
    }
    sum = group.sum(sum);
    if (group.lane() == 0) finish(at, sum);
  });
}

}  // namespace disen::gpu
