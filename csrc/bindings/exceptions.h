// DISEN_BOX is TORCH_BOX, with exceptions that torch can catch.
//
// torch uses MSVC's C++ library on Windows and GNU's on Linux. An exception of another library,
// such as MinGW's or libc++, would end the process when it reached torch's code. In such a build it
// is caught where it leaves an op, and torch's own library throws it anew.
#pragma once

#include <torch/csrc/stable/library.h>

#if defined(__MINGW32__) || (defined(__linux__) && defined(_LIBCPP_VERSION))
#define DISEN_RETHROWS

namespace disen {

using Boxed = void (*)(StableIValue* stack, uint64_t inputs, uint64_t outputs);
void call_and_rethrow(Boxed op, StableIValue* stack, uint64_t inputs, uint64_t outputs);

template <Boxed kOp>
void rethrowing(StableIValue* stack, uint64_t inputs, uint64_t outputs) {
  call_and_rethrow(kOp, stack, inputs, outputs);
}

}  // namespace disen

#define DISEN_BOX(function) disen::rethrowing<&TORCH_BOX(function)>
#else
#define DISEN_BOX(function) TORCH_BOX(function)
#endif
