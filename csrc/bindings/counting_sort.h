// The stable sort that builds and transposes graphs on a CPU: linear, and with no 64-bit keys.
#pragma once

#include <algorithm>
#include <utility>

#include "bindings/call.h"
#include "common/shares.h"

namespace disen {

// A worker is worth waking for some thousands of places, and for `least` of them.
inline int workers_for_places(const Call& call, int64_t count, int64_t least = 0) {
  return std::clamp<int64_t>(count / larger(least, 8192), 1, call.threads());
}

// body(first, last, worker) on even shares of `count` places.
template <class Body>
void for_places(Call& call, int64_t count, const Body& body) {
  for_shares(call, workers_for_places(call, count), count, body);
}

// Each worker counts the ids of its share, and later deals them out from where the others' end.
template <class Id>
class CountingSort {
 public:
  // id(at) reads one of `count` ids, which must lie in [0, size).
  CountingSort(Call& call, int64_t count, int64_t size, Id id)
      : call_(call),
        workers_(workers_for_places(call, count, size)),
        count_(count),
        size_(size),
        id_(id) {
    call.require(size >= 0 && size <= INT32_MAX && count <= INT32_MAX, "sizes must be below 2^31");
    offsets = call.empty({size + 1}, true, ScalarType::Long);
    next_ = scratch<int32_t>(call, workers_ * size);
    for_shares(call, workers_, count, [=, this](int64_t first, int64_t last, int worker) {
      int32_t* counts = next_ + worker * size;
      std::fill_n(counts, size, 0);
      for (int64_t at = first; at < last; ++at) {
        if (const int64_t value = id(at); value >= 0 && value < size) ++counts[value];
      }
    });
    int64_t *starts = data<int64_t>(offsets), total = 0;
    for (int64_t value = 0; value < size; ++value) {
      starts[value] = total;
      for (int worker = 0; worker < workers_; ++worker) {
        total += std::exchange(next_[worker * size + value], total);
      }
    }
    call.require((starts[size] = total) == count, "an id is out of range");
  }

  // Once only. putter(first) gives a share's put(place, at), which writes to target[place].
  template <class Target, class Putter>
  void deal(const Target* target, const Putter& putter) const {
    constexpr int64_t kAhead = 16;
    for_shares(call_, workers_, count_, [&](int64_t first, int64_t last, int worker) {
      int32_t* next = next_ + worker * size_;
      auto put = putter(first);
      const Id id = id_;
      for (int64_t at = first; at < last; ++at) {
        __builtin_prefetch(target + next[id(smaller(at + kAhead, last - 1))], 1);
        put(next[id(at)]++, at);
      }
    });
  }

  Tensor offsets;  // [size + 1], where each id starts

 private:
  Call& call_;
  const int workers_;
  const int64_t count_, size_;
  const Id id_;
  int32_t* next_;
};

}  // namespace disen
