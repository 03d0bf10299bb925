// A user's walk, boosts and exclusions, as one list for mixed_topk.
#pragma once

#include "common/simd_math.h"
#include "neighbours/neighbours.h"

namespace disen::DISEN_BACKEND {

constexpr int kWord = 64;  // items whose comparisons fill one integer's bits

// What to add to one user's scores, by rising item.
struct Extras {
  int32_t* items;
  float* values;
  int64_t size, next;

  // `scores` are those of `count` items from `first` on, which follow the last call's.
  void add_to(float* scores, int64_t first, int64_t count) {
    int64_t at = next;
    for (; at < size && items[at] < first + count; ++at) scores[items[at] - first] += values[at];
    next = at;
  }

  // The value of an item that is listed.
  float& of(int32_t item) const {
    int64_t low = 0;
    for (int64_t left = size; left > 1; left -= left / 2) {  // with no branch to mispredict
      low += items[low + left / 2] <= item ? left / 2 : 0;
    }
    return values[low];
  }
};

// `sums` has a place for each item and `is_touched` one for each word. Both start and end as zeros.
inline void list_extras(const MixedTopkArgs& args, int64_t at, float* sums, bool* is_touched,
                        Extras& out) {
  const Weighted &history = args.history, &near = args.neighbours, &boosts = args.boosts;
  const Entries had = entries_of(history, args.users[at]);
  for (int64_t edge = had.begin; edge < had.end; ++edge) {
    if (edge + 1 < had.end) {
      const int64_t* ahead = near.offsets + history.cols[edge + 1];
      for (int64_t i = ahead[0]; i < ahead[1]; i += 16) {
        __builtin_prefetch(near.cols + i);
        if (near.weight) __builtin_prefetch(near.weight + i);
      }
    }
    const int64_t* span = near.offsets + history.cols[edge];
    const float weight = weight_at(history, edge);
    for (int64_t i = span[0], stop = span[1]; i < stop; ++i) {
      sums[near.cols[i]] += weight * weight_at(near, i);
      is_touched[uint32_t(near.cols[i]) / kWord] = true;
    }
  }
  // An item is listed if any bit of its sum is set.
  const auto mark = [=](int64_t item) {
    sums[item] = sums[item] == 0 ? -0.0f : sums[item];
    is_touched[item / kWord] = true;
  };
  const Entries boosted = entries_of(boosts, args.users[at]);
  for (int64_t entry = boosted.begin; entry < boosted.end; ++entry) mark(boosts.cols[entry]);
  const Entries excluded = entries_of(args.exclude, args.exclude_rows[at]);
  const auto excluded_item = [&](int64_t entry) {
    return args.order ? args.order[args.exclude.cols[entry]] : args.exclude.cols[entry];
  };
  for (int64_t entry = excluded.begin; entry < excluded.end; ++entry) mark(excluded_item(entry));
  int64_t size = 0;
  for (int64_t first = 0; first < args.items; first += kWord) {
    if (!is_touched[first / kWord]) continue;
    is_touched[first / kWord] = false;
    uint64_t listed = 0;
    DISEN_UNROLL
    for (int lane = 0; lane < kWord; lane += kLanes) {
      listed |= uint64_t{lanes_above((Vec)((Ints)load(sums + first + lane) != 0), Vec{})} << lane;
    }
    for (; listed; listed &= listed - 1, ++size) {
      const int64_t item = first + __builtin_ctzll(listed);
      out.items[size] = item, out.values[size] = sums[item], sums[item] = 0;
    }
  }
  const float inverse = inverse_length(dot(out.values, out.values, size));
  for_vectors(size, [&](int64_t i, auto part) {
    const Vec share = part.load(out.values + i) * inverse;
    part.store(out.values + i, (args.root ? sqrt(share) : share) * args.walk_weight);
  });
  out.size = size, out.next = 0;
  for (int64_t entry = boosted.begin; entry < boosted.end; ++entry) {
    out.of(boosts.cols[entry]) += weight_at(boosts, entry);
  }
  for (int64_t entry = excluded.begin; entry < excluded.end; ++entry) {
    out.of(excluded_item(entry)) = -INFINITY;
  }
}

// The most that a user's list can hold. Counting its terms keeps a large catalogue's memory small.
inline int64_t longest_list(const MixedTopkArgs& args, int64_t at) {
  const Entries had = entries_of(args.history, args.users[at]);
  const Entries boosted = entries_of(args.boosts, args.users[at]);
  const Entries excluded = entries_of(args.exclude, args.exclude_rows[at]);
  int64_t terms = (boosted.end - boosted.begin) + (excluded.end - excluded.begin);
  for (int64_t edge = had.begin; edge < had.end && terms < args.items; ++edge) {
    const int64_t* span = args.neighbours.offsets + args.history.cols[edge];
    terms += span[1] - span[0];
  }
  return smaller(terms, args.items);
}

}  // namespace disen::DISEN_BACKEND
