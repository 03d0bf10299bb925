// Row normalisation: a group of lanes a row, and one pass over memory.
#include "common/device.cuh"
#include "unit/unit.h"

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
               const float* unit = args.unit + row * args.width;
               float* grad = args.grad + row * args.width;
               const float radial = group.dot(grad, unit, args.width);
               for (int64_t at = group.lane(); at < args.width; at += group.lanes) {
                 grad[at] = (grad[at] - unit[at] * radial) * args.inverse_norm[row];
               }
             });
}

}  // namespace disen::gpu
