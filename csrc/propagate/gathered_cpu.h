// A table as gathers read it: itself, or a copy in bfloat16, which halves their traffic. Sums stay
// in float32.
#pragma once

#include "common/edge_walk.h"
#include "propagate/propagate_cpu.h"

namespace disen::DISEN_BACKEND {

class Gathered {
 public:
  // For tables with a row for each of the graph's columns, and at most `widest` floats in each.
  Gathered(Context& context, const Csr& graph, int64_t widest, bool bf16)
      : context_(context),
        rows_(graph.columns),
        widest_(widest),
        may_halve_(bf16 && graph.edges >= kEdgesARow * rows_) {}

  // Takes a table in place of the last. visit(row) sees each row as it passes through the cache.
  template <class Visit>
  void hold(const float* table, int64_t width, const Visit& visit) {
    width_ = width, table_ = is_halved() ? copy() : table;
    for_rows(context_, rows_, width, [&](int64_t row) {
      if (is_halved()) copy_row(row, table + row * width);
      visit(row);
    });
  }

  void hold(const float* table, int64_t width) {
    width_ = width, table_ = table;
    if (is_halved()) hold(table, width, [](int64_t) {});
  }

  // The same for a table whose rows from `cut` on may lie elsewhere.
  void hold(const float* top, int64_t cut, const float* bottom, int64_t width) {
    if (bottom == top + cut * width) return hold(top, width);
    width_ = width, table_ = copy();
    for_rows(context_, rows_, width, [&](int64_t row) {
      copy_row(row, row < cut ? top + row * width : bottom + (row - cut) * width);
    });
  }

  // body(walk, the table as that walk reads it)
  template <class Body>
  void walk(const Csr& graph, const Body& body) const {
    auto on_table = [&](const auto walk) { body(walk, table_); };
    is_halved() ? with_halved_walk(graph, width_, on_table) : with_walk(graph, width_, on_table);
  }

  // out = A @ table, or with `add` out += that.
  SparseProduct product(const Csr& graph, const float* weight, float* out, bool add = false) const {
    return {graph, 1, width_, weight, table_, out, add, is_halved()};
  }

 private:
  static constexpr int64_t kEdgesARow = 8;  // the copy costs about as much as it saves on these

  bool is_halved() const { return may_halve_ && width_ % kHalvedUnit == 0; }

  float* copy() {
    float*& memory = is_halved() ? halves_ : joined_;
    if (!memory) memory = scratch<float>(context_, rows_ * widest_ / (is_halved() ? 2 : 1));
    return memory;
  }

  DISEN_INLINE void copy_row(int64_t row, const float* from) const {
    if (!is_halved()) return scale_row(joined_ + row * width_, from, 1, width_);
    float* to = halves_ + row * width_ / 2;
    for (const float* end = from + width_; from < end; from += 2 * kLanes, to += kLanes) {
      store(to, pack_halves(load(from), load(from + kLanes)));
    }
  }

  Context& context_;
  const int64_t rows_, widest_;
  const bool may_halve_;
  int64_t width_ = 0;
  const float* table_ = nullptr;
  float *halves_ = nullptr, *joined_ = nullptr;
};

}  // namespace disen::DISEN_BACKEND
