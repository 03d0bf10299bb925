// torch.ops.disen: the ops that build a graph on a CPU, and search one. Their callers, in
// graph/csr.py and data/sampling.py, have their twins in torch.
#include "bindings/counting_sort.h"

namespace disen {
namespace {

const int32_t* ids_of(Call& call, const Tensor& ids, const char* name, int64_t count) {
  call.require(ids.is_cpu(), "ids must be on the CPU");
  return call.input<int32_t>(ids, name, {count});
}

auto reader(const int32_t* ids) {
  return [=](int64_t at) { return ids[at]; };
}

Tensor integers(const Call& call, int64_t count) {
  return call.empty({count}, true, ScalarType::Int);
}

// Sorts edges by column, stably: the offsets, rows and weights, the order, and its inverse.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> transpose_edges(Tensor rows, Tensor cols,
                                                                   Optional weight, int64_t width) {
  Call call("transpose_edges", cols);
  const int64_t count = cols.numel();
  const int32_t* row = ids_of(call, rows, "rows", count);
  const float* value = weight ? call.input(*weight, "weight", {count}) : nullptr;
  const CountingSort sort(call, count, width, reader(ids_of(call, cols, "cols", count)));
  const Tensor sources = integers(call, count), places = integers(call, count);
  int32_t *from = data<int32_t>(sources), *to = data<int32_t>(places);
  sort.deal(from, [=](int64_t) {
    return [=](int64_t place, int64_t at) { from[place] = at, to[at] = place; };
  });
  const Tensor t_rows = integers(call, count), t_weight = call.empty({count}, weight.has_value());
  for_places(
      call, count,
      [=, ids = data<int32_t>(t_rows), values = data(t_weight)](int64_t first, int64_t last, int) {
        for (int64_t place = first; place < last; ++place) ids[place] = row[from[place]];
        for (int64_t place = first; value && place < last; ++place)
          values[place] = value[from[place]];
      });
  return {sort.offsets, t_rows, t_weight, sources, places};
}

// Whether the pairs rise strictly, by `major` and then by `minor`.
bool pairs_rise(const int32_t* major, const int32_t* minor, int64_t count) {
  const auto falls = [=](int64_t at) -> int {
    return (major[at] < major[at - 1]) |
           ((major[at] == major[at - 1]) & (minor[at] <= minor[at - 1]));
  };
  constexpr int kStretch = 64;  // of a fixed length and with no branch, so that it is vectorised
  int64_t at = 1;
  int any = 0;
  for (; !any && at + kStretch <= count; at += kStretch) {
    for (int i = 0; i < kStretch; ++i) any |= falls(at + i);
  }
  for (; !any && at < count; ++at) any = falls(at);
  return !any;
}

// For distinct pairs that come sorted, where each major id starts; for any others, nothing.
Tensor sorted_offsets(Tensor major, Tensor minor, int64_t size) {
  Call call("sorted_offsets", major);
  const int64_t count = major.numel();
  const int32_t* ids = ids_of(call, major, "major", count);
  if (!pairs_rise(ids, ids_of(call, minor, "minor", count), count))
    return call.empty({0}, true, ScalarType::Long);
  call.require(size >= 0 && size <= INT32_MAX, "sizes must be below 2^31");
  call.require(!count || (ids[0] >= 0 && ids[count - 1] < size), "an id is out of range");
  // Counting would wait on its own stores, as equal ids come together.
  const Tensor offsets = call.empty({size + 1}, true, ScalarType::Long);
  int64_t* ends = data<int64_t>(offsets);
  std::fill_n(ends, size + 1, 0);
  for (int64_t at = 0; at < count; ++at) ends[ids[at] + int64_t{1}] = at + 1;
  for (int64_t id = 0, end = 0; id < size; ++id) ends[id + 1] = end = larger(end, ends[id + 1]);
  return offsets;
}

// Sorts pairs by row and then column, stably: the rows' offsets, the columns, the order, and in
// that order which pairs are no repeats.
std::tuple<Tensor, Tensor, Tensor, Tensor> sort_pairs(Tensor rows, Tensor cols, int64_t height,
                                                      int64_t width) {
  Call call("sort_pairs", rows);
  const int64_t count = rows.numel();
  const int32_t* row = ids_of(call, rows, "rows", count);
  const CountingSort by_column(call, count, width, reader(ids_of(call, cols, "cols", count)));
  struct Edge {
    int32_t row, source;
  };
  Edge* edges = scratch<Edge>(call, count);
  by_column.deal(edges, [=](int64_t) {
    return [=](int64_t place, int64_t at) { edges[place] = {row[at], static_cast<int32_t>(at)}; };
  });
  const CountingSort by_row(call, count, height, [=](int64_t at) { return edges[at].row; });
  const Tensor sorted = integers(call, count), sources = integers(call, count);
  int32_t *to = data<int32_t>(sorted), *from = data<int32_t>(sources);
  by_row.deal(to, [=, ends = data<int64_t>(by_column.offsets) + 1](int64_t first) {
    int32_t col = std::upper_bound(ends, ends + width, first) - ends;
    return [=](int64_t place, int64_t at) mutable {
      while (ends[col] <= at) ++col;
      to[place] = col, from[place] = edges[at].source;
    };
  });
  const Tensor is_first = call.empty({count}, true, ScalarType::Bool);
  bool* flags = data<bool>(is_first);
  for (int64_t at = 1; at < count; ++at) flags[at] = to[at] != to[at - 1];
  for (const int64_t* start = data<int64_t>(by_row.offsets); *start < count; ++start)
    flags[*start] = true;
  return {by_row.offsets, sorted, sources, is_first};
}

// Each edge's row, counted from the first of the offsets.
Tensor edge_rows(Tensor offsets) {
  Call call("edge_rows", offsets);
  const int64_t rows = offsets.numel() - 1;
  call.require(offsets.is_cpu() && rows >= 0 && rows <= INT32_MAX, "offsets must be a graph's");
  const int64_t* starts = call.input<int64_t>(offsets, "offsets", {rows + 1});
  call.require(starts[0] >= 0 && std::is_sorted(starts, starts + rows + 1), "offsets must rise");
  const Tensor out = integers(call, starts[rows] - starts[0]);
  for_places(call, rows, [=, ids = data<int32_t>(out)](int64_t first, int64_t last, int) {
    for (int64_t row = first; row < last; ++row)
      std::fill(ids + (starts[row] - starts[0]), ids + (starts[row + 1] - starts[0]), row);
  });
  return out;
}

// For each of `rows`, the n-th column, from 0, where it has no edge; or -1 where it has no more.
Tensor nth_absent(Tensor rows, Tensor n, Tensor offsets, Tensor cols, int64_t width) {
  Call call("nth_absent", rows);
  call.require(rows.is_cpu(), "rows must be on the CPU");
  const Csr graph = call.csr(offsets, cols, width);
  const Selection asked = call.selection(rows, graph.rows);
  const int64_t* wanted = call.input<int64_t>(n, "n", {asked.count});
  const Tensor out = call.empty({asked.count}, true, ScalarType::Long);
  const auto start = [=](int64_t row) {
    return std::clamp<int64_t>(graph.offsets[row], 0, graph.edges);
  };
  for_places(call, asked.count, [=, found = data<int64_t>(out)](int64_t first, int64_t last, int) {
    for (int64_t at = first; at < last; ++at) {
      __builtin_prefetch(graph.cols + start(asked.ids[smaller(at + 8, last - 1)]));
      const int64_t begin = start(asked.ids[at]), degree = start(asked.ids[at] + 1) - begin;
      // cols[i] - i columns are absent before a row's edge i. The search has no branch to miss.
      int64_t passed = 0;
      for (int64_t left = degree; left > 0; left /= 2) {
        const int64_t probe = passed + left / 2;
        passed += (left - left / 2) & -int64_t{graph.cols[begin + probe] - probe <= wanted[at]};
      }
      found[at] = wanted[at] < width - degree ? wanted[at] + passed : -1;
    }
  });
  return out;
}

}  // namespace

DISEN_OP(transpose_edges,
         "(Tensor rows, Tensor cols, Tensor? weight, int width) -> (Tensor, Tensor, Tensor, "
         "Tensor, Tensor)")
DISEN_OP(sorted_offsets, "(Tensor major, Tensor minor, int size) -> Tensor")
DISEN_OP(sort_pairs,
         "(Tensor rows, Tensor cols, int height, int width) -> (Tensor, Tensor, Tensor, Tensor)")
DISEN_OP(edge_rows, "(Tensor offsets) -> Tensor")
DISEN_OP(nth_absent, "(Tensor rows, Tensor n, Tensor offsets, Tensor cols, int width) -> Tensor")

}  // namespace disen
