// A sparse product that keeps each row's k largest entries, and never holds more than one row.
//
// One load and one store for each pair of edges set the speed. A row is summed into a dense array.
// If it has touched much of that, the array is scanned in vectors; else the same edges are walked
// again. Entries that reach a bar join a pool, which is cut back, raising the bar, when it fills.
#include "common/workers.h"
#include "neighbours/neighbours.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr int64_t kRowsATask = 8, kListsAhead = 4;

// Positive floats order as their bits do.
DISEN_INLINE int32_t bits_of(float value) { return __builtin_bit_cast(int32_t, value); }

class Candidates {
 public:
  Candidates(int32_t* keys, int32_t* cols, int64_t k, int64_t capacity)
      : keys_(keys), cols_(cols), k_(k), capacity_(capacity) {}

  float bar() const { return __builtin_bit_cast(float, bar_); }

  DISEN_INLINE void offer(float value, int32_t col) {
    keys_[size_] = bits_of(value), cols_[size_] = col;
    size_ += bits_of(value) >= bar_;
    if (size_ == capacity_) cut();
  }

  int64_t write(float scale, int32_t* cols, float* values) {
    if (size_ > k_) cut();
    for (int64_t i = 0; i < size_; ++i) {
      cols[i] = cols_[i], values[i] = scale * __builtin_bit_cast(float, keys_[i]);
    }
    return size_;
  }

 private:
  // The highest threshold from `low` on that k or more candidates reach. Counting takes whole
  // vectors and no branch, so bisection is quicker than partitioning.
  template <class Reaches>
  int32_t threshold(int64_t low, int64_t high, int64_t& reached, Reaches reaches) const {
    while (reached > k_ && low < high) {
      const int32_t middle = (low + high + 1) >> 1;
      int32_t count = 0;
      for (int64_t i = 0; i < size_; ++i) count += reaches(keys_[i], cols_[i], middle);
      count >= k_ ? (reached = count, low = middle) : high = middle - 1;
    }
    return low;
  }

  // Keeps exactly k.
  void cut() {
    int32_t top = 0, top_col = 0;
    for (int64_t i = 0; i < size_; ++i) {
      top = keys_[i] > top ? keys_[i] : top, top_col = cols_[i] > top_col ? cols_[i] : top_col;
    }
    int64_t reached = size_, kept = 0;
    const int32_t bar = bar_ =
        threshold(bar_, top, reached, [](int32_t key, int32_t, int32_t at) { return key >= at; });
    const auto stays = [bar](int32_t key, int32_t col, int32_t at) {
      return (key > bar) | ((key == bar) & (-col >= at));
    };
    const int32_t tie = threshold(-top_col, 0, reached, stays);
    for (int64_t i = 0, size = size_; i < size; ++i) {
      const int32_t key = keys_[i], col = cols_[i];
      keys_[kept] = key, cols_[kept] = col;
      kept += stays(key, col, tie);
    }
    size_ = kept;
  }

  int32_t *const keys_, *const cols_;
  const int64_t k_, capacity_;
  int64_t size_ = 0;
  int32_t bar_ = bits_of(__FLT_MIN__);
};

// Adds a row of the product to `sums`, and returns the number of its terms.
int64_t add_terms(const SparseTopkArgs& args, int64_t row, float* __restrict sums) {
  const Weighted &a = args.a, &b = args.b;
  int64_t terms = 0;
  for (int64_t edge = a.offsets[row], end = a.offsets[row + 1]; edge < end; ++edge) {
    if (edge + 2 * kListsAhead < a.edges) {
      __builtin_prefetch(b.offsets + a.cols[edge + 2 * kListsAhead]);
      const int64_t* ahead = b.offsets + a.cols[edge + kListsAhead];
      for (int64_t at = ahead[0], stop = smaller(ahead[1], at + 256); at < stop; at += 16) {
        __builtin_prefetch(b.cols + at);
      }
    }
    const int32_t inner = a.cols[edge];
    const float scale = args.inner_scale[inner] * weight_at(a, edge);
    if (scale == 0) continue;
    const int64_t first = b.offsets[inner], count = b.offsets[inner + 1] - first;
    const int32_t* cols = b.cols + first;
    if (const float* weight = b.weight) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) sums[cols[i]] += scale * weight[first + i];
    } else {
#pragma GCC unroll 8
      for (int64_t i = 0; i < count; ++i) sums[cols[i]] += scale;
    }
    terms += count;
  }
  return terms;
}

// These two offer every sum, and leave it zero.
void scan(const SparseTopkArgs& args, float* sums, Candidates& best) {
  for_vectors(args.b.columns, [&](int64_t at, auto part) DISEN_LAMBDA {
    const Vec values = load(sums + at) * part.load(args.column_scale + at);
    store(sums + at, Vec{});
    uint32_t passed = ~lanes_above(splat(best.bar()), values) & ((1u << kLanes) - 1);
    for (; passed; passed &= passed - 1) {
      best.offer(values[__builtin_ctz(passed)], at + __builtin_ctz(passed));
    }
  });
}

void revisit(const SparseTopkArgs& args, int64_t row, float* sums, Candidates& best) {
  const Weighted &a = args.a, &b = args.b;
  for (int64_t edge = a.offsets[row]; edge < a.offsets[row + 1]; ++edge) {
    const int32_t inner = a.cols[edge];
    if (args.inner_scale[inner] == 0) continue;
    for (int64_t at = b.offsets[inner], end = b.offsets[inner + 1]; at < end; ++at) {
      const int32_t col = b.cols[at];
      best.offer(sums[col] * args.column_scale[col], col);
      sums[col] = 0;
    }
  }
}

// Where each row may write. A short row gets little room, so that little memory is touched.
const int64_t* row_starts(Context& context, const SparseTopkArgs& args) {
  const Weighted &a = args.a, &b = args.b;
  int64_t* starts = scratch<int64_t>(context, a.rows + 1);
  starts[0] = 0;
  for (int64_t row = 0; row < a.rows; ++row) {
    const int64_t most = args.row_scale[row] == 0 ? 0 : args.k;
    int64_t terms = 0;
    for (int64_t edge = a.offsets[row]; edge < a.offsets[row + 1] && terms < most; ++edge) {
      terms += b.offsets[a.cols[edge] + 1] - b.offsets[a.cols[edge]];
    }
    starts[row + 1] = starts[row] + smaller(terms, most);
  }
  return starts;
}

// Moves the rows together, and turns their counts, in offsets[row + 1], into offsets.
void close_up(const SparseTopkArgs& args, const int64_t* starts) {
  args.offsets[0] = 0;
  for (int64_t row = 0; row < args.a.rows; ++row) {
    const int64_t to = args.offsets[row], from = starts[row], count = args.offsets[row + 1];
    if (count && to < from) {
      __builtin_memmove(args.cols + to, args.cols + from, count * sizeof(int32_t));
      __builtin_memmove(args.values + to, args.values + from, count * sizeof(float));
    }
    args.offsets[row + 1] += to;
  }
}

}  // namespace

void run(Context& context, const SparseTopkArgs& args) {
  const int64_t rows = args.a.rows, columns = args.b.columns, capacity = 4 * args.k + 256;
  const int64_t tasks = ceil_div(rows, kRowsATask), padded = round_up(columns, kLanes);
  const int workers = workers_for(context, tasks, 64.0 * kStreamCost * args.a.edges);
  const PerWorker<> sums(context, workers, padded);
  const PerWorker<int32_t> keys(context, workers, capacity), cols(context, workers, capacity);
  for (int worker = 0; padded && worker < workers; ++worker) clear(sums[worker], padded);
  const int64_t* starts = row_starts(context, args);
  int64_t* counts = args.offsets + 1;

  for_tasks(context, workers, tasks, [&](int64_t task, int worker) {
    for (int64_t row = task * kRowsATask; row < smaller(rows, (task + 1) * kRowsATask); ++row) {
      counts[row] = 0;
      const int64_t start = starts[row];
      if (start == starts[row + 1]) continue;
      const int64_t terms = add_terms(args, row, sums[worker]);
      if (args.skips_diagonal && row < columns) sums[worker][row] = 0;
      Candidates best(keys[worker], cols[worker], args.k, capacity);
      terms * 4 > columns ? scan(args, sums[worker], best) : revisit(args, row, sums[worker], best);
      counts[row] = best.write(args.row_scale[row], args.cols + start, args.values + start);
    }
  });
  close_up(args, starts);
}

}  // namespace disen::DISEN_BACKEND
