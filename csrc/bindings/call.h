// One call of an op: its argument checks, its memory and its way to the kernels.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "backend.h"
#include "bindings/exceptions.h"

// Defines torch.ops.disen.<name> and implements it with the function of that name.
#define DISEN_OP(name, signature)                                                           \
  STABLE_TORCH_LIBRARY_FRAGMENT(disen, library) { library.def(#name signature); }           \
  STABLE_TORCH_LIBRARY_IMPL(disen, CPU, library) { library.impl(#name, DISEN_BOX(&name)); } \
  STABLE_TORCH_LIBRARY_IMPL(disen, CUDA, library) { library.impl(#name, DISEN_BOX(&name)); }

// How a graph's pattern and its transpose are passed.
#define DISEN_PATTERN "Tensor offsets, Tensor cols, Tensor t_offsets, Tensor t_cols, Tensor t_order"

namespace disen {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

// Rows scaled to unit length.
struct Units {
  int64_t rows, width;
  float* unit;
  float* inverse_norm;
  const int64_t* count = nullptr;  // as in UnitBackwardArgs
};

class Call final : public Context {
 public:
  // Every tensor of the call must be on the device of `first`.
  Call(const char* op, const Tensor& first);

  [[noreturn]] void fail(const std::string& rule) const;
  void require(bool holds, const char* rule) const;
  // The sizes of a tensor that must have `dims` axes.
  Shape shape(const Tensor& tensor, const char* name, int64_t dims) const;
  float inverse_temperature(double temperature) const;

  // Checks a tensor and returns its data, from a copy if it is not contiguous.
  template <class T = float>
  const T* input(const Tensor& tensor, const char* name, const Shape& sizes) {
    return static_cast<const T*>(checked(tensor, name, sizes, dtype<T>()));
  }
  Csr csr(const Tensor& offsets, const Tensor& cols, int64_t columns);
  Pattern pattern(const Tensor& offsets, const Tensor& cols, const Tensor& t_offsets,
                  const Tensor& t_cols, const Tensor& t_order);
  Selection selection(const Optional& rows, int64_t available);
  // Says that the kernels will gather rows this wide, so that the vectors can suit them.
  void gathers(int64_t width);

  // Whether the kernels are CUDA's, on a GPU or in their emulation.
  bool runs_cuda() const;

  // An output; with `wanted` false, a placeholder of no elements.
  Tensor empty(const Shape& sizes, bool wanted = true, ScalarType type = ScalarType::Float) const;
  // The sum of all of a tensor's elements.
  Tensor total(const Tensor& values) const;

  // unit() over the last axis of a checked input, in temporary memory.
  Units units(const Tensor& tensor, const char* name, const Shape& sizes);
  // Turns a gradient for those units, unless null, into one for the input.
  void unit_backward(const Units& units, float* grad);

#define DISEN_RUN(Args) \
  void run(const Args& args) { backend_->run_##Args(*this, args); }
  DISEN_KERNELS(DISEN_RUN)
  DISEN_FUSED_KERNELS(DISEN_RUN)
#undef DISEN_RUN

  void* allocate(int64_t bytes) override;
  int threads() const override;
  void parallel(int workers, void (*body)(const void*, int), const void* closure) override;
  void start_sum(float* values, int64_t count) override;
  void await_sums() override;
  void* stream() const override;
  void square_product(const float* a, const float* b, float* out, int64_t batch,
                      int64_t size) override;
  const int64_t* sorting_order(const int64_t* ids, int64_t count) override;

 private:
  template <class T>
  static constexpr ScalarType dtype() {
    if (std::is_same_v<T, float>) return ScalarType::Float;
    return sizeof(T) == 8 ? ScalarType::Long : ScalarType::Int;
  }
  const void* checked(const Tensor& tensor, const char* name, const Shape& sizes, ScalarType type);
  Tensor wrap(const void* memory, const Shape& sizes, const Shape& strides, ScalarType type) const;

  const char* op_;
  const Tensor first_;
  const Backend* backend_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> temporaries_;
};

// An output's data; null for one of no elements.
template <class T = float>
T* data(const Tensor& tensor) {
  return tensor.numel() ? static_cast<T*>(tensor.mutable_data_ptr()) : nullptr;
}

}  // namespace disen
