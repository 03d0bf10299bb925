// Each item's nearest neighbours, and the ranking that adds them to a model's scores. CPU only.
#pragma once

#include "common/csr.h"

namespace disen {

// A row's columns may come in any order. Null weights are all 1.
struct Weighted : Csr {
  const float* weight;
};

// The k largest positive entries in each row of
// diag(row_scale) @ a @ diag(inner_scale) @ b @ diag(column_scale). Ties go to the lower column.
struct SparseTopkArgs {
  Weighted a, b;
  const float *row_scale, *inner_scale, *column_scale;  // a zero in the first two saves the work
  int64_t k;
  bool skips_diagonal;
  const int64_t* starts;  // [a.rows + 1]: where each row may write
  int64_t* counts;        // [a.rows]
  int32_t* cols;
  float* values;
};

constexpr int64_t kPackedItems = 48;

// The k best items of some users, by query . item + bias + walk_weight * walk, where walk is the
// sum of the history's neighbours, scaled to unit length.
// Ties go to the lower place. A score of -inf or NaN is never listed.
struct MixedTopkArgs {
  int64_t count, items, width, k;
  const int64_t* users;      // [count]: rows of query, query_scale and history
  const float* query;        // [any, width]
  const float* query_scale;  // [any]
  const float* packed;       // [ceil(items / kPackedItems), width, kPackedItems]
  const float* bias;         // [items]
  Csr history;               // null offsets for no walk
  Weighted neighbours;
  float walk_weight;
  Csr exclude;                   // its columns are places
  const int64_t* exclude_rows;   // [count]; -1 for none
  const int64_t *order, *place;  // the item at each place, and the inverse; null if they are one
  float* scores;                 // [count, k], falling; -inf where there are no more
  int64_t* places;               // [count, k]; -1 there
};

}  // namespace disen
