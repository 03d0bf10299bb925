// Splitting CPU work over torch's threads so that the result never depends on their timing.
#pragma once

#include "common/shares.h"
#include "common/simd.h"

namespace disen::DISEN_BACKEND {

// Work is counted in multiply-adds of a dense product; a value streamed from memory costs more.
constexpr int64_t kStreamCost = 8;

// How many workers `tasks` tasks deserve: waking a thread takes as long as a small product.
inline int workers_for(const Context& context, int64_t tasks, double work) {
  constexpr double kWorthAThread = 200'000;
  const int64_t most = larger(1, smaller(context.threads(), tasks));
  return work >= most * kWorthAThread ? most : larger(1, work / kWorthAThread);
}

// body(task, worker). A worker runs its own stretch of the tasks in order, which suits its cache,
// and then helps the others with theirs. Results must not depend on who runs a task.
template <class Body>
void for_tasks(Context& context, int workers, int64_t tasks, const Body& body) {
  constexpr int kMostStretches = 64;
  struct alignas(64) {
    int64_t next, end;
  } stretches[kMostStretches];
  const int count = smaller(workers, kMostStretches);
  for (int i = 0; i < count; ++i) stretches[i] = {tasks * i / count, tasks * (i + 1) / count};
  for_workers(context, workers, [&](int worker) {
    for (int i = 0; i < count; ++i) {
      auto& [next, end] = stretches[(worker + i) % count];
      for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < end;)
        body(task, worker);
    }
  });
}

// body(row) for rows that each stream `width` values.
template <class Body>
void for_rows(Context& context, int64_t rows, int64_t width, const Body& body) {
  const int workers = workers_for(context, rows, 1.0 * rows * width * kStreamCost);
  for_shares(context, workers, rows, [&](int64_t first, int64_t last, int) {
    for (int64_t row = first; row < last; ++row) body(row);
  });
}

// One array for each worker, on cache lines of its own.
template <class T = float>
class PerWorker {
 public:
  PerWorker(Context& context, int workers, int64_t count)
      : stride_(round_up(count, 64)),
        data_(count ? scratch<T>(context, workers * stride_) : nullptr) {}
  T* operator[](int worker) const { return data_ + worker * stride_; }

 private:
  int64_t stride_;
  T* data_;
};

// Adds the workers' [rows, stride] sums, in worker order, into out [rows, width].
inline void add_workers(Context& context, const PerWorker<>& sums, int workers, int64_t rows,
                        int64_t stride, float* out, int64_t width) {
  for_rows(context, rows, width * workers, [&](int64_t row) {
    scale_row(out + row * width, sums[0] + row * stride, 1, width);
    for (int worker = 1; worker < workers; ++worker) {
      add_row(out + row * width, sums[worker] + row * stride, 1, width);
    }
  });
}

}  // namespace disen::DISEN_BACKEND
