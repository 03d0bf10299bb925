// The sparse product, for kernels that fuse it with their own work.
#pragma once

#include "common/row_sums.h"

namespace disen::DISEN_BACKEND {

struct SparseProduct {
  Csr graph;
  int64_t heads, width;
  const float* weight;
  const float* x;
  float* out;
  bool add = false;        // on top of what out holds
  bool is_halved = false;  // whether x is in bfloat16, as EdgeWalk reads it. That needs one head
};

using FinishRows = void (*)(const void* closure, int64_t first, int64_t last, int worker);
void multiply(const RowTasks& tasks, const SparseProduct& product, FinishRows finish = nullptr,
              const void* closure = nullptr);

// finish(first, last, worker) sees each row of the result once, while it is in cache.
template <class Finish>
void multiply(const RowTasks& tasks, const SparseProduct& product, const Finish& finish) {
  multiply(
      tasks, product,
      [](const void* closure, int64_t first, int64_t last, int worker) {
        (*static_cast<const Finish*>(closure))(first, last, worker);
      },
      &finish);
}

}  // namespace disen::DISEN_BACKEND
