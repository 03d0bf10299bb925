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

void add_later_pieces(Context& context, const RowSums& job, const float* later) {
  const int64_t stride = job.heads * job.width;
  for_groups(context, job.chosen.rows.count, Group::covering(stride / 4),
             [=] __device__(int64_t place, Group group) {
               const Piece piece = Piece::first_of(job.graph, row_at(job.chosen.rows, place));
               const int64_t end = job.graph.offsets[piece.row + 1];
               for (int64_t column = group.lane(); piece.end < end && column < stride;
                    column += group.lanes) {
                 float sum = 0;
                 for (int64_t window = piece.end / kPiece; window * kPiece < end; ++window) {
                   sum += later[window * stride + column];
                 }
                 job.out[place * stride + column] += sum;
               }
             });
}

}  // namespace disen::gpu
