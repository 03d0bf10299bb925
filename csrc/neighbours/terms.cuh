// A warp's way through one row of a sparse product.
//
// It takes the rows of b one after another. Their columns differ, so the lanes add to a dense row
// with no atomics, and in the same order each time.
#pragma once

#include "common/device.cuh"
#include "neighbours/neighbours.h"

namespace disen::gpu {

// A lane's terms from one row of b. Their loads are in flight together, as latency sets the speed.
struct Terms {
  static constexpr int kCount = 8;
  int cols[kCount];  // -1 for none
  float values[kCount];

  // What a dense row holds at these columns.
  __device__ __forceinline__ Pack<kCount> read(const float* dense) const {
    Pack<kCount> found;
    unrolled<kCount>([&](int i) { found.at[i] = cols[i] < 0 ? 0.0f : dense[cols[i]]; });
    return found;
  }
};

// a @ diag(inner_scale) @ b. The scale may be null.
struct SparseProduct {
  Weighted a, b;
  const float* inner_scale;

  // body(terms) on every lane, until it has seen all of a row's. Returns their number.
  template <class Body>
  __device__ __forceinline__ int64_t each(int64_t row, Body body) const {
    int64_t total = 0;
#pragma unroll 1
    for (int64_t first = a.offsets[row], end = a.offsets[row + 1]; first < end; first += kWarp) {
      int own_start = 0, own_count = 0;  // each lane looks one row of b up
      float own_scale = 0;
      if (first + lane() < end) {
        const int inner = a.cols[first + lane()];
        own_scale = (inner_scale ? inner_scale[inner] : 1.0f) * weight_at(a, first + lane());
        own_start = b.offsets[inner];
        own_count = own_scale == 0 ? 0 : b.offsets[inner + 1] - own_start;
      }
#pragma unroll 1
      for (int turn = 0; turn < smaller(kWarp, end - first); ++turn) {
        const int64_t start = __shfl_sync(kAllLanes, own_start, turn);
        const int64_t count = __shfl_sync(kAllLanes, own_count, turn);
        const float scale = __shfl_sync(kAllLanes, own_scale, turn);
#pragma unroll 1
        for (int64_t done = 0; done < count; done += Terms::kCount * kWarp) {
          Terms terms;
          unrolled<Terms::kCount>([&](int i) {
            const int64_t at = done + i * kWarp + lane();
            terms.cols[i] = at < count ? b.cols[start + at] : -1;
            terms.values[i] = at < count ? scale * weight_at(b, start + at) : 0.0f;
          });
          body(terms);
        }
        total += count;
        __syncwarp(kAllLanes);
      }
    }
    return total;
  }

  // Adds a row to `sums`, and returns the number of its terms.
  __device__ __forceinline__ int64_t add(int64_t row, float* sums) const {
    return each(row, [&](const Terms& terms) {
      const auto before = terms.read(sums);
      unrolled<Terms::kCount>([&](int i) {
        if (terms.cols[i] >= 0) sums[terms.cols[i]] = before.at[i] + terms.values[i];
      });
    });
  }
};

}  // namespace disen::gpu
