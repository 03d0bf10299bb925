// A whole array's sum or maximum, in a fixed order, as a number that stays on the device.
#pragma once

#include "common/device.cuh"

namespace disen::gpu {

struct Add {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Combine, class Value>
const float* reduce_runs(Context& context, int64_t count, int64_t runs, Value value) {
  float* results = scratch<float>(context, runs);
  for_groups(context, runs, Group{kWarp}, [=] __device__(int64_t run, Group group) {
    float result = 0;
    for (int64_t at = run * kWarp + group.lane(); at < count; at += runs * kWarp) {
      result = Combine{}(result, value(at));
    }
    result = group.reduce(result, Combine{});
    if (group.lane() == 0) results[run] = result;
  });
  return results;
}

struct Partial {
  const float* values;
  __device__ float operator()(int64_t at) const { return values[at]; }
};

// Combines 0 and value(i) for each i below count.
template <class Combine, class Value>
const float* reduce(Context& context, int64_t count, Value value) {
  const int64_t runs = larger(1, smaller(ceil_div(count, 16 * kWarp), 2048));
  const float* results = reduce_runs<Combine>(context, count, runs, value);
  return runs == 1 ? results : reduce_runs<Combine>(context, runs, 1, Partial{results});
}

inline void fill(Context& context, float* out, int64_t count, float value) {
  for_each(context, count, [=] __device__(int64_t at) { out[at] = value; });
}

}  // namespace disen::gpu
