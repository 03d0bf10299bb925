// DISEN_BOX is TORCH_BOX, with exceptions that torch can catch.
//
// On Windows, torch is built by MSVC, which cannot catch what MinGW throws: the process would end.
// So there an exception is caught where it leaves an op, and MSVC's own library throws it anew.
#pragma once

#include <torch/csrc/stable/library.h>

#ifdef __MINGW32__
#include <cstdio>
#include <stdexcept>

namespace disen {

// As MSVC's std::invalid_argument, or else its std::runtime_error.
void throw_as_msvc(bool is_invalid_argument, const char* message);

template <auto kBoxed>
void rethrowing(StableIValue* stack, uint64_t inputs, uint64_t outputs) {
  char message[1024];  // no destructor may be pending when the other exception passes
  bool is_invalid_argument;
  try {
    return kBoxed(stack, inputs, outputs);
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    is_invalid_argument = dynamic_cast<const std::invalid_argument*>(&error);
  }
  throw_as_msvc(is_invalid_argument, message);
}

}  // namespace disen

#define DISEN_BOX(function) disen::rethrowing<&TORCH_BOX(function)>
#else
#define DISEN_BOX(function) TORCH_BOX(function)
#endif
