// The best `kept` of each of many rows of ranks, in order.
//
// A warp streams over a row and holds back what beats its worst kept rank. When enough are waiting,
// it sorts them and merges them in, by bitonic networks. A long row is cut among warps, and one
// more merges their results.
#pragma once

#include "common/device.cuh"
#include "topk/topk.h"

namespace disen::gpu {

// Sorts each bitonic run of `run` ranks: the first falling, the next rising, and so on.
__device__ inline void merge_runs(Rank* ranks, int size, int run) {
#pragma unroll 1
  for (int gap = run / 2; gap > 0; gap /= 2) {
#pragma unroll 1
    for (int pair = lane(); pair < size / 2; pair += kWarp) {
      const int low = 2 * pair - (pair & (gap - 1));
      const Rank first = ranks[low], second = ranks[low + gap];
      if ((first < second) == !(low & run)) ranks[low] = second, ranks[low + gap] = first;
    }
    __syncwarp(kAllLanes);
  }
}

// Leaves the best `size` of `best`, which falls, and of `waiting` others in `best`.
__device__ inline void admit(Rank* best, Rank* others, int size, int waiting) {
#pragma unroll 1
  for (int at = waiting + lane(); at < size; at += kWarp) others[at] = 0;
  __syncwarp(kAllLanes);
#pragma unroll 1
  for (int run = 2; run <= size; run *= 2) merge_runs(others, size, run);
#pragma unroll 1
  for (int at = lane(); at < size; at += kWarp) {
    if (others[size - 1 - at] > best[at]) best[at] = others[size - 1 - at];
  }
  __syncwarp(kAllLanes);
  merge_runs(best, size, size);
}

// [rows, length] of ranks; or of their upper halves, whose ids are their places.
struct RankRows {
  const Rank* ranks;
  const uint32_t* uppers;
  int64_t length;

  __device__ Rank at(int64_t row, int64_t place) const {
    if (ranks) return ranks[row * length + place];
    const uint32_t upper = uppers[row * length + place];
    return upper ? Rank{upper} << 32 | ~static_cast<uint32_t>(place) : 0;
  }
};

struct Selecting {
  RankRows from;
  int64_t splits, kept, size;  // size is a power of two, and at least kept
  Rank* spare;                 // [rows, splits, 2 size], where shared memory is too small
  Rank* out;                   // [rows, splits, kept]
};

// A block is one warp. With a kShared of 0 it works in `spare`.
template <int kShared>
__global__ void __launch_bounds__(kWarp) select_kernel(Selecting job) {
  constexpr int kInFlight = 4;
  const int64_t row = blockIdx.x / job.splits, split = blockIdx.x % job.splits;
  const int size = job.size;
  const int64_t end = job.from.length * (split + 1) / job.splits;
  Rank* best = job.spare + blockIdx.x * job.size * 2;
  if constexpr (kShared > 0) best = shared<Rank[2 * kShared]>();
  Rank *others = best + size, bar = 0;
#pragma unroll 1
  for (int at = lane(); at < size; at += kWarp) best[at] = 0;
  int waiting = 0;
  for (int64_t first = job.from.length * split / job.splits; first < end;
       first += kInFlight * kWarp) {
    Rank ranks[kInFlight];
    unrolled<kInFlight>([&](int turn) {
      const int64_t place = first + turn * kWarp + lane();
      ranks[turn] = place < end ? job.from.at(row, place) : 0;
    });
    unrolled<kInFlight>([&](int turn) {
      const bool passes = ranks[turn] > bar;
      const unsigned passing = __ballot_sync(kAllLanes, passes);
      if (waiting + __popc(passing) > size) {
        admit(best, others, size, waiting);
        waiting = 0, bar = best[job.kept - 1];
      }
      if (passes) others[waiting + __popc(passing & ((1u << lane()) - 1))] = ranks[turn];
      waiting += __popc(passing);
    });
  }
  admit(best, others, size, waiting);
#pragma unroll 1
  for (int at = lane(); at < job.kept; at += kWarp) job.out[blockIdx.x * job.kept + at] = best[at];
}

// Holds the memory for selecting from up to `rows` rows at a time.
class Selector {
 public:
  Selector(Context& context, int64_t rows, int64_t length, int64_t kept)
      : context_(context), kept_(kept) {
    constexpr int64_t kEnoughWarps = 2048;
    if (kept > 1 << 29) throw std::invalid_argument("topk: on a GPU, k must be at most 2^29");
    while (size_ < kept) size_ *= 2;
    // At the square root, both rounds are equally long.
    splits_ = larger(1, smaller(kEnoughWarps / rows, sqrt(length / size_)));
    spare_ = scratch<Rank>(context, size_ > kLarge ? rows * splits_ * 2 * size_ : 0);
    out_ = scratch<Rank>(context, rows * kept);
    parts_ = splits_ > 1 ? scratch<Rank>(context, rows * splits_ * kept) : out_;
  }

  // [rows, kept], falling, with zeros in missing places.
  const Rank* operator()(int64_t rows, const RankRows& from) const {
    const auto kernel = size_ <= kSmall   ? select_kernel<kSmall>
                        : size_ <= kLarge ? select_kernel<kLarge>
                                          : select_kernel<0>;
    launch_blocks(context_, kernel, rows * splits_, kWarp,
                  Selecting{from, splits_, kept_, size_, spare_, parts_});
    if (splits_ > 1) {
      launch_blocks(context_, kernel, rows, kWarp,
                    Selecting{{parts_, nullptr, splits_ * kept_}, 1, kept_, size_, spare_, out_});
    }
    return out_;
  }

 private:
  static constexpr int kSmall = 128, kLarge = 1024;
  Context& context_;
  int64_t kept_, size_ = 2 * kWarp, splits_;
  Rank *spare_, *parts_, *out_;
};

}  // namespace disen::gpu
