// A sparse product that keeps each row's k largest entries, in time that grows with its terms.
//
// Each warp has one dense row, for many rows of the product in turn. It sums a row's terms there,
// and then visits them again to take each sum out, which leaves zeros for the next. Rows are
// written k places apart, and closed up at the end.
#include <float.h>

#include "common/reduce.cuh"
#include "neighbours/terms.cuh"
#include "topk/select.cuh"

namespace disen::gpu {

struct Pruning {
  SparseTopkArgs args;  // whose cols and values are the spaced ones
  int64_t warps, size;  // size is as in Selecting
  float* sums;          // [warps, columns], zeros
  Rank* spare;          // [warps, 2 size], where shared memory is too small
  int32_t* counts;      // [rows]
};

// A block is one warp. With a kShared of 0 it selects in `spare`.
template <int kShared>
__global__ void __launch_bounds__(kWarp, 1) prune_kernel(Pruning job) {
  const SparseTopkArgs& args = job.args;
  const SparseProduct product{args.a, args.b, args.inner_scale};
  float* sums = job.sums + blockIdx.x * args.b.columns;
  Rank* ranks = job.spare + blockIdx.x * job.size * 2;
  if constexpr (kShared > 0) ranks = shared<Rank[2 * kShared]>();
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < args.a.rows; row += job.warps) {
    const float scale = args.row_scale[row];
    int count = 0;
    const auto write = [&](Rank rank) {
      const unsigned writing = __ballot_sync(kAllLanes, rank != 0);
      const int64_t at = row * args.k + count + lanes_before(writing);
      if (rank) args.cols[at] = id_of(rank), args.values[at] = scale * score_of(rank);
      count += __popc(writing);
    };
    if (scale != 0) {
      const bool all_fit = smaller(product.add(row, sums), args.b.columns) <= args.k;
      Best best(ranks, all_fit ? 0 : job.size, args.k);
      product.each(row, [&](const Terms& terms) {
        const auto found = terms.read(sums), factors = terms.read(args.column_scale);
        unrolled<Terms::kCount>([&](int i) {
          const int col = terms.cols[i];
          if (col >= 0) sums[col] = 0;
          const float value = found.at[i] * factors.at[i];
          const bool is_skipped = args.skips_diagonal && col == row;
          const Rank rank = is_skipped ? 0 : rank_above(FLT_MIN, value, col);
          all_fit ? write(rank) : best.offer(rank);
        });
      });
      if (!all_fit) best.settle();
#pragma unroll 1
      for (int64_t at = lane(); !all_fit && at < round_up(args.k, kWarp); at += kWarp) {
        write(at < args.k ? ranks[at] : 0);
      }
    }
    if (lane() == 0) job.counts[row] = count;
  }
}

// offsets [rows + 1] gets the running sum of the counts.
void add_up(Context& context, const int32_t* counts, int64_t rows, int64_t* offsets) {
  for_warps(context, 1, [=] __device__(unsigned) {
    int64_t total = 0;
#pragma unroll 1
    for (int64_t first = 0; first <= rows; first += kWarp) {
      const int64_t row = first + lane();
      const unsigned own = row < rows ? counts[row] : 0;
      unsigned sum = own;
      unrolled<5>([&](int round) {
        const unsigned before = __shfl_sync(kAllLanes, sum, (lane() - (1 << round)) & (kWarp - 1));
        if (lane() >= 1 << round) sum += before;
      });
      if (row <= rows) offsets[row] = total + sum - own;
      total += __shfl_sync(kAllLanes, sum, kWarp - 1);
    }
  });
}

void run(Context& context, const SparseTopkArgs& args) {
  constexpr int64_t kMostSums = 1 << 26, kFewestWarps = 64, kEnoughWarps = 2048;
  constexpr int kShared = 1024;
  const int64_t rows = args.a.rows, columns = args.b.columns, k = args.k;
  const int64_t affordable = larger(kFewestWarps, kMostSums / larger(columns, 1));
  Pruning job{args, smaller(rows, smaller(affordable, kEnoughWarps))};
  job.size = Best::size_for(k < columns ? k : 1);
  job.sums = scratch<float>(context, job.warps * columns);
  job.spare = scratch<Rank>(context, job.size > kShared ? job.warps * 2 * job.size : 0);
  job.counts = scratch<int32_t>(context, rows);
  job.args.cols = scratch<int32_t>(context, rows * k);
  job.args.values = scratch<float>(context, rows * k);
  fill(context, job.sums, job.warps * columns, 0);
  launch_blocks(context, job.size <= kShared ? prune_kernel<kShared> : prune_kernel<0>, job.warps,
                kWarp, job);
  add_up(context, job.counts, rows, args.offsets);
  for_warps(context, rows, [=] __device__(int64_t row) {
#pragma unroll 1
    for (int64_t at = lane(); at < job.counts[row]; at += kWarp) {
      args.cols[args.offsets[row] + at] = job.args.cols[row * k + at];
      args.values[args.offsets[row] + at] = job.args.values[row * k + at];
    }
  });
}

}  // namespace disen::gpu
