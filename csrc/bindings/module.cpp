// The C functions that disen_ops/native.py calls. Loading the library registers torch.ops.disen.
// Nothing in it uses Python's API, so one build serves every version of Python.
#include "bindings/backends.h"

#ifdef _WIN32
#define DISEN_EXPORT extern "C" __declspec(dllexport)
#else
#define DISEN_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace disen {

DISEN_EXPORT const char* disen_isa_name(int index) { return isa_name(index); }
DISEN_EXPORT const char* disen_current_isa() { return current_isa().c_str(); }
DISEN_EXPORT void disen_use_isa(int index) { use_isa(index); }
DISEN_EXPORT void disen_add_isa(const char* name, const Backend* kernels) {
  add_isa(name, kernels);
}
DISEN_EXPORT void disen_use_cuda(const Backend* kernels, StreamGetter get_stream) {
  use_cuda(kernels, get_stream);
}

}  // namespace disen
