#include "common/sparse.cuh"

namespace disen::gpu {

Chosen choose(Context& context, const Csr& graph, Selection rows) {
  if (!rows.ids) return all_rows(graph);
  int32_t* first = scratch<int32_t>(context, graph.rows);
  const int64_t* order = rows.count ? context.sorting_order(rows.ids, rows.count) : nullptr;
  for_each(context, graph.rows, [=] __device__(int64_t row) { first[row] = -1; });
  for_each(context, rows.count, [=] __device__(int64_t at) {
    const int64_t row = rows.ids[order[at]];
    // As with torch's own indexing: to raise on the host would mean waiting for the device.
    assert(row >= 0 && row < graph.rows && "disen_ops: an id in rows= is out of range");
    if (at == 0 || rows.ids[order[at - 1]] != row) first[row] = at;
  });
  return {rows, order, first};
}

const float* merge_repeats(Context& context, const Chosen& chosen, const float* values,
                           int64_t width) {
  const Selection rows = chosen.rows;
  if (!rows.ids) return values;
  float* merged = scratch<float>(context, rows.count * width);
  for_groups(
      context, rows.count, Group::covering(width), [=] __device__(int64_t start, Group group) {
        const int64_t row = rows.ids[chosen.order[start]];
        if (chosen.first[row] != start) return;
        for (int64_t column = group.lane(); column < width; column += group.lanes) {
          float sum = 0;
          for (int64_t at = start; at < rows.count && rows.ids[chosen.order[at]] == row; ++at) {
            sum += values[chosen.order[at] * width + column];
          }
          merged[start * width + column] = sum;
        }
      });
  return merged;
}

}  // namespace disen::gpu
