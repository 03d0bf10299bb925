// Reaches the kernels that have no CUDA twin, and so no place in a back end's table.
#pragma once

#include "bindings/backends.h"
#include "bindings/call.h"
#include "masked_encoder/masked_encoder.h"
#include "neighbours/neighbours.h"

namespace disen {

#define DISEN_DECLARE_FOR(isa)                          \
  namespace isa {                                       \
  void run(Context&, const MaskedEncoderArgs&);         \
  void run(Context&, const MaskedEncoderBackwardArgs&); \
  void run(Context&, const SparseTopkArgs&);            \
  void run(Context&, const MixedTopkArgs&);             \
  }
DISEN_DECLARE_FOR(baseline)
DISEN_DECLARE_FOR(avx2)
DISEN_DECLARE_FOR(avx512)
#undef DISEN_DECLARE_FOR

template <class Args>
void run_on_cpu(Call& call, const Args& args) {
#ifdef __x86_64__
  const std::string isa = current_isa();
  if (isa == "avx512") return avx512::run(call, args);
  if (isa == "avx2") return avx2::run(call, args);
#endif
  baseline::run(call, args);
}

}  // namespace disen
