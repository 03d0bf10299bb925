// Sums over each row's edges, balanced however skewed the degrees are.
//
// Tasks are equal stretches of rows plus edges. Popular items have thousands of edges: such a hub
// is cut into pieces that are added in a fixed order, so the bits do not depend on the threads.
#pragma once

#include <type_traits>

#include "common/csr.h"
#include "common/far_rows.h"
#include "common/workers.h"

namespace disen::DISEN_BACKEND {

constexpr int64_t kTaskEdges = 4096;  // also the longest piece of a row
constexpr int64_t kRowCost = 4;       // a row's overhead, in edges

constexpr auto kNoFinish = [](int64_t, int64_t, int) {};
constexpr auto kNoLater = [](int64_t, int64_t) {};
struct NoRun {};

class RowTasks {
 public:
  // `edge_work` and `row_work` are in the units of workers_for.
  RowTasks(Context& context, const Csr& graph, int64_t edge_work, int64_t row_work = 0)
      : RowTasks(context, graph, edge_work, row_work, 0) {}

  // For edges that each read a row of a table, `width` floats.
  static RowTasks gathering(Context& context, const Csr& graph, int64_t width,
                            int64_t row_work = 0) {
    return {context, graph, width * kStreamCost, row_work, width};
  }

  int workers() const { return workers_; }

  // piece(row, begin, end, slot) on every row, in pieces of at most kTaskEdges edges; then
  // whole(first, last, worker) on a task's rows that are no hubs. The slot is the task, or for a
  // far row the worker, whose later(row, slot) follows each piece but the row's first.
  //
  // run(first, last), if given, may stand for the pieces of rows that are all in one piece.
  template <class Piece, class WholeRows, class Later = decltype(kNoLater), class Run = NoRun>
  void visit(const Piece& piece, const WholeRows& whole, const Later& later = kNoLater,
             const Run& run = {}) const {
    const int64_t* offsets = graph_.offsets;
    far_.visit(context_, workers_, kTaskEdges,
               [&](int64_t row, int64_t begin, int64_t end, int worker) {
                 pieces(piece, row, row + 1, begin, end, worker, nullptr);
                 if (begin != offsets[row]) later(row, worker);
               });
    for_tasks(context_, workers_, tasks_, [&](int64_t task, int worker) {
      const int64_t first = first_row(task), last = first_row(task + 1);
      int64_t row = first, begin = offsets[first];
      if (first > 0) {  // a hub that began in an earlier task may have a piece here
        const int64_t skipped = round_up(task * kTaskEdges - position(first - 1), kTaskEdges);
        if (offsets[first - 1] + skipped < begin) begin = offsets[--row] + skipped;
      }
      // A hub is longer than a task, so one that begins here can only be the task's last row.
      const int64_t end = last > first && is_hub(last - 1) ? last - 1 : last;
      if constexpr (!std::is_same_v<Run, NoRun>) {
        if (!far_.flags()) {
          pieces(piece, row, first, begin, graph_.edges, task, nullptr);
          run(first, end);
          row = end, begin = offsets[end];
        }
      }
      pieces(piece, row, last, begin, graph_.edges, task, far_.flags());
      whole(first, end, worker);
    });
  }

  // piece(row, begin, end, into) writes the sum over those edges, `width` floats, to `into`.
  // finish(first, last, worker) then sees each row of `out` once, complete and still in cache.
  template <class Piece, class Finish, class Run = NoRun>
  void sum(float* out, int64_t width, const Piece& piece, const Finish& finish,
           const Run& run = {}) const {
    // A hub's first piece goes to the output; a task holds at most one later piece.
    const bool may_cut = graph_.edges > kTaskEdges;
    const bool has_later_pieces = may_cut || far_.flags();
    float* later = has_later_pieces ? scratch<float>(context_, tasks_ * width) : nullptr;
    visit(
        [=, offsets = graph_.offsets](int64_t row, int64_t begin, int64_t end,
                                      int64_t slot) DISEN_LAMBDA {
          piece(row, begin, end, begin == offsets[row] ? out + row * width : later + slot * width);
        },
        finish,
        [=](int64_t row, int64_t slot) {
          add_row(out + row * width, later + slot * width, 1, width);
        },
        run);
    for (int64_t task = 0; may_cut && task < tasks_; ++task) {
      const int64_t row = first_row(task + 1) - 1;
      if (row < first_row(task) || !is_hub(row)) continue;
      for (int64_t part = 1; !far_.has(row) && part < ceil_div(degree(row), kTaskEdges); ++part) {
        add_row(out + row * width, later + (task + part) * width, 1, width);
      }
      finish(row, row + 1, 0);
    }
  }

 private:
  RowTasks(Context& context, const Csr& graph, int64_t edge_work, int64_t row_work, int64_t width)
      : context_(context),
        graph_(graph),
        tasks_(ceil_div(position(graph.rows), kTaskEdges)),
        workers_(workers_for(context, tasks_,
                             1.0 * graph.edges * edge_work + 1.0 * graph.rows * row_work)),
        far_(context, graph, width),
        firsts_(tasks_ > 1 ? find_first_rows() : nullptr) {}

  // A piece of each row up to `last` that is not `skipped`, within the edges from `begin` to `end`.
  // Not inlined, or every kernel would be compiled twice.
  template <class Piece>
  __attribute__((noinline)) void pieces(const Piece& piece, int64_t row, int64_t last,
                                        int64_t begin, int64_t end, int64_t slot,
                                        const bool* skipped) const {
    const Piece local = piece;  // so that its captures can stay in registers across stores
    for (const int64_t* offsets = graph_.offsets; row < last; begin = offsets[++row]) {
      if (skipped && skipped[row]) continue;
      local(row, begin, smaller(smaller(begin + kTaskEdges, offsets[row + 1]), end), slot);
    }
  }

  int64_t position(int64_t row) const { return graph_.offsets[row] + row * kRowCost; }
  int64_t degree(int64_t row) const { return graph_.offsets[row + 1] - graph_.offsets[row]; }
  bool is_hub(int64_t row) const { return degree(row) > kTaskEdges; }

  // The first row that begins in or after a task.
  int64_t first_row(int64_t task) const { return firsts_ ? firsts_[task] : task * graph_.rows; }

  // Beforehand, and all in step with no branch, so that the searches' cache misses overlap.
  const int32_t* find_first_rows() const {
    int32_t* firsts = scratch<int32_t>(context_, tasks_ + 1);
    __builtin_memset(firsts, 0, (tasks_ + 1) * sizeof *firsts);
    for (int64_t step = int64_t{1} << (63 - __builtin_clzll(graph_.rows)); step; step /= 2) {
      for (int64_t task = 0; task <= tasks_; ++task) {
        const int64_t next = smaller(firsts[task] + step, graph_.rows);
        firsts[task] += (next - firsts[task]) * (position(next - 1) < task * kTaskEdges);
      }
    }
    return firsts;
  }

  Context& context_;
  const Csr graph_;
  const int64_t tasks_;
  const int workers_;
  const FarRows far_;
  const int32_t* const firsts_;  // [tasks + 1]; null for one task
};

}  // namespace disen::DISEN_BACKEND
