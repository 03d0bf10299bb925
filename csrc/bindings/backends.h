// Which kernels run: on the CPU an instruction set's, and on a GPU those of the CUDA library.
#pragma once

#include <string>

#include "backend.h"

namespace disen {

// The sets that are both built and supported by this processor, best first; then null.
const char* isa_name(size_t index);
const std::string& current_isa();
void use_isa(size_t index);
const Backend& cpu_backend();
// What to use in its place for gathering rows of `width` floats.
const Backend& for_gathers(const Backend& backend, int64_t width);

// The CUDA kernels link to nothing of torch's, so any torch can use one build.
using StreamGetter = int32_t (*)(int32_t device, void** stream);
void use_cuda(const Backend* kernels, StreamGetter get_stream);
const Backend& cuda_backend();
void* current_cuda_stream(int device);

// For tests: makes a host build of those kernels one more instruction set.
void add_isa(const char* name, const Backend* kernels);

}  // namespace disen
