// A first pass in small integers, which proves that most items are below a query's bar.
//
// In units of each side's step, let q and x be the rows, and q', x' their roundings. Then
//   q . x - q' . x' = q . (x - x') + (q - q') . x' <= |q| |x - x'| + |q - q'| |x'|,
// and q' . x' is exact. So an item whose integer score is further than that below the bar cannot
// pass it. A chunk of items shares its step and its norms, which leaves one comparison a score.
#pragma once

#include "common/rounded.h"

namespace disen::DISEN_BACKEND {

// A tile's step on the smallest integers that the instruction set multiplies quickly.
struct DotIntegers : DotPairs {
#if DISEN_AVX512
  static constexpr int kPacked = 4, kBias = 128;  // the items' bytes are unsigned
  DISEN_INLINE Vec operator()(Vec sum, Vec item, Vec query) const {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(item), "v"(query));
    return sum;
  }
  DISEN_INLINE static void store(float* to, Ints value) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8((__m512i)value));
  }
#else
  static constexpr int kPacked = 2, kBias = 0;
  DISEN_INLINE static void store(float* to, Ints value) { store_low_bits(to, (Bits)value); }
#endif

  // Bit i is set if value[i] > bound[i].
  DISEN_INLINE static uint32_t above(Ints value, Ints bound) {
#if DISEN_AVX512
    return _mm512_cmpgt_epi32_mask((__m512i)value, (__m512i)bound);
#elif DISEN_AVX2
    return _mm256_movemask_ps((Vec)(value > bound));
#else
    return lanes_above((Vec)(value > bound), Vec{});  // true is all ones, a NaN
#endif
  }
};

// Some rows' step, and in its units the most that one of them measures and was rounded by.
struct Rounding {
  float step, norm, error;
};

// Up to this width, the sums stay below 2^30.
inline bool can_screen(int64_t width) {
  return kLanes > 4 && DotIntegers::is_quick() && width >= 16 && width <= 1024;
}

// The floats' places that a rounded row takes.
DISEN_INLINE int64_t packed_width(int64_t width) {
  return round_up(width, kLanes) / DotIntegers::kPacked;
}

// Rounds `count` rows, adds `bias`, and leaves the sum of the last one's integers in `total`.
// Values that are huge or not finite get an infinite error, so that everything passes.
inline Rounding round_rows(const float* rows, int64_t count, int64_t width, int bias, float* to,
                           int32_t* total = nullptr) {
  constexpr float kLevels = DotIntegers::kPacked == 4 ? 127 : 1000;
  constexpr float kLeast = 1e-12f, kMost = 1e15f;  // so that no product leaves float32's range
  constexpr float kWhole = 12582912;               // adding it rounds to a whole number
  Ints high{};                                     // as integers, NaNs are above infinity
  for_vectors(count * width, [&](int64_t at, auto part) {
    const Ints size = (Ints)part.load(rows + at) & INT32_MAX;
    high = size > high ? size : high;
  });
  int32_t highest = 0;
  for (int lane = 0; lane < kLanes; ++lane) highest = larger(highest, high[lane]);
  const float top = __builtin_bit_cast(float, highest);
  if (!(top < kMost)) {
    clear(to, count * packed_width(width));
    return {1, __builtin_huge_valf(), __builtin_huge_valf()};
  }
  const float step = (top < kLeast ? kLeast : top) / kLevels, inverse = 1 / step;
  float norm = 0, error = 0;
  for (int64_t row = 0; row < count; ++row, rows += width, to += packed_width(width)) {
    Vec squares{}, errors{}, sum{};
    for_vectors(width, [&](int64_t at, auto part) {
      const Vec value = part.load(rows + at) * inverse, whole = (value + kWhole) - kWhole;
      squares += value * value, errors += (value - whole) * (value - whole), sum += whole;
      DotIntegers::store(to + at / DotIntegers::kPacked,
                         __builtin_convertvector(whole, Ints) + bias);
    });
    const float own = sum_lanes(squares), off = sum_lanes(errors);
    norm = own > norm ? own : norm, error = off > error ? off : error;
    if (total) *total = sum_lanes(sum);
  }
  return {step, __builtin_sqrtf(norm), __builtin_sqrtf(error)};
}

// What rounding did to each of kCount queries.
template <int kCount>
class RoundedQueries {
 public:
  void round(const float* queries, int64_t stride, int64_t count, int64_t width, float* to) {
    const int64_t depth = packed_width(width);
    for (int64_t lane = 0; lane < kCount; ++lane) {
      int32_t total = 0;
      const Rounding own =
          lane < count ? round_rows(queries + lane * stride, 1, width, 0, to + lane * depth, &total)
                       : Rounding{1, 0, 0};
      step_[lane] = own.step, norm_[lane] = own.norm, error_[lane] = own.error;
      offset_[lane] = total * DotIntegers::kBias;
    }
    // float32's own roundings: in the exact score, in the norms, and in `bound`.
    slack_ = (4 * width + 64) * 0x1p-24f;
  }

  // An item can beat a lane's bar only if its integer score is above this.
  DISEN_INLINE Ints bound(int lane, Vec bar, Rounding items) const {
    Vec least = bar / (load(step_ + lane) * items.step) - margin(lane, items);
    least = least > -0x1p30f ? least : splat(-0x1p30f);  // also for a NaN
    least = least < 0x1p30f ? least : splat(0x1p30f);
    return __builtin_convertvector(least, Ints) + *reinterpret_cast<const Ints*>(offset_ + lane);
  }

  // No item's score is above (its integer score + lift) * step. Both are [kCount].
  DISEN_INLINE void ceiling(Rounding items, float* lift, float* step) const {
    for (int lane = 0; lane < kCount; lane += kLanes) {
      const Vec offset =
          __builtin_convertvector(*reinterpret_cast<const Ints*>(offset_ + lane), Vec);
      const Vec most = margin(lane, items) + at_least(offset, -offset) * 0x1p-20f - offset;
      store(lift + lane, most == most ? most : splat(__builtin_huge_valf()));
      store(step + lane, load(step_ + lane) * items.step);
    }
  }

 private:
  DISEN_INLINE Vec margin(int lane, Rounding items) const {
    const Vec norm = load(norm_ + lane), error = load(error_ + lane);
    return norm * items.error + error * (items.norm + items.error) +
           slack_ * (norm + error) * (items.norm + items.error) + 2;
  }

  alignas(64) float step_[kCount], norm_[kCount], error_[kCount];
  alignas(64) int32_t offset_[kCount];
  float slack_;
};

}  // namespace disen::DISEN_BACKEND
