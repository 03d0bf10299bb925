// Tile products in 16-bit integers, which take half as many instructions as float32's.
//
// Each vector along a product's depth is scaled to a length of 32,000 and rounded. The inner
// product of two then fits 32 bits and is exact, and errs by about 1e-5 of their lengths' product.
// Two neighbours along the depth share one float's place, so tile.h moves them as it moves floats.
#pragma once

#include "common/simd_math.h"
#include "common/tile.h"

namespace disen::DISEN_BACKEND {

// A tile's step. In assembly it needs no compiler flag, and GCC does not reorder it into spills.
struct DotPairs {
  // Without VNNI it needs a spare register, and its short additions need few sums.
  static constexpr int kSums = kLanes == 16 ? 24 : 8;
  static constexpr int kVectors = kLanes == 16 ? 3 : 2;  // of a tile that divides 48 lanes

  static bool is_quick() {
#if DISEN_AVX512
    return __builtin_cpu_supports("avx512vnni");
#elif DISEN_AVX2 || (DISEN_LANES == 4 && __SSE2__)
    return true;
#else
    return false;
#endif
  }

  DISEN_INLINE Vec operator()(Vec sum, Vec a, Vec b) const {
#if DISEN_AVX512
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif DISEN_AVX2
    Vec pairs;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "x"(b));
#elif DISEN_LANES == 4 && __SSE2__
    asm("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sum), "+x"(a) : "x"(b));
#else
    __builtin_trap();
#endif
    return sum;
  }
};

constexpr float kRoundedLength = 32000;

// What one unit of a vector's integers is worth. A NaN or an infinity lives on in it.
DISEN_INLINE Vec step_for(Vec squares) {
  constexpr float kLeastSquares = 1e-32f;
  return sqrt(squares + kLeastSquares) * (1 / kRoundedLength);
}

// The low 16 bits of each lane are the nearest whole number.
DISEN_INLINE Bits in_low_bits(Vec value) { return (Bits)(value + 12582912.0f); }

// Writes those bits, which take half a vector's room.
DISEN_INLINE void store_low_bits(float* to, Bits value) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(4), may_alias));
#if DISEN_AVX512
  *reinterpret_cast<Shorts*>(to) = (Shorts)_mm512_cvtepi32_epi16((__m512i)value);
#else
  *reinterpret_cast<Shorts*>(to) = __builtin_convertvector(value, Shorts);
#endif
}

// A matrix [count, depth] whose rows are rounded. It is a view of `floats` floats, as is the next.
class RoundedRows {
 public:
  static int64_t floats(int64_t count, int64_t depth) {
    return round_up(count, kLanes) * (1 + stride_for(depth));
  }

  DISEN_INLINE RoundedRows(float* memory, int64_t count, int64_t depth)
      : count(count), steps(memory), depth_(depth), pairs_(memory + round_up(count, kLanes)) {}

  DISEN_INLINE const RoundedRows& fill(const float* from, int64_t stride) const {
    for (int64_t first = 0; first < count; first += kLanes) {
      const int64_t rows = smaller(kLanes, count - first);
      alignas(64) float sizes[kLanes] = {};
      for (int64_t i = 0; i < rows; ++i) {
        const float* row = from + (first + i) * stride;
        sizes[i] = dot(row, row, depth_);
      }
      const Vec step = step_for(load(sizes));
      store(steps + first, step), store(sizes, 1.0f / step);
      for (int64_t i = 0; i < rows; ++i) {
        const float *row = from + (first + i) * stride, inverse = sizes[i];
        for_vectors(depth_, [&](int64_t at, auto part) {
          put(first + i, at, part.load(row + at) * inverse);
        });
      }
    }
    return *this;
  }

  // Writes a part of a row, in units of its step.
  DISEN_INLINE void put(int64_t row, int64_t column, Vec value) const {
    store_low_bits(pairs_ + row * stride_for(depth_) + (column >> 1), in_low_bits(value));
  }

  DISEN_INLINE Scalars scalars() const { return {pairs_, stride_for(depth_), 1}; }

  const int64_t count;
  float* const steps;

 private:
  DISEN_INLINE static int64_t stride_for(int64_t depth) { return round_up(depth, kLanes) / 2; }

  const int64_t depth_;
  float* const pairs_;
};

// A matrix [depth, count] whose columns are rounded, and padded with zeros to whole vectors.
class RoundedColumns {
 public:
  static int64_t floats(int64_t depth, int64_t count) {
    return (1 + ceil_div(depth, 2)) * stride_for(count);
  }

  DISEN_INLINE RoundedColumns(float* memory, int64_t depth, int64_t count)
      : depth(depth),
        count(count),
        steps(memory + ceil_div(depth, 2) * stride_for(count)),
        pairs_(memory) {}

  // It may be filled from its own memory, if the strides agree.
  DISEN_INLINE const RoundedColumns& fill(const float* from, int64_t stride) const {
    int64_t at = 0;
    for (; at + kPanel <= count; at += kPanel) fill<kPanelVectors>(from, stride, at, Whole{});
    for (; at < count; at += kLanes) fill<1>(from, stride, at, Prefix(count - at));
    return *this;
  }

  DISEN_INLINE Scalars scalars() const { return {pairs_, 1, stride_for(count)}; }
  DISEN_INLINE Vectors vectors() const { return {pairs_, stride_for(count)}; }

  const int64_t depth, count;
  float* const steps;

 private:
  DISEN_INLINE static int64_t stride_for(int64_t count) {
    return spread_stride(round_up(count, kLanes));
  }

  // V vectors of columns, side by side, as one chain of additions would wait on itself.
  template <int V, class Part>
  DISEN_INLINE void fill(const float* from, int64_t stride, int64_t column, Part part) const {
    auto for_pairs = [&](auto body) DISEN_LAMBDA {
      const float* row = from + column;
      for (int64_t pair = 0; pair < depth / 2; ++pair, row += 2 * stride) {
        DISEN_UNROLL
        for (int v = 0; v < V; ++v)
          body(pair, v, part.load(row + v * kLanes), part.load(row + stride + v * kLanes));
      }
      DISEN_UNROLL
      for (int v = 0; v < V; ++v) {
        if (depth % 2) body(depth / 2, v, part.load(row + v * kLanes), Vec{});
      }
    };
    Vec even[V] = {}, odd[V] = {}, step[V], inverse[V];
    for_pairs([&](int64_t, int v, Vec low, Vec high)
                  DISEN_LAMBDA { even[v] += low * low, odd[v] += high * high; });
    DISEN_UNROLL
    for (int v = 0; v < V; ++v) step[v] = step_for(even[v] + odd[v]), inverse[v] = 1.0f / step[v];
    for_pairs([&](int64_t pair, int v, Vec low, Vec high) DISEN_LAMBDA {
      const Bits both = (in_low_bits(low * inverse[v]) & 0xffff) | in_low_bits(high * inverse[v])
                                                                       << 16;
      store(pairs_ + pair * stride_for(count) + column + v * kLanes, (Vec)both);
    });
    DISEN_UNROLL
    for (int v = 0; v < V; ++v) store(steps + column + v * kLanes, step[v]);
  }

  float* const pairs_;
};

// epilogue(row, column, vector) over a @ b, or over a.T @ b if a's columns are the rounded ones.
// Inlined, its sums would lose their registers to the caller's constants.
template <int V = kWideVectors, class Left, class Epilogue>
__attribute__((noinline)) void rounded_product(const Left& a, const RoundedColumns& b,
                                               Epilogue epilogue) {
  wide_product<DotPairs, V>(
      a.count, round_up(b.count, kLanes), ceil_div(b.depth, 2), a.scalars(), b.vectors(),
      [&, left = a.steps, right = b.steps](int64_t row, int64_t column, Vec sum) DISEN_LAMBDA {
        const Vec whole = __builtin_convertvector((Ints)sum, Vec);
        epilogue(row, column, whole * load(right + column) * left[row]);
      });
}

}  // namespace disen::DISEN_BACKEND
