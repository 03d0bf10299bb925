// A back end is one implementation of every kernel: `void run(Context&, const Args&)` for each
// argument type below, in a namespace of its own. Kernels take raw pointers to contiguous float32
// data, which the bindings have checked, and write every element of their outputs.
#pragma once

#include "affinity_walk/affinity_walk.h"
#include "contrast/contrast.h"
#include "edges/edges.h"
#include "intent_aggregate/intent_aggregate.h"
#include "intent_attention/intent_attention.h"
#include "inter_domain_loss/inter_domain_loss.h"
#include "masked_encoder/masked_encoder.h"
#include "masked_propagate/masked_propagate.h"
#include "neighbours/neighbours.h"
#include "propagate/propagate.h"
#include "softmax_loss/softmax_loss.h"
#include "topk/topk.h"
#include "unit/unit.h"

#define DISEN_KERNELS(X)         \
  X(UnitArgs)                    \
  X(UnitBackwardArgs)            \
  X(PropagateArgs)               \
  X(PropagateBackwardArgs)       \
  X(EdgeSumArgs)                 \
  X(EdgeSpreadArgs)              \
  X(EdgeSoftmaxArgs)             \
  X(RoutingArgs)                 \
  X(RoutingBackwardArgs)         \
  X(MaskedPropagateArgs)         \
  X(MaskedPropagateBackwardArgs) \
  X(IntentAttentionArgs)         \
  X(IntentAttentionBackwardArgs) \
  X(IntentAggregateArgs)         \
  X(IntentAggregateBackwardArgs) \
  X(ContrastArgs)                \
  X(SoftmaxLossArgs)             \
  X(AffinityWalkArgs)            \
  X(WalkMeanArgs)                \
  X(InterDomainArgs)             \
  X(TopkArgs)                    \
  X(SparseTopkArgs)              \
  X(MixedTopkArgs)

// The fused encoder saves a CPU's trips to memory. A GPU runs its parts, so its entries are null.
#define DISEN_FUSED_KERNELS(X) X(MaskedEncoderArgs) X(MaskedEncoderBackwardArgs)

namespace disen {

struct Backend {
#define DISEN_ENTRY(Args) void (*run_##Args)(Context&, const Args&);
  DISEN_KERNELS(DISEN_ENTRY)
  DISEN_FUSED_KERNELS(DISEN_ENTRY)
#undef DISEN_ENTRY
};

}  // namespace disen
