// Row normalisation: a group of lanes a row, and one pass over memory.
#include "unit/unit.cuh"

namespace disen::gpu {

void run(Context& context, const UnitArgs& args) {
  for_groups(context, args.rows, Group::covering(args.width),
             [=] __device__(int64_t row, Group group) {
               const float* x = args.x + row * args.width;
               const float inverse = inverse_norm(group.dot(x, x, args.width));
               if (group.lane() == 0) args.inverse_norm[row] = inverse;
               for (int64_t at = group.lane(); at < args.width; at += group.lanes) {
                 args.unit[row * args.width + at] = x[at] * inverse;
               }
             });
}

void run(Context& context, const UnitBackwardArgs& args) {
  for_groups(context, args.rows, Group::covering(args.width),
             [=] __device__(int64_t row, Group group) {
               if (args.count && row >= *args.count) return;
               const int64_t at = row * args.width;
               unit_backward_row(group, args.grad + at, args.unit + at, args.inverse_norm[row],
                                 args.width);
             });
}

}  // namespace disen::gpu
