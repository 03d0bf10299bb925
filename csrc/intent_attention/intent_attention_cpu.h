// Intent attention, for kernels that have it as a step.
#pragma once

#include "intent_attention/intent_attention.h"

namespace disen::DISEN_BACKEND {

void run(Context& context, const IntentAttentionArgs& args);
// The backward pass, with x's gradient added to what grad_x holds.
void add_attention_gradient(Context& context, const IntentAttentionBackwardArgs& args);

}  // namespace disen::DISEN_BACKEND
