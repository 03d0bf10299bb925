// Finds the rows of a contrastive batch that are equal in every input.
//
// A batch of edges names a popular node many times. Such rows have one loss and one gradient, and
// as negatives they are one term times their number, so the sweep needs each only once.
#pragma once

#include "common/workers.h"
#include "contrast/contrast.h"

namespace disen::DISEN_BACKEND {

class Repeats {
 public:
  // With fewer negatives, hashing a row would cost a noticeable part of sweeping it.
  static constexpr int64_t kFewestNegatives = 512;

  Repeats(Context& context, const ContrastArgs& args)
      : group(scratch<int32_t>(context, args.rows)),
        first(scratch<int32_t>(context, args.rows)),
        size(scratch<int32_t>(context, args.rows)) {
    const int bits = 64 - __builtin_clzll(2 * args.rows);
    const uint64_t mask = (uint64_t{1} << bits) - 1;
    int32_t* table = scratch<int32_t>(context, mask + 1);
    __builtin_memset(table, -1, (mask + 1) * sizeof *table);
    for (int64_t row = 0; row < args.rows; ++row) {
      uint64_t slot = hash(args, row) >> (64 - bits);
      while (table[slot] >= 0 && !same(args, row, first[table[slot]])) slot = (slot + 1) & mask;
      if (table[slot] < 0) first[groups] = row, size[groups] = 0, table[slot] = groups++;
      largest = larger(largest, ++size[group[row] = table[slot]]);
    }
  }

  int32_t* const group;  // [rows]
  int32_t* const first;  // [groups], a row of each
  int32_t* const size;   // [groups]
  int64_t groups = 0, largest = 0;

 private:
  static uint64_t hash(const ContrastArgs& args, int64_t row) {
    Bits lanes{};
    const auto take = [&](const float* values) {
      for_vectors(args.width, [&](int64_t at, auto part) {
        lanes = (lanes ^ (Bits)part.load(values + row * args.width + at)) * 0x9e3779b1u;
        lanes ^= lanes >> 15;
      });
    };
    take(args.anchor);
    if (args.positive) take(args.positive);
    uint64_t words[kLanes / 2], mixed = __builtin_bit_cast(uint32_t, weight_of(args, row));
    __builtin_memcpy(words, &lanes, sizeof words);
    for (const uint64_t word : words) mixed = (mixed ^ mixed >> 32 ^ word) * 0x9e3779b97f4a7c15u;
    return mixed;
  }

  static bool same(const ContrastArgs& args, int64_t a, int64_t b) {
    const auto agree = [=](const float* rows, int64_t width) {
      return !rows || !__builtin_memcmp(rows + a * width, rows + b * width, width * sizeof *rows);
    };
    return agree(args.anchor, args.width) && agree(args.positive, args.width) &&
           agree(args.row_weight, 1);
  }
};

}  // namespace disen::DISEN_BACKEND
