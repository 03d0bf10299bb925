#include "bindings/backends.h"

#include <dlfcn.h>

#include <atomic>
#include <stdexcept>

namespace disen {

namespace baseline {
extern const Backend kBackend;
}
namespace avx2 {
extern const Backend kBackend;
}
namespace avx512 {
extern const Backend kBackend;
}

namespace {

struct Isa {
  std::string name;
  const Backend* backend;
};

std::vector<Isa>& isas() {
  static std::vector<Isa> found = [] {
    std::vector<Isa> list;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
        list.push_back({"avx512", &avx512::kBackend});
      }
      list.push_back({"avx2", &avx2::kBackend});
    }
#endif
    list.push_back({"baseline", &baseline::kBackend});
    return list;
  }();
  return found;
}

std::atomic<size_t> chosen{0};
const Backend* cuda_kernels = nullptr;
int32_t (*get_cuda_stream)(int32_t, void**) = nullptr;

void* find_symbol(const std::string& library, int flags, const char* name) {
  void* handle = dlopen(library.c_str(), flags);
  void* symbol = handle ? dlsym(handle, name) : nullptr;
  if (!symbol) {
    const char* cause = dlerror();
    throw std::runtime_error(cause ? cause : library + " is not loaded");
  }
  return symbol;
}

const Backend* load_kernels(const std::string& path) {
  return static_cast<const Backend*>(find_symbol(path, RTLD_NOW, "disen_cuda_backend"));
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : isas()) names.push_back(isa.name);
  return names;
}

std::string current_isa() { return isas()[chosen].name; }

void use_isa(const std::string& name) {
  std::string names;
  for (size_t i = 0; i < isas().size(); ++i) {
    if (isas()[i].name == name) return chosen.store(i);
    names += (i ? ", " : "") + isas()[i].name;
  }
  throw std::invalid_argument("the instruction set must be one of " + names +
                              " on this processor, not '" + name + "'");
}

// Intel's processors have the instruction too, but take longer over it than over two multiply-adds.
bool has_fast_bf16() {
#ifdef __x86_64__
  return current_isa() == "avx512" && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_is("amd");
#else
  return false;
#endif
}

const Backend& cpu_backend() { return *isas()[chosen].backend; }

const Backend& for_gathers(const Backend& backend, int64_t width) {
#ifdef __x86_64__
  // A half-empty vector would straddle cache lines that the row does not.
  if (&backend == &avx512::kBackend && width <= 8) return avx2::kBackend;
#endif
  return backend;
}

void load_cuda(const std::string& path) {
  get_cuda_stream = reinterpret_cast<decltype(get_cuda_stream)>(find_symbol(
      "libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD, "aoti_torch_get_current_cuda_stream"));
  cuda_kernels = load_kernels(path);
}

const Backend& cuda_backend() {
  if (!cuda_kernels)
    throw std::runtime_error("disen_ops has no CUDA kernels; build with FORCE_CUDA=1");
  return *cuda_kernels;
}

void* current_cuda_stream(int device) {
  void* stream = nullptr;
  if (get_cuda_stream(device, &stream) != 0) throw std::runtime_error("cannot get the CUDA stream");
  return stream;
}

void load_emulation(const std::string& path, const std::string& name) {
  isas().push_back({name, load_kernels(path)});
}

}  // namespace disen
