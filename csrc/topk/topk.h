// The k largest inner products of each query. Ties go to the lower id, and a NaN ranks first.
#pragma once

#include <math.h>
#include <string.h>

#include "common/context.h"
#include "common/csr.h"

namespace disen {

struct TopkArgs {
  int64_t queries, items, width, k;
  const float* query;  // [queries, width]
  const float* item;   // [items, width]
  Csr exclude;         // [queries, items]; null offsets for none
  float* scores;       // [queries, k], falling; -inf in missing places
  int64_t* ids;        // [queries, k]; -1 in missing places
};

// A candidate as one integer, larger for a better one. Zero is below every candidate.
using Rank = uint64_t;

DISEN_SHARED Rank rank_of(float score, int64_t id) {
  score += 0.0f;  // -0 ties with +0
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  bits = score != score ? ~0u : bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000u);
  return Rank{bits} << 32 | ~static_cast<uint32_t>(id);
}

// NaN for rank zero.
DISEN_SHARED float score_of(Rank rank) {
  uint32_t bits = rank >> 32;
  bits ^= static_cast<int32_t>(~bits) >> 31 | 0x80000000u;
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

DISEN_SHARED int64_t id_of(Rank rank) { return ~static_cast<uint32_t>(rank); }

DISEN_SHARED void write_place(Rank rank, float* score, int64_t* id) {
  *score = rank ? score_of(rank) : -INFINITY;
  *id = rank ? id_of(rank) : -1;
}

}  // namespace disen
