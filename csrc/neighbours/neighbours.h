// Each item's nearest neighbours, and the ranking that adds them to a model's scores.
#pragma once

#include <math.h>

#include "common/csr.h"

namespace disen {

// A row's columns differ, and may come in any order. Null weights are all 1.
struct Weighted : Csr {
  const float* weight;
};

DISEN_SHARED float weight_at(const Weighted& matrix, int64_t entry) {
  return matrix.weight ? matrix.weight[entry] : 1;
}

// The k largest positive entries in each row of
// diag(row_scale) @ a @ diag(inner_scale) @ b @ diag(column_scale). Ties go to the lower column.
struct SparseTopkArgs {
  Weighted a, b;
  const float *row_scale, *inner_scale, *column_scale;  // a zero in the first two saves the work
  int64_t k;                                            // at most b.columns
  bool skips_diagonal;
  int64_t* offsets;  // [a.rows + 1]
  int32_t* cols;     // [a.rows * k], of which those from the last offset on are left unwritten
  float* values;     // the same
};

constexpr int64_t kPackedItems = 48;

// The k best items of some users, by query_scale * query . item + bias + walk + boosts. The walk is
// history @ neighbours, scaled to unit length, then perhaps rooted, and then times walk_weight.
// Ties go to the lower place. A score of -inf or NaN is never listed.
struct MixedTopkArgs {
  int64_t count, items, width, k;
  const int64_t* users;          // [count]: rows of query, query_scale, history and boosts
  int64_t known_users;           // the fewest rows that any of those has; -1 if none is read
  const float* query;            // [any, width]
  const float* query_scale;      // [any]
  const float* item;             // [items, width]
  const float* packed;           // for the CPU: [ceil(items / kPackedItems), width, kPackedItems]
  const float* bias;             // [items]
  Weighted history, neighbours;  // null offsets for no walk; with `root`, no negative weight
  float walk_weight;
  bool root;
  Weighted boosts;              // null offsets for none
  Csr exclude;                  // its columns are places; null offsets for none
  const int64_t* exclude_rows;  // [count]; -1 for none
  const int64_t* order;         // the item at each place; null if they are one
  float* scores;                // [count, k], falling; -inf where there are no more
  int64_t* places;              // [count, k]; -1 there
};

// The entries of one row, or none if the matrix or the row is absent.
struct Entries {
  int64_t begin, end;
};

DISEN_SHARED Entries entries_of(const Csr& matrix, int64_t row) {
  if (!matrix.offsets || row < 0) return {0, 0};
  return {matrix.offsets[row], matrix.offsets[row + 1]};
}

// What scales a walk to unit length, from the sum of its squares.
DISEN_SHARED float inverse_length(float squares) { return 1 / sqrtf(squares + 1e-30f); }

}  // namespace disen
