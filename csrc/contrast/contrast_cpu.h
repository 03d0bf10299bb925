// The parts of InfoNCE that other CPU kernels build on.
#pragma once

#include "common/softmax.h"
#include "contrast/rounded_keys_cpu.h"

namespace disen::DISEN_BACKEND {

// After a sweep that kept its weights.
void push_keys(Keys keys, const Push& push, float scale, const Normaliser& norm, const Sweep& work);

}  // namespace disen::DISEN_BACKEND
