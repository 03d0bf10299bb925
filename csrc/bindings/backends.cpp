#include "bindings/backends.h"

#include <atomic>
#include <stdexcept>
#include <vector>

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
StreamGetter get_cuda_stream = nullptr;

}  // namespace

const char* isa_name(size_t index) {
  return index < isas().size() ? isas()[index].name.c_str() : nullptr;
}

const std::string& current_isa() { return isas()[chosen].name; }

void use_isa(size_t index) { chosen = index; }

const Backend& cpu_backend() { return *isas()[chosen].backend; }

const Backend& for_gathers(const Backend& backend, int64_t width) {
#ifdef __x86_64__
  // A half-empty vector would straddle cache lines that the row does not.
  if (&backend == &avx512::kBackend && width <= 8) return avx2::kBackend;
#endif
  return backend;
}

void use_cuda(const Backend* kernels, StreamGetter get_stream) {
  cuda_kernels = kernels;
  get_cuda_stream = get_stream;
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

void add_isa(const char* name, const Backend* kernels) { isas().push_back({name, kernels}); }

}  // namespace disen
