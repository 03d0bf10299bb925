// Top-k inner products, with a block of queries across the vector lanes and no score matrix.
//
// Arithmetic sets the speed. Scores are compared in registers with a bar that k of a query's items
// have already reached. The few that pass meet the exclusions and join a pool, which is cut back,
// raising the bar, whenever it fills. With fewer blocks than threads, the items are split as well.
// A few queries would leave most lanes idle, so they take plain dot products.
#include "common/row.h"
#include "common/softmax.h"
#include "topk/topk.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr int64_t kItemChunk = 64, kItemsAhead = 16;
constexpr int64_t kLaneSumCost = 8;  // in multiply-adds

DISEN_INLINE void exchange(Rank& a, Rank& b) {
  const Rank old = a;
  a = b, b = old;
}

// Moves the ranks above a pivot before it, and returns its place. The loop has no branch to miss.
int64_t partition(Rank* ranks, int64_t count) {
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

// Puts the best `wanted` ranks first, in falling order.
void sort_best(Rank* ranks, int64_t count, int64_t wanted) {
  while (count > 1 && wanted > 0) {
    const int64_t pivot = partition(ranks, count);
    sort_best(ranks, pivot, wanted);
    ranks += pivot + 1, count -= pivot + 1, wanted -= pivot + 1;
  }
}

// Keeps the best k ranks or a few more, with the worst of them last. Returns how many.
int64_t cut_back(Rank* ranks, int64_t count, int64_t k) {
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

// The running best of one block of queries.
class Block {
 public:
  Block(const TopkArgs& args, int64_t first, int64_t count, Rank* ranks, int64_t capacity,
        Pool* pools)
      : k_(args.k), capacity_(capacity), pools_(pools), live_((uint64_t{1} << count) - 1) {
    const Csr& exclude = args.exclude;
    for (int lane = 0; lane < kBlock; ++lane) {
      bar_[lane] = lane < count ? __builtin_nanf("") : __builtin_huge_valf();
      if (lane >= count) continue;
      pools[lane] = {ranks + lane * capacity, 0, nullptr, nullptr};
      if (!exclude.offsets) continue;
      pools[lane].excluded = exclude.cols + exclude.offsets[first + lane];
      pools[lane].excluded_end = exclude.cols + exclude.offsets[first + lane + 1];
    }
  }

  // Offers a chunk of items to V vectors of queries, from `lane` on.
  template <int V>
  void offer(Keys chunk, int64_t first_item, const float* queries, int lane) {
    constexpr int kWidth = V * kLanes;
    alignas(64) float scores[kItemChunk * kWidth];
    uint64_t hits = 0;  // a bit an item: a branch here would be unpredictable
    Ints below;
    product<V>(chunk.count, chunk.width, chunk.by_key(), {queries + lane, kBlock},
               [&](int64_t item, int v, Vec score) DISEN_LAMBDA {
                 if constexpr (V == 1) {  // so few queries wait on memory, not arithmetic
                   prefetch(chunk.data + (item + kItemsAhead) * chunk.stride, chunk.width);
                 }
                 store(scores + item * kWidth + v * kLanes, score);
                 const Ints fails = score <= load(bar_ + lane + v * kLanes);
                 below = v ? below & fails : fails;
                 if (v == V - 1) hits |= uint64_t{!all_lanes(below)} << item;
               });
    for (; hits; hits &= hits - 1) {
      const int item = __builtin_ctzll(hits);
      const float* row = scores + item * kWidth;
      uint64_t passed = 0;
      DISEN_UNROLL
      for (int at = 0; at < kWidth; at += kLanes) {
        passed |= uint64_t{lanes_above(load(row + at), load(bar_ + lane + at))} << at;
      }
      for (passed &= live_ >> lane; passed; passed &= passed - 1) {
        const int at = __builtin_ctzll(passed);
        consider(lane + at, first_item + item, row[at]);
      }
    }
  }

  // Offers a chunk of items to one query, which lies along the lanes.
  template <class Rows>
  void offer_to_one(Keys chunk, int64_t first_item, Rows rows, const float* query, int lane) {
    const auto own = rows.hold(query);
    for (int64_t item = 0; item < chunk.count; ++item) {
      const float* row = chunk.data + item * rows.width();
      if (lane == 0) rows.fetch(row + kItemsAhead * rows.width());
      const float score = rows.dot(own, row);
      if (!(score <= bar_[lane])) consider(lane, first_item + item, score);
    }
  }

 private:
  DISEN_INLINE void consider(int lane, int64_t item, float score) {
    Pool& pool = pools_[lane];
    // Items come in rising order, and so do exclusions.
    while (pool.excluded < pool.excluded_end && *pool.excluded <= item) {
      if (*pool.excluded++ == item) return;
    }
    pool.ranks[pool.size++] = rank_of(score, item);
    if (pool.size < capacity_) return;
    pool.size = cut_back(pool.ranks, pool.size, k_);
    bar_[lane] = score_of(pool.ranks[pool.size - 1]);
  }

  alignas(64) float bar_[kBlock];  // NaN, which everything passes, until the first cut
  const int64_t k_, capacity_;
  Pool* const pools_;
  const uint64_t live_;
};

}  // namespace

void run(Context& context, const TopkArgs& args) {
  const int64_t width = args.width, capacity = smaller(2 * args.k + 4, args.items + 1);
  const int64_t blocks = ceil_div(args.queries, kBlock), chunks = ceil_div(args.items, kItemChunk);
  const int workers = workers_for(context, blocks * chunks,
                                  1.0 * round_up(args.queries, kLanes) * args.items * width);
  const int64_t splits = larger(1, workers / blocks);
  const PerWorker<> queries(context, workers, width * kBlock);
  // With split items there are no more tasks than workers, and each task keeps its pools.
  const PerWorker<Rank> ranks(context, workers, smaller(kBlock, args.queries) * capacity);
  const PerWorker<Pool> pools(context, workers, kBlock);
  const Keys items{args.item, args.items, width, width};
  const bool few = args.queries <= smaller(4, width / (ceil_div(width, kLanes) + kLaneSumCost));

  for_tasks(context, workers, blocks * splits, [&](int64_t task, int worker) {
    const int64_t first = task / splits * kBlock, split = task % splits;
    const int64_t count = smaller(kBlock, args.queries - first), home = splits > 1 ? task : worker;
    to_lanes(args.query + first * width, width, count, width, queries[worker], kBlock);
    Block block(args, first, count, ranks[home], capacity, pools[home]);
    for (int64_t chunk = chunks * split / splits; chunk < chunks * (split + 1) / splits; ++chunk) {
      const int64_t item = chunk * kItemChunk;
      const Keys part = items.slice(item, kItemChunk);
      if (few) {
        with_rows(width, [&](auto rows) {
          for (int lane = 0; lane < count; ++lane)
            block.offer_to_one(part, item, rows, args.query + (first + lane) * width, lane);
        });
        continue;
      }
      for (int lane = 0; lane < count; lane += kPanel) {
        count - lane <= kLanes ? block.offer<1>(part, item, queries[worker], lane)
                               : block.offer<kPanelVectors>(part, item, queries[worker], lane);
      }
    }
    for (int lane = 0; splits == 1 && lane < count; ++lane)
      pools[home][lane].write(args, first + lane);
  });

  if (splits == 1) return;
  const PerWorker<Rank> merged(context, workers, splits * capacity);
  for_tasks(context, workers, args.queries, [&](int64_t query, int worker) {
    Pool all{merged[worker], 0, nullptr, nullptr};
    for (int64_t split = 0; split < splits; ++split) {
      const Pool& pool = pools[query / kBlock * splits + split][query % kBlock];
      __builtin_memcpy(all.ranks + all.size, pool.ranks, pool.size * sizeof(Rank));
      all.size += pool.size;
    }
    all.write(args, query);
  });
}

}  // namespace disen::DISEN_BACKEND
