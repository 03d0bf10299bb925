// A query's best items so far, as ranks, which all differ.
#pragma once

#include "common/simd.h"
#include "topk/topk.h"

namespace disen::DISEN_BACKEND {

DISEN_INLINE void exchange(Rank& a, Rank& b) {
  const Rank old = a;
  a = b, b = old;
}

// Moves the ranks above a pivot before it, and returns its place. The loop has no branch to miss.
inline int64_t partition(Rank* ranks, int64_t count) {
  exchange(ranks[(ranks[0] * 0x9e3779b97f4a7c15 >> 32) * count >> 32], ranks[count - 1]);
  const Rank pivot = ranks[count - 1];
  int64_t above = 0;
  for (int64_t i = 0; i < count - 1; ++i) {
    const Rank rank = ranks[i];
    ranks[i] = ranks[above];
    ranks[above] = rank;
    above += rank > pivot;
  }
  exchange(ranks[above], ranks[count - 1]);
  return above;
}

constexpr int64_t kFewRanks = kLanes > 4 ? 2 * kLanes : 0;  // SSE2 cannot compare 64 bits

// A rank's place is the number of better ones, which vectors count with no branch.
inline void sort_few(Rank* ranks, int64_t count) {
  typedef int64_t Longs __attribute__((vector_size(4 * kLanes), may_alias));
  constexpr Rank kSign = Rank{1} << 63;  // AVX2 compares only signed numbers
  alignas(64) int64_t copy[2 * kLanes] = {}, places[2 * kLanes];
  for (int64_t i = 0; i < count; ++i) copy[i] = ranks[i] ^ kSign;
  Longs better[4] = {};
  for (int64_t i = 0; i < count; ++i) {
    DISEN_UNROLL
    for (int v = 0; v < 4; ++v) better[v] -= copy[i] > reinterpret_cast<const Longs*>(copy)[v];
  }
  __builtin_memcpy(places, better, sizeof places);
  for (int64_t i = 0; i < count; ++i) ranks[places[i]] = copy[i] ^ kSign;
}

// Puts the best `wanted` ranks first, in falling order.
inline void sort_best(Rank* ranks, int64_t count, int64_t wanted) {
  while (count > 1 && wanted > 0) {
    if (count <= kFewRanks) return sort_few(ranks, count);
    const int64_t pivot = partition(ranks, count);
    sort_best(ranks, pivot, wanted);
    ranks += pivot + 1, count -= pivot + 1, wanted -= pivot + 1;
  }
}

// Keeps the best k ranks or a few more, with the worst of them last. Returns how many.
inline int64_t cut_back(Rank* ranks, int64_t count, int64_t k) {
  for (int64_t first = 0;;) {
    const int64_t kept = first + partition(ranks + first, count - first) + 1;
    if (kept >= k && kept <= k + k / 4) return kept;
    kept < k ? first = kept : count = kept - 1;
  }
}

// One query's candidates.
struct Pool {
  Rank* ranks;
  int64_t size;
  const int32_t *excluded, *excluded_end;  // those not yet passed

  void write(const TopkArgs& args, int64_t query) {
    sort_best(ranks, size, args.k);
    for (int64_t place = 0, at = query * args.k; place < args.k; ++place, ++at) {
      write_place(place < size ? ranks[place] : 0, args.scores + at, args.ids + at);
    }
  }
};

}  // namespace disen::DISEN_BACKEND
