// Long rows whose neighbours lie all over a table that is far larger than the cache.
//
// Row by row, each of their edges would wait for main memory. So they advance together, through
// one block of the table after another, and each block is read from there once.
#pragma once

#include "common/csr.h"
#include "common/workers.h"

namespace disen::DISEN_BACKEND {

class FarRows {
 public:
  // `width` is that of the table; 0 for no table. Only it and the graph decide.
  FarRows(Context& context, const Csr& graph, int64_t width)
      : graph_(graph), block_(width ? larger(1, kBlockBytes / (4 * width)) : INT32_MAX) {
    if (graph.columns < kFewestBlocks * block_ || graph.edges < kReadings * graph.columns) return;
    rows_ = scratch<int32_t>(context, graph.rows);
    is_far_ = scratch<bool>(context, graph.rows);
    int64_t edges = 0;
    for (int64_t row = 0; row < graph.rows; ++row) {
      const int64_t begin = graph.offsets[row], degree = graph.offsets[row + 1] - begin;
      const int64_t blocks = degree < kFewestBlocks * kEdgesABlock
                                 ? 0
                                 : (graph.cols[begin + degree - 1] - graph.cols[begin]) / block_;
      is_far_[row] = blocks >= kFewestBlocks && degree >= blocks * kEdgesABlock;
      if (is_far_[row]) rows_[count_++] = row, edges += degree;
    }
    if (edges < kReadings * graph.columns) count_ = 0;
    if (count_) done_ = scratch<int32_t>(context, count_);
  }

  // Whether each row is one; null if none is.
  const bool* flags() const { return count_ ? is_far_ : nullptr; }
  bool has(int64_t row) const { return count_ && is_far_[row]; }

  // piece(row, begin, end, worker) on each of these rows in order, at most `longest` edges a time.
  template <class Piece>
  void visit(Context& context, int workers, int64_t longest, const Piece& piece) const {
    if (!count_) return;
    __builtin_memset(done_, 0, count_ * sizeof *done_);
    for (int64_t bound = block_; bound - block_ < graph_.columns; bound += block_) {
      for_tasks(context, workers, ceil_div(count_, kTaskRows), [&](int64_t task, int worker) {
        const int64_t last = smaller((task + 1) * kTaskRows, count_);
        for (int64_t at = task * kTaskRows; at < last; ++at) {
          const int64_t next = smaller(at + 1, last - 1);
          prefetch((const float*)graph_.cols + graph_.offsets[rows_[next]] + done_[next], 64);
          const int64_t row = rows_[at], start = graph_.offsets[row];
          int64_t begin = start + done_[at];
          const int64_t end = first_from(bound, begin, graph_.offsets[row + 1]);
          for (; begin < end; begin += longest)
            piece(row, begin, smaller(begin + longest, end), worker);
          done_[at] = end - start;
        }
      });
    }
  }

 private:
  static constexpr int64_t kBlockBytes = 12 << 20, kFewestBlocks = 3;
  // A row pays for each block that it enters, and a block pays only if it is read several times.
  static constexpr int64_t kEdgesABlock = 16, kReadings = 4;
  static constexpr int64_t kTaskRows = 32;

  // The first edge whose column is `bound` or more. It is near, so the search goes by cache lines.
  int64_t first_from(int64_t bound, int64_t edge, int64_t end) const {
    while (edge + 16 <= end && graph_.cols[edge + 15] < bound) edge += 16;
    while (edge < end && graph_.cols[edge] < bound) ++edge;
    return edge;
  }

  const Csr graph_;
  const int64_t block_;  // columns
  int32_t *rows_ = nullptr, *done_ = nullptr;
  bool* is_far_ = nullptr;
  int64_t count_ = 0;
};

}  // namespace disen::DISEN_BACKEND
