// Row normalisation: one pass over memory.
#include "unit/unit_cpu.h"

#include "common/workers.h"

namespace disen::DISEN_BACKEND {

void run(Context& context, const UnitArgs& args) {
  for_rows(context, args.rows, args.width, [=](int64_t row) {
    const float* x = args.x + row * args.width;
    args.inverse_norm[row] = inverse_norm(dot(x, x, args.width));
    scale_row(args.unit + row * args.width, x, args.inverse_norm[row], args.width);
  });
}

void run(Context& context, const UnitBackwardArgs& args) {
  for_rows(context, args.rows, args.width, [=](int64_t row) {
    const int64_t at = row * args.width;
    unit_backward_row(args.grad + at, args.unit + at, args.inverse_norm[row], args.width);
  });
}

}  // namespace disen::DISEN_BACKEND
