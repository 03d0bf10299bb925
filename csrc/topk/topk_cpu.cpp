// Top-k inner products, with a block of queries across the vector lanes and no score matrix.
//
// Arithmetic sets the speed. Scores are compared in registers with a bar that k of a query's items
// have already reached. The few that pass meet the exclusions and join a pool, which is cut back,
// raising the bar, whenever it fills. With fewer blocks than threads, the items are split as well.
// A few queries would leave most lanes idle, so they take plain dot products. Many are screened in
// integers first, and take those dot products only for what passes.
#include "common/row.h"
#include "common/softmax.h"
#include "topk/pool_cpu.h"
#include "topk/screen_cpu.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr int64_t kItemChunk = 64, kItemsAhead = 16;
constexpr int64_t kLaneSumCost = 8;  // in multiply-adds

// The running best of one block of queries.
class Block {
 public:
  void start(const TopkArgs& args, int64_t first, Rank* ranks, int64_t capacity, Pool* pools) {
    const Csr& exclude = args.exclude;
    count = smaller(kBlock, args.queries - first), queries = args.query + first * args.width;
    k_ = args.k, capacity_ = capacity, pools_ = pools, live_ = (uint64_t{1} << count) - 1;
    for (int lane = 0; lane < kBlock; ++lane) {
      bar[lane] = lane < count ? __builtin_nanf("") : __builtin_huge_valf();
      if (lane >= count) continue;
      pools[lane] = {ranks + lane * capacity, 0, nullptr, nullptr};
      if (!exclude.offsets) continue;
      pools[lane].excluded = exclude.cols + exclude.offsets[first + lane];
      pools[lane].excluded_end = exclude.cols + exclude.offsets[first + lane + 1];
    }
  }

  // Offers a chunk of items to V vectors of the queries across `lanes`, from `lane` on.
  template <int V>
  void offer(Keys chunk, int64_t first_item, const float* lanes, int lane) {
    constexpr int kWidth = V * kLanes;
    alignas(64) float scores[kItemChunk * kWidth];
    uint64_t hits = 0;  // a bit an item: a branch here would be unpredictable
    Ints below;
    product<V>(chunk.count, chunk.width, chunk.by_key(), {lanes + lane, kBlock},
               [&](int64_t item, int v, Vec score) DISEN_LAMBDA {
                 if constexpr (V == 1) {  // so few queries wait on memory, not arithmetic
                   prefetch(chunk.data + (item + kItemsAhead) * chunk.stride, chunk.width);
                 }
                 store(scores + item * kWidth + v * kLanes, score);
                 const Ints fails = score <= load(bar + lane + v * kLanes);
                 below = v ? below & fails : fails;
                 if (v == V - 1) hits |= uint64_t{!all_lanes(below)} << item;
               });
    for (; hits; hits &= hits - 1) {
      const int item = __builtin_ctzll(hits);
      const float* row = scores + item * kWidth;
      uint64_t passed = 0;
      DISEN_UNROLL
      for (int at = 0; at < kWidth; at += kLanes) {
        passed |= uint64_t{lanes_above(load(row + at), load(bar + lane + at))} << at;
      }
      for (passed &= live_ >> lane; passed; passed &= passed - 1) {
        const int at = __builtin_ctzll(passed);
        consider(lane + at, first_item + item, row[at]);
      }
    }
  }

  // Offers a chunk of items to one query, which lies along the lanes.
  template <class Rows>
  void offer_to_one(Keys chunk, int64_t first_item, Rows rows, int lane) {
    const auto own = rows.hold(queries + lane * rows.width());
    for (int64_t item = 0; item < chunk.count; ++item) {
      const float* row = chunk.data + item * rows.width();
      if (lane == 0) rows.fetch(row + kItemsAhead * rows.width());
      const float score = rows.dot(own, row);
      if (!(score <= bar[lane])) consider(lane, first_item + item, score);
    }
  }

  // Offers pairs that passed a screen, each item * 64 + lane. Returns how many then fell short.
  int64_t offer_pairs(Keys chunk, int64_t first_item, uint16_t* pairs, int64_t found) {
    float scores[kItemChunk * kBlock];
    int64_t kept = 0;
    with_rows(chunk.width, [&](auto rows) {
      for (int64_t i = 0; i < found; ++i) {
        const uint32_t pair = pairs[i], lane = pair % 64;
        const float score = rows.dot(rows.hold(queries + lane * rows.width()),
                                     chunk.data + pair / 64 * rows.width());
        pairs[kept] = pair, scores[kept] = score;
        kept += !(score <= bar[lane]);
      }
    });
    for (int64_t i = 0; i < kept; ++i)
      consider(pairs[i] % 64, first_item + pairs[i] / 64, scores[i]);
    return found - kept;
  }

  void write(const TopkArgs& args, int64_t first) {
    for (int lane = 0; lane < count; ++lane) pools_[lane].write(args, first + lane);
  }

  alignas(64) float bar[kBlock];  // NaN, which everything passes, until the first cut
  const float* queries;
  int64_t count;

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
    bar[lane] = score_of(pool.ranks[pool.size - 1]);
  }

  int64_t k_, capacity_;
  Pool* pools_;
  uint64_t live_;
};

int64_t capacity_of(const TopkArgs& args) { return smaller(2 * args.k + 4, args.items + 1); }

// Offers the chunks from `from` to `to` in float32. `lanes` has room for [width, kBlock].
void offer_chunks(const TopkArgs& args, Block& block, int64_t from, int64_t to, float* lanes) {
  const int64_t width = args.width;
  const Keys items{args.item, args.items, width, width};
  if (args.queries <= smaller(4, width / (ceil_div(width, kLanes) + kLaneSumCost))) {
    return with_rows(width, [&](auto rows) {
      for (int64_t item = from * kItemChunk; item < to * kItemChunk; item += kItemChunk) {
        for (int lane = 0; lane < block.count; ++lane)
          block.offer_to_one(items.slice(item, kItemChunk), item, rows, lane);
      }
    });
  }
  to_lanes(block.queries, width, block.count, width, lanes, kBlock);
  for (int64_t item = from * kItemChunk; item < to * kItemChunk; item += kItemChunk) {
    const Keys part = items.slice(item, kItemChunk);
    for (int lane = 0; lane < block.count; lane += kPanel) {
      block.count - lane <= kLanes ? block.offer<1>(part, item, lanes, lane)
                                   : block.offer<kPanelVectors>(part, item, lanes, lane);
    }
  }
}

constexpr int64_t kGroup = 8;  // blocks that share a chunk while its floats are in the cache

// A block that scores a chunk in integers, and a chunk later in float32 the pairs that passed.
// Their rows are fetched meanwhile.
class ScreenedBlock {
 public:
  // `lanes` has room for the rounded queries, and so has `spare`.
  void prepare(const TopkArgs& args, float* lanes, float* spare) {
    const int64_t depth = packed_width(args.width);
    queries_.round(block.queries, args.width, block.count, args.width, spare);
    to_lanes(spare, depth, block.count, depth, lanes, kBlock);
    lanes_ = lanes, patience_ = kBlock * (16 * args.k + args.items / 64);
  }

  // Scores that the integers cannot tell apart all pass. Such a block is better off in float32.
  bool has_given_up() const { return patience_ < 0; }

  void screen(Keys chunk, int64_t first_item, const float* rounded, Rounding rounding) {
    settle();
    if (has_given_up()) return;
    constexpr int kVectors = DotIntegers::kVectors;
    alignas(64) uint64_t passed[kItemChunk] = {};  // a bit a lane
    for (int lane = 0; lane < block.count; lane += kVectors * kLanes) {
      Ints bounds[kVectors];
      for (int v = 0, at = lane; v < kVectors; ++v, at += kLanes) {
        bounds[v] = queries_.bound(at, load(block.bar + at), rounding);
      }
      char* bytes = reinterpret_cast<char*>(passed) + lane / 8;
      auto compare = [&](int64_t item, int v, Vec score) DISEN_LAMBDA {
        const uint32_t bits = DotIntegers::above((Ints)score, bounds[v]);
        __builtin_memcpy(bytes + 8 * item + v * kLanes / 8, &bits, kLanes / 8);
      };
      product<kVectors, DotIntegers>(chunk.count, ceil_div(chunk.width, DotIntegers::kPacked),
                                     {rounded, packed_width(chunk.width), 1},
                                     {lanes_ + lane, kBlock}, compare);
    }
    chunk_ = chunk, first_item_ = first_item;
    list(passed);
  }

  void settle() {
    patience_ -= block.offer_pairs(chunk_, first_item_, pairs_, found_);
    if (!has_given_up()) patience_ += kBlock * kItemChunk / 32;
    found_ = 0;
  }

  Block block;

 private:
  // With few branches, which would be unpredictable.
  void list(const uint64_t* passed) {
    const uint64_t live = (uint64_t{1} << block.count) - 1;
    uint64_t items = 0;
    for (int item = 0; item < kItemChunk; ++item) items |= uint64_t{passed[item] != 0} << item;
    int64_t found = 0;
    for (; items; items &= items - 1) {
      const int item = __builtin_ctzll(items);
      prefetch(chunk_.data + item * chunk_.width, chunk_.width);
      uint64_t lanes = passed[item] & live;
      do {
        DISEN_UNROLL
        for (int i = 0; i < 3; ++i, lanes &= lanes - 1) {
          pairs_[found] = item * 64 + __builtin_ctzll(lanes | uint64_t{1} << 63);
          found += lanes != 0;
        }
      } while (lanes);
    }
    found_ = found;
  }

  RoundedQueries<kBlock> queries_;
  const float* lanes_;
  Keys chunk_{};
  int64_t patience_, first_item_ = 0, found_ = 0;
  uint16_t pairs_[kItemChunk * kBlock + 1];
};

// Rounding the items must pay, and so must a dot product for each of some k log(items / k) passes.
bool is_worth_screening(const TopkArgs& args, int workers) {
  return can_screen(args.width) &&
         args.queries > kBlock * larger(workers - 1, 4 / DotIntegers::kPacked) &&
         args.items >= 128 * (args.k + 8);
}

void run_screened(Context& context, const TopkArgs& args, int workers) {
  const int64_t width = args.width, depth = packed_width(width), capacity = capacity_of(args);
  const int64_t blocks = ceil_div(args.queries, kBlock), chunks = ceil_div(args.items, kItemChunk);
  const int64_t tasks = smaller(blocks, round_up(ceil_div(blocks, kGroup), workers));
  const Keys items{args.item, args.items, width, width};
  float* rounded = scratch<float>(context, args.items * depth);
  Rounding* roundings = scratch<Rounding>(context, chunks);
  for_rows(context, chunks, kItemChunk * width, [&](int64_t chunk) {
    const Keys part = items.slice(chunk * kItemChunk, kItemChunk);
    roundings[chunk] = round_rows(part.data, part.count, width, DotIntegers::kBias,
                                  rounded + chunk * kItemChunk * depth);
  });

  const PerWorker<> buffers(context, workers, (kGroup * depth + width) * kBlock);
  const PerWorker<Rank> ranks(context, workers, kGroup * kBlock * capacity);
  const PerWorker<Pool> pools(context, workers, kGroup * kBlock);
  for_tasks(context, workers, tasks, [&](int64_t task, int worker) {
    const int64_t first = blocks * task / tasks, count = blocks * (task + 1) / tasks - first;
    float *lanes = buffers[worker], *spare = lanes + kGroup * depth * kBlock;
    ScreenedBlock group[kGroup];
    auto start = [&](int64_t i) {
      group[i].block.start(args, (first + i) * kBlock, ranks[worker] + i * kBlock * capacity,
                           capacity, pools[worker] + i * kBlock);
    };
    for (int64_t i = 0; i < count; ++i) {
      start(i);
      group[i].prepare(args, lanes + i * depth * kBlock, spare);
    }
    for (int64_t chunk = 0, item = 0; chunk < chunks; ++chunk, item += kItemChunk) {
      for (int64_t i = 0; i < count; ++i) {
        group[i].screen(items.slice(item, kItemChunk), item, rounded + item * depth,
                        roundings[chunk]);
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      group[i].settle();
      if (group[i].has_given_up()) start(i), offer_chunks(args, group[i].block, 0, chunks, spare);
      group[i].block.write(args, (first + i) * kBlock);
    }
  });
}

}  // namespace

void run(Context& context, const TopkArgs& args) {
  const int64_t width = args.width, capacity = capacity_of(args);
  const int64_t blocks = ceil_div(args.queries, kBlock), chunks = ceil_div(args.items, kItemChunk);
  const int workers = workers_for(
      context, blocks * chunks,
      1.0 * smaller(4 * args.queries, round_up(args.queries, kLanes)) * args.items * width);
  if (is_worth_screening(args, workers)) return run_screened(context, args, workers);
  const int64_t splits = larger(1, workers / blocks), most = smaller(kBlock, args.queries);
  // With split items there are no more tasks than workers, and each task keeps its pools.
  // One allocation holds it all, as another would be felt by a single query.
  const int64_t lane_bytes = width * kBlock * sizeof(float), pool_bytes = most * sizeof(Pool);
  const PerWorker<char> memory(context, workers,
                               lane_bytes + pool_bytes + most * capacity * sizeof(Rank));
  auto pools = [&](int64_t home) { return reinterpret_cast<Pool*>(memory[home] + lane_bytes); };

  for_tasks(context, workers, blocks * splits, [&](int64_t task, int worker) {
    const int64_t first = task / splits * kBlock, split = task % splits;
    Pool* own = pools(splits > 1 ? task : worker);
    Block block;
    block.start(args, first, reinterpret_cast<Rank*>(own + most), capacity, own);
    offer_chunks(args, block, chunks * split / splits, chunks * (split + 1) / splits,
                 reinterpret_cast<float*>(memory[worker]));
    if (splits == 1) block.write(args, first);
  });

  if (splits == 1) return;
  const PerWorker<Rank> merged(context, workers, splits * capacity);
  for_tasks(context, workers, args.queries, [&](int64_t query, int worker) {
    Pool all{merged[worker], 0, nullptr, nullptr};
    for (int64_t split = 0; split < splits; ++split) {
      const Pool& pool = pools(query / kBlock * splits + split)[query % kBlock];
      __builtin_memcpy(all.ranks + all.size, pool.ranks, pool.size * sizeof(Rank));
      all.size += pool.size;
    }
    all.write(args, query);
  });
}

}  // namespace disen::DISEN_BACKEND
