#ifdef __MINGW32__
#include "bindings/exceptions.h"

#include <windows.h>

namespace disen {

// These two are how the headers of MSVC's library throw, so every version of it exports them.
void throw_as_msvc(bool is_invalid_argument, const char* message) {
  const char* name = is_invalid_argument ? "?_Xinvalid_argument@std@@YAXPEBD@Z"
                                         : "?_Xruntime_error@std@@YAXPEBD@Z";
  const FARPROC thrower = GetProcAddress(GetModuleHandleA("msvcp140.dll"), name);
  reinterpret_cast<void (*)(const char*)>(reinterpret_cast<void*>(thrower))(message);
}

}  // namespace disen
#endif
