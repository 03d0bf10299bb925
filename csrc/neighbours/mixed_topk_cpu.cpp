// The best items by a model's scores plus a sparse walk's, with no row of scores for a user.
//
// The dense product sets the speed. Items are packed along the vector lanes, so one user runs as
// fast as the table can be read. Scores are made for a stretch of items at a time and take the
// entries of the user's list of extras. Those that reach a bar join a pool, as in topk.
//
// Many users are first ranked by ceilings on their scores, from a product in small integers, and
// only the best few items get exact scores. Where that leaves a doubt, the user is ranked anew.
#include <new>

#include "common/workers.h"
#include "neighbours/extras_cpu.h"
#include "topk/pool_cpu.h"
#include "topk/screen_cpu.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr int64_t kUsersABlock = 48, kStretch = 8 * kPackedItems;

// The inverse of the order, if there is one.
const int64_t* places_of(Context& context, const MixedTopkArgs& args) {
  if (!args.order) return nullptr;
  int64_t* places = scratch<int64_t>(context, args.items);
  __builtin_memset(places, 0, args.items * sizeof *places);
  for (int64_t place = 0; place < args.items; ++place) places[args.order[place]] = place;
  return places;
}

// A user's best ranks so far. Every rank that has been turned away is below `floor`.
struct Best {
  Rank* ranks;
  int64_t wanted, size = 0;
  Rank floor = 0;
  float bar = kLowest;  // its score

  static int64_t capacity(int64_t wanted) { return 2 * wanted + kWord + 4; }

  // A word of scores, of which the i-th belongs to item_at(i).
  template <class ItemAt>
  DISEN_INLINE void offer(const float* scores, int64_t count, const int64_t* places,
                          ItemAt item_at) {
    uint64_t failed = count < kWord ? ~uint64_t{0} << count : 0;
    DISEN_UNROLL
    for (int lane = 0; lane < kWord; lane += kLanes) {
      failed |= uint64_t{lanes_above(splat(bar), load(scores + lane))} << lane;
    }
    if (!~failed) return;
    int64_t filled = size;
    for (uint64_t passed = ~failed, least = floor; passed; passed &= passed - 1) {
      const int64_t i = __builtin_ctzll(passed), item = item_at(i);
      const Rank rank = rank_of(scores[i], places ? places[item] : item);
      ranks[filled] = rank, filled += rank > least;
    }
    size = filled;
    if (size + kWord > capacity(wanted)) cut();
  }

  void cut() {
    if (size <= wanted) return;
    size = cut_back(ranks, size, wanted), floor = ranks[size - 1], bar = score_of(floor);
  }
};

// The items in small integers, packed as the floats are.
struct RoundedItems {
  RoundedItems(Context& context, const MixedTopkArgs& args) : depth(packed_width(args.width)) {
    const int64_t packs = ceil_div(args.items, kPackedItems), size = depth * kPackedItems;
    const int workers = workers_for(context, packs, 1.0 * args.items * args.width * kStreamCost);
    const PerWorker<> rows(context, workers, size);
    packed = scratch<float>(context, packs * size), roundings = scratch<Rounding>(context, packs);
    for_tasks(context, workers, packs, [&](int64_t pack, int worker) {
      const int64_t first = pack * kPackedItems, count = smaller(kPackedItems, args.items - first);
      roundings[pack] = round_rows(args.item + first * args.width, count, args.width,
                                   DotIntegers::kBias, rows[worker]);
      to_lanes(rows[worker], depth, count, depth, packed + pack * size, kPackedItems);
    });
  }

  const int64_t depth;
  float* packed;
  Rounding* roundings;  // of each pack
};

// Here the items are the vectors, and the queries the scalars.
struct DotWithItems : DotIntegers {
  DISEN_INLINE Vec operator()(Vec sum, Vec query, Vec item) const {
    return DotIntegers{}(sum, item, query);
  }
};

// One worker's memory, and the block of users that it ranks. `rounded` is null for float32.
class Ranker {
 public:
  Ranker(Context& context, const MixedTopkArgs& args, const int64_t* places,
         const RoundedItems* rounded, int64_t wanted, int64_t users, int64_t extras)
      : args_(args),
        places_(places),
        rounded_(rounded),
        wanted_(wanted),
        stride_(spread_stride(args.width)) {
    // Few allocations, as each would be felt by a single user.
    const int64_t items = round_up(args.items, kWord), depth = rounded ? rounded->depth : 0;
    scores_ = scratch<float>(context, users * (kStretch + stride_ + depth) + items + extras);
    sums_ = scores_ + users * kStretch, queries_ = sums_ + items;
    rounded_queries_ = queries_ + users * stride_, values_ = rounded_queries_ + users * depth;
    listed_ = scratch<int32_t>(context, extras);
    ranks_ = scratch<Rank>(context, users * Best::capacity(wanted));
    is_touched_ = scratch<bool>(context, items / kWord);
    clear(sums_, items);
    __builtin_memset(is_touched_, 0, items / kWord);
    if (!args.width) find_top_biases(scratch<float>(context, items / kWord));
  }

  // Writes the lists of the users at these places in the call, and marks those that are in doubt.
  void rank(const int64_t* ats, int64_t users, bool* is_in_doubt) {
    Extras extras[kUsersABlock];
    Best best[kUsersABlock];
    for (int64_t i = 0, used = 0; i < users; used += extras[i++].size) {
      best[i] = {ranks_ + i * Best::capacity(wanted_), wanted_};
      extras[i] = {listed_ + used, values_ + used, 0, 0};
      list_extras(args_, ats[i], sums_, is_touched_, extras[i]);
      if (!args_.width) offer_without_model(extras[i], best[i]);
    }
    if (args_.width) offer_stretches(ats, users, extras, best);
    for (int64_t i = 0; i < users; ++i) {
      if (rounded_) make_exact(best[i], queries_ + i * stride_, extras[i]);
      const auto [ranks, wanted, size, floor, bar] = best[i];
      sort_best(ranks, size, args_.k);
      for (int64_t place = 0, out = ats[i] * args_.k; place < args_.k; ++place, ++out) {
        write_place(place < size ? ranks[place] : 0, args_.scores + out, args_.places + out);
      }
      is_in_doubt[ats[i]] = floor && (size < args_.k || ranks[args_.k - 1] < floor);
    }
  }

 private:
  void offer_stretches(const int64_t* ats, int64_t users, Extras* extras, Best* best) {
    for (int64_t i = 0; i < users; ++i) {
      const int64_t user = args_.users[ats[i]];
      scale_row(queries_ + i * stride_, args_.query + user * args_.width, args_.query_scale[user],
                args_.width);
    }
    if (rounded_) rounding_.round(queries_, stride_, users, args_.width, rounded_queries_);
    for (int64_t first = 0; first < args_.items; first += kStretch) {
      const int64_t count = smaller(kStretch, args_.items - first);
      for (int64_t at = 0; at < count; at += kPackedItems) score(users, first + at, scores_ + at);
      for (int64_t i = 0; i < users; ++i) {
        float* scores = scores_ + i * kStretch;
        extras[i].add_to(scores, first, count);
        for (int64_t at = 0; at < count; at += kWord) {
          best[i].offer(scores + at, count - at, places_,
                        [=](int64_t j) { return first + at + j; });
        }
      }
    }
  }

  // The listed items come first. Of the others, only the words with a high enough bias are read.
  void offer_without_model(const Extras& extras, Best& best) {
    for (int64_t first = 0; first < extras.size; first += kWord) {
      const int32_t* items = extras.items + first;
      const int64_t count = smaller(kWord, extras.size - first);
      for (int64_t i = 0; i < count; ++i) {
        scores_[i] = args_.bias[items[i]] + extras.values[first + i], sums_[items[i]] = -INFINITY;
      }
      best.offer(scores_, count, places_, [=](int64_t i) { return items[i]; });
    }
    best.cut();
    for (int64_t first = 0; first < args_.items; first += kWord) {
      if (top_biases_[first / kWord] < best.bar) continue;
      const int64_t count = smaller(kWord, args_.items - first);
      scale_row(scores_, args_.bias + first, 1, count);
      add_row(scores_, sums_ + first, 1, count);
      best.offer(scores_, count, places_, [=](int64_t i) { return first + i; });
    }
    for (int64_t i = 0; i < extras.size; ++i) sums_[extras.items[i]] = 0;
  }

  // Or 0, where a last word is short.
  void find_top_biases(float* tops) {
    for (int64_t first = 0; first < args_.items; first += kWord) {
      Vec high = splat(kLowest);
      for_vectors(smaller(kWord, args_.items - first), [&](int64_t at, auto part) {
        high = at_least(part.load(args_.bias + first + at), high);
      });
      float top = high[0];
      for (int lane = 1; lane < kLanes; ++lane) top = high[lane] > top ? high[lane] : top;
      tops[first / kWord] = top;
    }
    top_biases_ = tops;
  }

  // out [users, kStretch] gets the model's scores plus the bias, for the pack from `item` on.
  __attribute__((noinline)) void score(int64_t users, int64_t item, float* out) const {
    alignas(64) float bias[kPackedItems] = {}, lift[kUsersABlock], step[kUsersABlock];
    scale_row(bias, args_.bias + item, 1, smaller(kPackedItems, args_.items - item));
    if (!rounded_) {
      return wide_product<MultiplyAdd, kPanelVectors>(
          users, kPackedItems, args_.width, {queries_, stride_, 1},
          {args_.packed + item * args_.width, kPackedItems},
          [&](int64_t user, int64_t at, Vec sum)
              DISEN_LAMBDA { store(out + user * kStretch + at, sum + load(bias + at)); });
    }
    rounding_.ceiling(rounded_->roundings[item / kPackedItems], lift, step);
    const float* next = rounded_->packed + (item + kPackedItems) * rounded_->depth;
    wide_product<DotWithItems, DotWithItems::kVectors>(
        users, kPackedItems, ceil_div(args_.width, DotWithItems::kPacked),
        {rounded_queries_, rounded_->depth, 1},
        {rounded_->packed + item * rounded_->depth, kPackedItems},
        [&](int64_t user, int64_t at, Vec sum) DISEN_LAMBDA {
          // A large catalogue comes from main memory, so each sum asks for a line of the next pack.
          __builtin_prefetch(next + (user * kPackedItems + at) / kLanes * 16, 0, 2);
          const Vec most = __builtin_convertvector((Ints)sum, Vec) + lift[user];
          store(out + user * kStretch + at, most * step[user] + load(bias + at));
        });
  }

  // Replaces the best ceilings by scores. The terms add up in the same order, so none can rise.
  void make_exact(Best& best, const float* query, const Extras& extras) {
    best.cut();
    auto item_of = [&](Rank rank) { return args_.order ? args_.order[id_of(rank)] : id_of(rank); };
    for (int64_t i = 0; i < extras.size; ++i) sums_[extras.items[i]] = extras.values[i];
    const int64_t width = args_.width, count = best.size;
    best.size = 0;
    for (int64_t i = 0; i < count; ++i) {
      prefetch(args_.item + item_of(best.ranks[smaller(i + 8, count - 1)]) * width, width);
      const int64_t item = item_of(best.ranks[i]);
      const float score =
          dot(query, args_.item + item * width, width) + args_.bias[item] + sums_[item];
      if (score >= kLowest) best.ranks[best.size++] = rank_of(score, id_of(best.ranks[i]));
    }
    for (int64_t i = 0; i < extras.size; ++i) sums_[extras.items[i]] = 0;
  }

  const MixedTopkArgs& args_;
  const int64_t* const places_;
  const RoundedItems* const rounded_;
  const int64_t wanted_, stride_;
  RoundedQueries<kUsersABlock> rounding_;
  float *scores_, *queries_, *rounded_queries_, *sums_, *values_;
  const float* top_biases_ = nullptr;  // of each word
  bool* is_touched_;
  int32_t* listed_;
  Rank* ranks_;
};

// Ranks the users at `ats`, each among its `wanted` best items. Leaves there the ones that are in
// doubt, and returns their number.
int64_t rank_users(Context& context, const MixedTopkArgs& args, const int64_t* places,
                   const RoundedItems* rounded, int64_t wanted, int64_t* ats, int64_t count) {
  if (!count) return 0;
  const int64_t size = smaller(kUsersABlock, round_up(ceil_div(count, context.threads()), 8));
  const int64_t blocks = ceil_div(count, size);
  const int workers = workers_for(context, blocks, 1.0 * count * args.items * (args.width + 8));
  int64_t room = 0;
  for (int64_t first = 0; first < count; first += size) {
    int64_t terms = 0;
    for (int64_t i = first; i < smaller(first + size, count); ++i)
      terms += longest_list(args, ats[i]);
    room = larger(room, terms);
  }
  Ranker* rankers = scratch<Ranker>(context, workers);
  for (int worker = 0; worker < workers; ++worker) {
    new (rankers + worker)
        Ranker(context, args, places, rounded, wanted, smaller(size, count), room);
  }
  bool* is_in_doubt = scratch<bool>(context, args.count);
  for_tasks(context, workers, blocks, [&](int64_t block, int worker) {
    rankers[worker].rank(ats + block * size, smaller(size, count - block * size), is_in_doubt);
  });
  int64_t left = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (is_in_doubt[ats[i]]) ats[left++] = ats[i];
  }
  return left;
}

}  // namespace

void run(Context& context, const MixedTopkArgs& args) {
  const int64_t* places = places_of(context, args);
  int64_t *ats = scratch<int64_t>(context, args.count), count = args.count;
  for (int64_t at = 0; at < count; ++at) ats[at] = at;
  // Rounding the items must pay, and so must a dot product for each of the best.
  auto pays = [&](int64_t wanted) {
    return count >= 4 * kUsersABlock && args.items >= 32 * wanted;
  };
  const int64_t wanted = args.k + args.k / 4 + 8 + args.items / 2048;
  if (can_screen(args.width) && pays(wanted)) {
    const RoundedItems rounded(context, args);
    count = rank_users(context, args, places, &rounded, wanted, ats, count);
    if (pays(4 * wanted))
      count = rank_users(context, args, places, &rounded, 4 * wanted, ats, count);
  }
  rank_users(context, args, places, nullptr, smaller(args.k, args.items), ats, count);
}

}  // namespace disen::DISEN_BACKEND
