#include "bindings/exceptions.h"

#ifdef DISEN_RETHROWS
#include <cstdio>
#include <stdexcept>
#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace disen {
namespace {

// A C++ library's own headers throw through these functions, so every version of it exports them.
#ifdef _WIN32
constexpr char kThrowInvalidArgument[] = "?_Xinvalid_argument@std@@YAXPEBD@Z";
constexpr char kThrowRuntimeError[] = "?_Xruntime_error@std@@YAXPEBD@Z";
void* find(const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(GetModuleHandleA("msvcp140.dll"), name));
}
#else
constexpr char kThrowInvalidArgument[] = "_ZSt24__throw_invalid_argumentPKc";
constexpr char kThrowRuntimeError[] = "_ZSt21__throw_runtime_errorPKc";
void* find(const char* name) { return dlsym(dlopen("libstdc++.so.6", RTLD_LAZY), name); }
#endif

struct Failure {
  const char* thrower;
  char message[1024];
};

// Never inlined, because the new exception must pass no frame with a handler or a destructor.
__attribute__((noinline)) bool attempt(Boxed op, StableIValue* stack, uint64_t inputs,
                                       uint64_t outputs, Failure& failure) {
  try {
    op(stack, inputs, outputs);
    return true;
  } catch (const std::exception& error) {
    const bool is_invalid = dynamic_cast<const std::invalid_argument*>(&error);
    failure.thrower = is_invalid ? kThrowInvalidArgument : kThrowRuntimeError;
    std::snprintf(failure.message, sizeof failure.message, "%s", error.what());
    return false;
  }
}

}  // namespace

void call_and_rethrow(Boxed op, StableIValue* stack, uint64_t inputs, uint64_t outputs) {
  Failure failure;
  if (attempt(op, stack, inputs, outputs, failure)) return;
  reinterpret_cast<void (*)(const char*)>(find(failure.thrower))(failure.message);
}

}  // namespace disen
#endif
