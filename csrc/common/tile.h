// The register-tile matrix product under every dense CPU kernel.
//
// One operand is read a scalar at a time, at any strides, so it is never packed. The other is
// read in vectors. Each finished row of the product goes, still in registers, to an epilogue.
#pragma once

#include "common/simd.h"

namespace disen::DISEN_BACKEND {

#if DISEN_LANES == 16 || defined(__aarch64__)
constexpr int kAccumulators = 24;  // of 32 registers
#elif defined(__FMA__)
constexpr int kAccumulators = 12;  // of 16
#else
constexpr int kAccumulators = 10;  // a separate multiply needs temporaries
#endif

// A panel is the usual width of a tile.
constexpr int kPanelVectors = 3;
constexpr int kPanel = kPanelVectors * kLanes;
using Panel = Vec[kPanelVectors];
constexpr int kWideVectors = kAccumulators == 24 ? 4 : 2;  // of a tile within a wide product

// Element (row, k) is data[row * row_stride + k * depth_stride].
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Row k starts at data + k * stride.
struct Vectors {
  const float* data;
  int64_t stride;
};

// A stride for rows that a tile reads down. A large power of two would crowd a few cache sets.
DISEN_INLINE int64_t spread_stride(int64_t width) { return width % 128 ? width : width + 16; }

// A tile's step, and how many sums the registers have room for beside it.
struct MultiplyAdd {
  static constexpr int kSums = kAccumulators;
  DISEN_INLINE Vec operator()(Vec sum, Vec a, Vec b) const { return sum + a * b; }
};

template <int V, int R, class Step, class Epilogue>
DISEN_INLINE void product_from(int64_t row, int64_t rows, int64_t depth, Scalars a, Vectors b,
                               Epilogue& epilogue) {
  for (; row + R <= rows; row += R) {
    Vec sums[R][V] = {};
    const float* left = a.data + row * a.row_stride;
    const float* right = b.data;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k, left += a.depth_stride, right += b.stride) {
      Vec vectors[V];
      DISEN_UNROLL
      for (int v = 0; v < V; ++v) vectors[v] = load(right + v * kLanes);
      DISEN_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec scalar = splat(left[r * a.row_stride]);
        DISEN_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] = Step{}(sums[r][v], scalar, vectors[v]);
      }
    }
    DISEN_UNROLL
    for (int r = 0; r < R; ++r) {
      DISEN_UNROLL
      for (int v = 0; v < V; ++v) epilogue(row + r, v, sums[r][v]);
    }
  }
  if constexpr (R > 1) product_from<V, R == 6 ? 4 : R / 2, Step>(row, rows, depth, a, b, epilogue);
}

// epilogue(row, v, sum over k of a(row, k) * vector v of b's row k), for V vectors.
template <int V = kPanelVectors, class Step = MultiplyAdd, class Epilogue>
DISEN_INLINE void product(int64_t rows, int64_t depth, Scalars a, Vectors b, Epilogue epilogue) {
  constexpr int kRows = Step::kSums / V < 8 ? Step::kSums / V : 8;
  product_from<V, kRows, Step>(0, rows, depth, a, b, epilogue);
}

// The same over `columns` columns of b, a multiple of kLanes: epilogue(row, column, sum).
template <class Step = MultiplyAdd, int V = kWideVectors, class Epilogue>
DISEN_INLINE void wide_product(int64_t rows, int64_t columns, int64_t depth, Scalars a, Vectors b,
                               Epilogue epilogue, int64_t column = 0) {
  for (; column + V * kLanes <= columns; column += V * kLanes) {
    product<V, Step>(rows, depth, a, {b.data + column, b.stride},
                     [&](int64_t row, int v, Vec sum)
                         DISEN_LAMBDA { epilogue(row, column + v * kLanes, sum); });
  }
  if constexpr (V > 1) wide_product<Step, V / 2>(rows, columns, depth, a, b, epilogue, column);
}

// An epilogue that adds a product to out [rows, stride].
DISEN_INLINE auto adding_to(float* out, int64_t stride) {
  return [=](int64_t row, int64_t column, Vec sum) DISEN_LAMBDA {
    float* to = out + row * stride + column;
    store(to, load(to) + sum);
  };
}

// out [rows, columns] += a @ b
DISEN_INLINE void add_product(int64_t rows, int64_t columns, int64_t depth, Scalars a, Vectors b,
                              float* out) {
  wide_product(rows, columns, depth, a, b, adding_to(out, columns));
}

// to[column * to_stride + row] = from[row * from_stride + column]
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  const int64_t whole_rows = rows & ~3, whole_columns = columns & ~3;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t column = 0; column < whole_columns; column += 4) {
      Quad tile[4];
      DISEN_UNROLL
      for (int i = 0; i < 4; ++i) {
        tile[i] = *reinterpret_cast<const UnalignedQuad*>(from + (row + i) * from_stride + column);
      }
      transpose(tile);
      DISEN_UNROLL
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<UnalignedQuad*>(to + (column + i) * to_stride + row) = tile[i];
      }
    }
  }
  for (int64_t row = whole_columns == columns ? whole_rows : 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

// Lays `count` rows across the lanes of to [width, lanes]; spare lanes are zero.
inline void to_lanes(const float* from, int64_t stride, int64_t count, int64_t width, float* to,
                     int64_t lanes) {
  if (count < lanes) clear(to, width * lanes);
  transpose(from, stride, count, width, to, lanes);
}

// Copies a row, scaled, and pads it with zeros to whole vectors.
DISEN_INLINE void pad_row(float* to, const float* from, float scale, int64_t width) {
  for_vectors(width, [&](int64_t at, auto part) { store(to + at, part.load(from + at) * scale); });
}

}  // namespace disen::DISEN_BACKEND
