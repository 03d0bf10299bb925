// The space that the prototypes span.
//
// Each r is a mix of prototypes. So the cosines of r are those of its coordinates in that space,
// and their gradient lies in it. With few intents, the mask then gathers much shorter rows.
#pragma once

#include "common/tile.h"
#include "common/workers.h"
#include "masked_encoder/masked_encoder.h"
#include "unit/unit.h"

namespace disen::DISEN_BACKEND {

class Span {
 public:
  Span(Context& context, const EncoderModel& model)
      : context_(context),
        rows_(model.graph.forward.rows),
        full_(model.width),
        width_(round_up(2 * model.intents, kLanes)) {
    // Changing coordinates takes three products a node, which its edges must repay.
    const bool pays =
        4 * width_ <= full_ && width_ * rows_ <= 16 * rows_ + 2 * model.graph.forward.edges;
    if (!model.masks[kIntent] || !pays || full_ % kLanes) return;
    basis_ = scratch<float>(context, 2 * width_ * full_), transposed_ = basis_ + width_ * full_;
    coordinates_ = scratch<float>(context, rows_ * width_);
    clear(basis_, width_ * full_);
    for (int side = 0; side < 2; ++side) {
      transpose(model.prototypes[side], model.intents, full_, model.intents,
                basis_ + side * model.intents * full_, full_);
    }
    for (int64_t axis = 0; axis < 2 * model.intents; ++axis) orthonormalise(axis);
    transpose(basis_, full_, width_, full_, transposed_, width_);
  }

  bool is_used() const { return basis_; }
  int64_t width() const { return width_; }

  // [nodes, width()], until the next call.
  const float* coordinates(const float* r) const {
    constexpr int64_t kRows = 48;
    for_rows(context_, ceil_div(rows_, kRows), kRows * full_, [&](int64_t block) {
      const float* from = r + block * kRows * full_;
      float* to = coordinates_ + block * kRows * width_;
      const int64_t count = smaller(kRows, rows_ - block * kRows);
      clear(to, count * width_);
      add_product(count, width_, full_, {from, full_, 1}, {transposed_, width_}, to);
    });
    return coordinates_;
  }

  // Adds to `count` rows the vectors that have these coordinates.
  void add_vectors(const float* coordinates, int64_t count, float* rows) const {
    add_product(count, full_, width_, {coordinates, width_, 1}, {basis_, full_}, rows);
  }

 private:
  // Gram-Schmidt, twice. If the second round still takes much away, the first left only rounding.
  void orthonormalise(int64_t axis) {
    float* own = basis_ + axis * full_;
    for (int round = 0; round < 2; ++round) {
      for (const float* other = basis_; other < own; other += full_) {
        add_row(own, other, -dot(own, other, full_), full_);
      }
      const float squares = dot(own, own, full_);
      scale_row(own, own, round && squares < 0.25f ? 0 : inverse_norm(squares), full_);
    }
  }

  Context& context_;
  const int64_t rows_, full_, width_;
  float *basis_ = nullptr, *transposed_ = nullptr, *coordinates_ = nullptr;
};

}  // namespace disen::DISEN_BACKEND
