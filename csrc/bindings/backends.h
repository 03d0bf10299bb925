// Which kernels run: on the CPU an instruction set's, and on a GPU those of the CUDA library.
#pragma once

#include <string>
#include <vector>

#include "backend.h"

namespace disen {

// The sets that are both built and supported by this processor, best first.
std::vector<std::string> available_isas();
std::string current_isa();
bool has_fast_bf16();
void use_isa(const std::string& name);
const Backend& cpu_backend();
// What to use in its place for gathering rows of `width` floats.
const Backend& for_gathers(const Backend& backend, int64_t width);

// Loads the CUDA kernels. They link to nothing of torch's, so any torch can use one build.
void load_cuda(const std::string& path);
const Backend& cuda_backend();
void* current_cuda_stream(int device);

// For tests: loads a host build of those kernels as one more instruction set.
void load_emulation(const std::string& path, const std::string& name);

}  // namespace disen
