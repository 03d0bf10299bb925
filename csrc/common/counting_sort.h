// The stable sort that builds and transposes graphs on a CPU: linear, and with no 64-bit keys.
#pragma once

#include "common/context.h"

namespace disen {

// Sorts ids in [0, size). Id i then starts at offsets[i], which needs size + 1 places. The id at
// `at` goes to places[at], and `sources` is the inverse of that. False if an id is out of range.
static inline bool counting_sort(const int32_t* ids, int64_t count, int64_t size, int64_t* offsets,
                                 int32_t* sources, int32_t* places) {
  for (int64_t id = 0; id <= size; ++id) offsets[id] = 0;
  int64_t* next = offsets + 1;
  for (int64_t at = 0; at < count; ++at) {
    if (ids[at] < 0 || ids[at] >= size) return false;
    places[at] = next[ids[at]]++;
  }
  for (int64_t id = 0; id < size; ++id) next[id] += offsets[id];
  for (int64_t at = 0; at < count; ++at) places[at] += offsets[ids[at]];
  constexpr int64_t kAhead = 32;
  for (int64_t at = 0; at < count; ++at) {
    __builtin_prefetch(sources + places[smaller(at + kAhead, count - 1)], 1);
    sources[places[at]] = at;
  }
  return true;
}

}  // namespace disen
