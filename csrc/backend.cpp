// The table of one back end's kernels, compiled once for each.
#include "backend.h"

namespace disen::DISEN_BACKEND {

#define DISEN_DECLARE(Args) void run(Context&, const Args&);
DISEN_KERNELS(DISEN_DECLARE)

#define DISEN_POINTER(Args) run,
#ifdef DISEN_LANES
DISEN_FUSED_KERNELS(DISEN_DECLARE)
extern const Backend kBackend{DISEN_KERNELS(DISEN_POINTER) DISEN_FUSED_KERNELS(DISEN_POINTER)};
#else  // the one symbol that the CUDA library exports
extern "C" __attribute__((visibility("default")))
const Backend disen_cuda_backend{DISEN_KERNELS(DISEN_POINTER)};
#endif

}  // namespace disen::DISEN_BACKEND
