// The best items by a model's scores plus a sparse walk's, with no row of scores for a user.
//
// The dense product sets the speed. Items are packed along the vector lanes, so one user runs as
// fast as the table can be read. A user's walk, boosts and exclusions first become one list, sorted
// by item. Scores are then made for a stretch of items at a time, take the list's entries, and meet
// the worst of the user's best so far.
#include "common/simd_math.h"
#include "common/tile.h"
#include "common/workers.h"
#include "neighbours/neighbours.h"
#include "topk/topk.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr int64_t kUsersABlock = 48, kStretch = 8 * kPackedItems;

// The k best ranks so far, with the worst at the root. It starts as zeros.
DISEN_INLINE void replace_worst(Rank* heap, int64_t size, Rank rank) {
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < size; at = child) {
    child += heap[child + (child + 1 < size)] < heap[child];
    if (heap[child] >= rank) break;
    heap[at] = heap[child];
  }
  heap[at] = rank;
}

// What to add to one user's scores, by rising item.
struct Extras {
  int32_t* items;
  float* values;
  int64_t size, next;

  // The value of an item that is listed.
  float& of(int32_t item) const {
    int64_t low = 0;
    for (int64_t left = size; left > 1; left -= left / 2) {  // with no branch to mispredict
      low += items[low + left / 2] <= item ? left / 2 : 0;
    }
    return values[low];
  }
};

// `sums` and `marks`, a bit an item, are zero before and after.
void list_extras(const MixedTopkArgs& args, int64_t at, float* sums, uint64_t* marks, Extras& out) {
  const Weighted &history = args.history, &near = args.neighbours, &boosts = args.boosts;
  const auto mark = [marks](int64_t item) { marks[item >> 6] |= uint64_t{1} << (item & 63); };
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
      sums[near.cols[i]] += weight * weight_at(near, i), mark(near.cols[i]);
    }
  }
  const Entries boosted = entries_of(boosts, args.users[at]);
  for (int64_t entry = boosted.begin; entry < boosted.end; ++entry) mark(boosts.cols[entry]);
  const Entries excluded = entries_of(args.exclude, args.exclude_rows[at]);
  const auto excluded_item = [&](int64_t entry) {
    return args.order ? args.order[args.exclude.cols[entry]] : args.exclude.cols[entry];
  };
  for (int64_t entry = excluded.begin; entry < excluded.end; ++entry) mark(excluded_item(entry));
  int64_t size = 0;
  for (int64_t word = 0; word < ceil_div(args.items, 64); ++word) {
    for (uint64_t bits = marks[word]; bits; bits &= bits - 1, ++size) {
      const int64_t item = word * 64 + __builtin_ctzll(bits);
      out.items[size] = item, out.values[size] = sums[item], sums[item] = 0;
    }
    marks[word] = 0;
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
int64_t longest_list(const MixedTopkArgs& args, int64_t at) {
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

// The inverse of the order, if there is one.
const int64_t* places_of(Context& context, const MixedTopkArgs& args) {
  if (!args.order) return nullptr;
  int64_t* places = scratch<int64_t>(context, args.items);
  __builtin_memset(places, 0, args.items * sizeof *places);
  for (int64_t place = 0; place < args.items; ++place) places[args.order[place]] = place;
  return places;
}

// `scores` are those of `count` items from `first` on.
void offer(const MixedTopkArgs& args, const int64_t* places, float* scores, int64_t first,
           int64_t count, Extras& extras, Rank* heap) {
  int64_t next = extras.next;
  for (; next < extras.size && extras.items[next] < first + count; ++next) {
    scores[extras.items[next] - first] += extras.values[next];
  }
  extras.next = next;
  for (int64_t at = count; at % kLanes; ++at) scores[at] = -INFINITY;
  float bar = heap[0] ? score_of(heap[0]) : kLowest;
  for (int64_t at = 0; at < count; at += kLanes) {
    uint32_t passed = ~lanes_above(splat(bar), load(scores + at)) & ((1u << kLanes) - 1);
    for (; passed; passed &= passed - 1) {
      const int64_t item = first + at + __builtin_ctz(passed);
      const Rank rank = rank_of(scores[item - first], places ? places[item] : item);
      if (rank < heap[0]) continue;
      replace_worst(heap, args.k, rank);
      if (heap[0]) bar = score_of(heap[0]);
    }
  }
}

// scores [users, kStretch], for `count` items from `first` on.
void score(const MixedTopkArgs& args, const float* queries, int64_t users, int64_t first,
           int64_t count, float* scores) {
  for (int64_t at = 0; at < count; at += kPanel) {
    const int64_t item = first + at, lane = item % kPackedItems;
    Panel bias;
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t left = larger(0, args.items - item - v * kLanes);
      bias[v] = left >= kLanes ? load(args.bias + item + v * kLanes)
                               : Prefix(left).load(args.bias + item + v * kLanes);
    }
    product(users, args.width, {queries, spread_stride(args.width), 1},
            {args.packed + (item - lane) * args.width + lane, kPackedItems},
            [&](int64_t user, int v, Vec sum)
                DISEN_LAMBDA { store(scores + user * kStretch + at + v * kLanes, sum + bias[v]); });
  }
}

}  // namespace

void run(Context& context, const MixedTopkArgs& args) {
  const int64_t k = args.k, items = args.items, stride = spread_stride(args.width);
  const int64_t size = smaller(kUsersABlock, round_up(ceil_div(args.count, context.threads()), 8));
  const int64_t blocks = ceil_div(args.count, size), words = ceil_div(items, 64);
  const int64_t most = smaller(size, args.count);
  const int workers = workers_for(context, blocks, 1.0 * args.count * items * (args.width + 8));

  const int64_t* places = places_of(context, args);
  int64_t room = 1;
  for (int64_t first = 0; first < args.count; first += size) {
    int64_t terms = 0;
    for (int64_t at = first; at < smaller(first + size, args.count); ++at)
      terms += longest_list(args, at);
    room = larger(room, terms);
  }

  const int64_t sums_at = most * kStretch, values_at = sums_at + items;
  const PerWorker<> floats(context, workers, values_at + room + most * stride);
  const PerWorker<int32_t> listed(context, workers, room);
  const PerWorker<Rank> integers(context, workers, words + most * k);
  for (int worker = 0; worker < workers; ++worker) {
    clear(floats[worker] + sums_at, items);
    __builtin_memset(integers[worker], 0, words * sizeof(Rank));
  }

  for_tasks(context, workers, blocks, [&](int64_t block, int worker) {
    const int64_t first = block * size, users = smaller(size, args.count - first);
    float *scores = floats[worker], *queries = scores + values_at + room;
    Rank* heaps = integers[worker] + words;
    __builtin_memset(heaps, 0, users * k * sizeof(Rank));
    Extras extras[kUsersABlock];
    for (int64_t i = 0, used = 0; i < users; used += extras[i++].size) {
      extras[i] = {listed[worker] + used, scores + values_at + used, 0, 0};
      list_extras(args, first + i, scores + sums_at, integers[worker], extras[i]);
      if (!args.width) continue;
      const int64_t user = args.users[first + i];
      scale_row(queries + i * stride, args.query + user * args.width, args.query_scale[user],
                args.width);
    }
    for (int64_t item = 0; item < items; item += kStretch) {
      const int64_t count = smaller(kStretch, items - item);
      score(args, queries, users, item, count, scores);
      for (int64_t i = 0; i < users; ++i) {
        offer(args, places, scores + i * kStretch, item, count, extras[i], heaps + i * k);
      }
    }
    for (int64_t i = 0; i < users; ++i) {
      Rank* heap = heaps + i * k;
      for (int64_t left = k, out = (first + i) * k; left--;) {
        write_place(heap[0], args.scores + out + left, args.places + out + left);
        replace_worst(heap, left, heap[left]);
      }
    }
  });
}

}  // namespace disen::DISEN_BACKEND
