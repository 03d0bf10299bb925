#include "bindings/call.h"

#include <torch/csrc/stable/ops.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "bindings/backends.h"

namespace disen {
namespace {

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// Faulting a large fresh tensor in, 4 KB at a time, can take longer than the kernel.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t bytes = tensor.numel() * tensor.element_size();
  if (bytes < 2 * kHugePage || !tensor.is_cpu()) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  const uintptr_t first = round_up(start, kHugePage),
                  last = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

Call::Call(const char* op, const Tensor& first)
    : op_(op), first_(first), backend_(first.is_cuda() ? &cuda_backend() : &cpu_backend()) {
  if (first.is_cuda()) guard_.emplace(first.get_device_index());
}

void Call::fail(const std::string& rule) const { throw std::invalid_argument(op_ + (": " + rule)); }

void Call::require(bool holds, const char* rule) const {
  if (!holds) fail(rule);
}

Shape Call::shape(const Tensor& tensor, const char* name, int64_t dims) const {
  const auto sizes = tensor.sizes();
  if (tensor.dim() != dims) {
    fail(name + (" must have " + std::to_string(dims)) + " axes, but its shape is " +
         describe(sizes));
  }
  return {sizes.begin(), sizes.end()};
}

float Call::inverse_temperature(double temperature) const {
  if (!(temperature > 0)) fail("temperature must be positive, not " + std::to_string(temperature));
  return 1 / temperature;
}

const void* Call::checked(const Tensor& tensor, const char* name, const Shape& sizes,
                          ScalarType type) {
  if (tensor.scalar_type() != type) {
    fail(std::string(name) + " must be " + toString(type) + ", not " +
         toString(tensor.scalar_type()));
  }
  if (tensor.device() != first_.device()) fail(std::string(name) + " is on another device");
  if (!std::ranges::equal(tensor.sizes(), sizes)) {
    fail(name + (" must have shape " + describe(sizes)) + ", not " + describe(tensor.sizes()));
  }
  if (tensor.is_contiguous()) return tensor.const_data_ptr();
  return temporaries_.emplace_back(torch::stable::contiguous(tensor)).const_data_ptr();
}

// Graph validates the indices once, when it is built; only their sizes are checked per call.
Csr Call::csr(const Tensor& offsets, const Tensor& cols, int64_t columns) {
  const int64_t rows = offsets.numel() - 1, edges = cols.numel();
  require(rows >= 0 && columns >= 0, "a graph's offsets cannot be empty");
  require(larger(larger(rows, columns), edges) <= INT32_MAX, "a graph's sizes must be below 2^31");
  const Csr graph{input<int64_t>(offsets, "offsets", {rows + 1}),
                  input<int32_t>(cols, "cols", {edges}), rows, columns, edges};
  require(!offsets.is_cpu() || (graph.offsets[0] == 0 && graph.offsets[rows] == edges),
          "a graph's offsets must run from 0 to its number of edges");
  return graph;
}

Pattern Call::pattern(const Tensor& offsets, const Tensor& cols, const Tensor& t_offsets,
                      const Tensor& t_cols, const Tensor& t_order) {
  require(cols.numel() == t_cols.numel(), "a graph and its transpose must have the same edges");
  return {csr(offsets, cols, t_offsets.numel() - 1), csr(t_offsets, t_cols, offsets.numel() - 1),
          input<int32_t>(t_order, "t_order", {cols.numel()})};
}

Selection Call::selection(const Optional& rows, int64_t available) {
  if (!rows) return {nullptr, available};
  const int64_t count = rows->numel();
  const int64_t* ids = input<int64_t>(*rows, "rows", {count});
  require(count <= INT32_MAX, "rows must hold fewer than 2^31 ids");
  for (int64_t i = 0; i < (rows->is_cpu() ? count : 0); ++i) {
    if (ids[i] >= 0 && ids[i] < available) continue;
    fail("rows must lie in [0, " + std::to_string(available) + "), but one is " +
         std::to_string(ids[i]));
  }
  // An empty tensor's data may be null, which would mean every row.
  return {count ? ids : scratch<int64_t>(*this, 1), count};
}

void Call::gathers(int64_t width) { backend_ = &for_gathers(*backend_, width); }

bool Call::runs_cuda() const {
  const std::string isa = current_isa();
  return first_.is_cuda() || !(isa == "baseline" || isa.starts_with("avx"));
}

Tensor Call::empty(const Shape& sizes, bool wanted, ScalarType type) const {
  if (!wanted) return empty({0}, true, type);
  Shape strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(sizes[axis - 1], 1);
  }
  // Not new_empty, which looks its operator up by name on every call.
  using torch::stable::detail::from, torch::stable::detail::to;
  int32_t device_type;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(first_.get(), &device_type));
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), to<int32_t>(from(type)),
                               device_type, first_.get_device_index(), &handle)) {
    throw std::runtime_error(op_ + (": out of memory for a tensor of shape " + describe(sizes)));
  }
  const Tensor tensor(handle);
  prefer_huge_pages(tensor);
  return tensor;
}

Tensor Call::total(const Tensor& values) const { return torch::stable::sum(values); }

Units Call::units(const Tensor& tensor, const char* name, const Shape& sizes) {
  const float* x = input(tensor, name, sizes);
  const int64_t width = sizes.back();
  require(width > 0, "vectors cannot be empty");
  const int64_t rows = tensor.numel() / width;
  float* unit = scratch<float>(*this, rows * (width + 1));
  run(UnitArgs{rows, width, x, unit, unit + rows * width});
  return {rows, width, unit, unit + rows * width};
}

void Call::unit_backward(const Units& units, float* grad) {
  if (grad)
    run(UnitBackwardArgs{units.rows, units.width, units.unit, units.inverse_norm, grad,
                         units.count});
}

void* Call::allocate(int64_t bytes) {
  return temporaries_.emplace_back(empty({std::max<int64_t>(bytes, 1)}, true, ScalarType::Byte))
      .data_ptr();
}

int Call::threads() const { return torch::stable::get_num_threads(); }

void Call::parallel(int workers, void (*body)(const void*, int), const void* closure) {
  torch::stable::parallel_for(0, workers, 1, [&](int64_t first, int64_t last) {
    for (int64_t worker = first; worker < last; ++worker) body(closure, worker);
  });
}

void* Call::stream() const {
  return first_.is_cuda() ? current_cuda_stream(first_.get_device_index()) : nullptr;
}

Tensor Call::wrap(const void* memory, const Shape& sizes, const Shape& strides,
                  ScalarType type) const {
  return torch::stable::from_blob(const_cast<void*>(memory), sizes, strides, first_.device(), type);
}

// disen_ops/ops/masked_encoder.py defines that op, so the library knows nothing of the network.
void Call::start_sum(float* values, int64_t count) {
  StableIValue stack[] = {
      torch::stable::detail::from(wrap(values, {count}, {1}, ScalarType::Float))};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("disen_ranks::start_sum_", "", stack, TORCH_ABI_VERSION));
}

void Call::await_sums() {
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("disen_ranks::await_sums", "", nullptr, TORCH_ABI_VERSION));
}

// The out= form, which autocast leaves in float32.
void Call::square_product(const float* a, const float* b, float* out, int64_t batch, int64_t size) {
  auto matrices = [&](const float* memory) {
    return torch::stable::detail::from(
        wrap(memory, {batch, size, size}, {size * size, size, 1}, ScalarType::Float));
  };
  StableIValue stack[] = {matrices(a), matrices(b), matrices(out)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::bmm", "out", stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // takes the returned handle, and frees it
}

const int64_t* Call::sorting_order(const int64_t* ids, int64_t count) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(wrap(ids, {count}, {1}, ScalarType::Long)), from(/*stable=*/true),
                          from(/*dim=*/int64_t{0}), from(/*descending=*/false)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::argsort", "stable", stack, TORCH_ABI_VERSION));
  const Tensor& order = temporaries_.emplace_back(torch::stable::detail::to<Tensor>(stack[0]));
  return static_cast<const int64_t*>(order.const_data_ptr());
}

}  // namespace disen
