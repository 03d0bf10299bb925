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

// The rank of a score above `bar`; zero for any other, and for NaN.
__device__ __forceinline__ Rank rank_above(float bar, float score, int64_t id) {
  const Rank rank = rank_of(score, id);
  return rank > rank_of(bar, 0) && rank < rank_of(NAN, UINT32_MAX) ? rank : 0;
}

// How many of the lanes in `mask` come before this one.
__device__ __forceinline__ int lanes_before(unsigned mask) {
  return __popc(mask & ((1u << lane()) - 1));
}

// A warp's best `kept` ranks so far. Every lane must make each call.
class Best {
 public:
  static int64_t size_for(int64_t kept) {
    if (kept > 1 << 29) throw std::invalid_argument("topk: on a GPU, k must be at most 2^29");
    int64_t size = 2 * kWarp;
    while (size < kept) size *= 2;
    return size;
  }

  // `ranks` has room for twice `size`, which is size_for(kept).
  __device__ Best(Rank* ranks, int size, int kept)
      : best_(ranks), others_(ranks + size), size_(size), kept_(kept) {
#pragma unroll 1
    for (int at = lane(); at < size; at += kWarp) best_[at] = 0;
  }

  __device__ __forceinline__ void offer(Rank rank) {
    const bool passes = rank > bar_;
    const unsigned passing = __ballot_sync(kAllLanes, passes);
    if (waiting_ + __popc(passing) > size_) settle();
    if (passes) others_[waiting_ + lanes_before(passing)] = rank;
    waiting_ += __popc(passing);
  }

  // Merges in those that wait. `ranks` then starts with the best, falling.
  __device__ void settle() {
#pragma unroll 1
    for (int at = waiting_ + lane(); at < size_; at += kWarp) others_[at] = 0;
    __syncwarp(kAllLanes);
#pragma unroll 1
    for (int run = 2; run <= size_; run *= 2) merge_runs(others_, size_, run);
#pragma unroll 1
    for (int at = lane(); at < size_; at += kWarp) {
      if (others_[size_ - 1 - at] > best_[at]) best_[at] = others_[size_ - 1 - at];
    }
    __syncwarp(kAllLanes);
    merge_runs(best_, size_, size_);
    waiting_ = 0, bar_ = best_[kept_ - 1];
  }

 private:
  Rank *best_, *others_, bar_ = 0;
  int size_, kept_, waiting_ = 0;
};

// [rows, length] of one of three things: ranks; their upper halves, whose ids are their places; or
// scores, of which -inf and NaN are no candidates.
struct RankRows {
  const Rank* ranks;
  const uint32_t* uppers;
  int64_t length;
  const float* scores = nullptr;
  const int64_t* ids = nullptr;  // of the scores' columns, if not their places

  __device__ Rank at(int64_t row, int64_t place) const {
    if (ranks) return ranks[row * length + place];
    if (!uppers) {
      return rank_above(-INFINITY, scores[row * length + place], ids ? ids[place] : place);
    }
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
  const int64_t end = job.from.length * (split + 1) / job.splits;
  Rank* room = job.spare + blockIdx.x * job.size * 2;
  if constexpr (kShared > 0) room = shared<Rank[2 * kShared]>();
  Best best(room, job.size, job.kept);
  for (int64_t first = job.from.length * split / job.splits; first < end;
       first += kInFlight * kWarp) {
    Rank ranks[kInFlight];
    unrolled<kInFlight>([&](int turn) {
      const int64_t place = first + turn * kWarp + lane();
      ranks[turn] = place < end ? job.from.at(row, place) : 0;
    });
    unrolled<kInFlight>([&](int turn) { best.offer(ranks[turn]); });
  }
  best.settle();
#pragma unroll 1
  for (int at = lane(); at < job.kept; at += kWarp) job.out[blockIdx.x * job.kept + at] = room[at];
}

// Holds the memory for selecting from up to `rows` rows at a time.
class Selector {
 public:
  Selector(Context& context, int64_t rows, int64_t length, int64_t kept)
      : context_(context), kept_(kept), size_(Best::size_for(kept)) {
    constexpr int64_t kEnoughWarps = 2048;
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
  int64_t kept_, size_, splits_;
  Rank *spare_, *parts_, *out_;
};

// Writes a Selector's [rows, kept] ranks as [rows, k] scores and ids.
inline void write_places(Context& context, const Rank* best, int64_t rows, int64_t kept, int64_t k,
                         float* scores, int64_t* ids) {
  for_each(context, rows * k, [=] __device__(int64_t at) {
    const int64_t place = at % k;
    write_place(place < kept ? best[at / k * kept + place] : 0, scores + at, ids + at);
  });
}

}  // namespace disen::gpu
