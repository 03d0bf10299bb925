// The parts of the sparse product that other CUDA kernels build on.
#pragma once

#include "common/sparse.cuh"
#include "propagate/propagate.h"

namespace disen::gpu {

void run(Context& context, const PropagateArgs& args);

// Writes grad_x, or with `add` adds to it, from a grad whose repeats are already merged.
void pull_back(Context& context, const PropagateBackwardArgs& args, const Chosen& chosen, bool add);

}  // namespace disen::gpu
