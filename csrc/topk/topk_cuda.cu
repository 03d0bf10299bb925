// Top-k inner products, with no score matrix. A block takes 64 queries and a stretch of the items.
//
// Arithmetic sets the speed. Scores are compared in registers with each query's k-th best so far.
// The few that pass go through shared memory to one thread a query, which keeps a heap.
#include "common/pairs.cuh"
#include "topk/topk.h"

namespace disen::gpu {

// Puts a rank in place of a min-heap's root.
__device__ inline void replace_root(Rank* heap, int64_t size, Rank rank) {
  int64_t hole = 0;
  for (int64_t child = 1; child < size; child = 2 * hole + 1) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (heap[child] >= rank) break;
    heap[hole] = heap[child];
    hole = child;
  }
  heap[hole] = rank;
}

__device__ inline bool has_edge(const Csr& graph, int64_t row, int64_t col) {
  if (!graph.offsets) return false;
  int64_t low = graph.offsets[row];
  const int64_t end = graph.offsets[row + 1];
  for (int64_t high = end; low < high;) {
    const int64_t middle = (low + high) / 2;
    graph.cols[middle] < col ? low = middle + 1 : high = middle;
  }
  return low < end && graph.cols[low] == col;
}

struct Offers {
  float scores[kTile][kTile + 1];
  unsigned long long passed[kTile];  // a bit an item
  float bar[kTile];                  // NaN, which everything passes, until the heap is full
};

// heaps is [queries, splits, kept].
__global__ void __launch_bounds__(kThreads)
    offer_kernel(TopkArgs args, Splits splits, int64_t kept, Rank* heaps) {
  unsigned index = blockIdx.x;
  const int64_t split = next_index(index, splits.count),
                end = smaller(args.items, (split + 1) * splits.length);
  const Table queries{args.query, args.queries, 1, args.width},
      items{args.item, end, 1, args.width};
  Pairs pairs{0, int64_t{index} * kTile, split * splits.length};
  Offers& offers = shared<Offers>();
  // Every fourth thread keeps a heap, so that all the warps share that work.
  const int own = threadIdx.x / (kThreads / kTile);
  const bool keeps = threadIdx.x % (kThreads / kTile) == 0;
  const int64_t query = pairs.first_query + own;
  Rank* heap =
      keeps && query < args.queries ? heaps + (query * splits.count + split) * kept : nullptr;
  for (int64_t place = 0; heap && place < kept; ++place) heap[place] = 0;
  if (keeps) offers.bar[own] = score_of(0);

  for (; pairs.first_key < end; pairs.first_key += kTile) {
    const Cells<> scores = pairs.scores(queries, items);
    __syncthreads();
    unsigned long long passed = 0;
    scores.each([&](int i, int j) {
      const int row = scores.row(i), column = scores.column(j);
      if (pairs.key(j) < end && !(scores.at[i][j] <= offers.bar[row])) {
        offers.scores[row][column] = scores.at[i][j];
        passed |= 1ull << column;
      }
      if (j < kEach - 1) return;
      passed = Group{kSide}.reduce(
          passed, [](unsigned long long a, unsigned long long b) { return a | b; });
      if (Group{kSide}.lane() == 0) offers.passed[row] = passed;
      passed = 0;
    });
    __syncthreads();
    for (unsigned long long rest = heap ? offers.passed[own] : 0; rest; rest &= rest - 1) {
      const int column = __ffsll(rest) - 1;
      const Rank rank = rank_of(offers.scores[own][column], pairs.first_key + column);
      if (rank < heap[0] || has_edge(args.exclude, query, pairs.first_key + column)) continue;
      replace_root(heap, kept, rank);
      offers.bar[own] = score_of(heap[0]);
    }
  }
}

void run(Context& context, const TopkArgs& args) {
  const int64_t tiles = ceil_div(args.queries, kTile),
                kept = larger(1, smaller(args.k, args.items));
  // One thread merges a query's heaps, so they must stay few.
  const Splits splits(larger(tiles, smaller(512, kept)), args.items);
  Rank* heaps = scratch<Rank>(context, args.queries * splits.count * kept);
  launch(context, offer_kernel, tiles * splits.count, args, splits, kept, heaps);
  for_each(context, args.queries, [=] __device__(int64_t query) {
    Rank* heap = heaps + query * splits.count * kept;
    for (int64_t at = kept; at < splits.count * kept; ++at) {
      if (heap[at] > heap[0]) replace_root(heap, kept, heap[at]);
    }
    for (int64_t place = args.k - 1; place >= 0; --place) {
      write_place(place < kept ? heap[0] : 0, args.scores + query * args.k + place,
                  args.ids + query * args.k + place);
      if (place < kept) replace_root(heap, place, heap[place]);
    }
  });
}

}  // namespace disen::gpu
