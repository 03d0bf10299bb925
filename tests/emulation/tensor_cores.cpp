// float16, mma and movmatrix on the host.
//
// Tensor cores do not round as float32 does. This takes the products eight at a time, aligns them
// and the running sum to the largest, cuts each off one bit below float32's last, and cuts their
// sum off too. A kernel that lets such errors build up fails its parity test.
#include "tensor_cores.h"

#include <algorithm>
#include <array>
#include <utility>

#include "emulation.h"

namespace disen::gpu {
namespace {

const auto kHalves = [] {
  std::array<float, 1 << 16> values;
  for (uint32_t bits = 0; bits < values.size(); ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                      : ldexpf(fraction, -24);
    values[bits] = bits >> 15 ? -size : size;
  }
  return values;
}();

uint32_t to_half(float value) {
  const float size = fabsf(value);
  if (size != size) return 0x7fff;
  const uint32_t sign = __float_as_uint(value) >> 31 << 15;
  if (size >= 65520) return sign | 0x7c00;
  // Beside a power of two whose last place is the half's, the addition rounds to nearest even.
  const uint32_t exponent = std::max(__float_as_uint(size) >> 23, 113u), big = (exponent + 13)
                                                                               << 23;
  return sign | (((exponent - 113) << 10) + __float_as_uint(size + __uint_as_float(big)) - big);
}

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

// sum += a @ b for a row of eight sums. The products are exact: two halves' fits a float.
inline __attribute__((always_inline)) void add_truncating(Floats& sum, const float* a,
                                                          const Floats* b) {
  constexpr int32_t kExponent = 255 << 23;
  Floats terms[9], plain = {};
  Ints exponents = Ints{} + (32 << 23), units = {};
#pragma GCC unroll 9
  for (int k = 0; k < 9; ++k) {
    plain += terms[k] = k < 8 ? a[k] * b[k] : sum;
    const Ints own = Ints(terms[k]) & kExponent;
    exponents = own > exponents ? own : exponents;
  }
  const Floats unit = Floats(exponents - (24 << 23)), inverse = 1 / unit;
#pragma GCC unroll 9
  for (const Floats& term : terms) units += __builtin_convertvector(term * inverse, Ints);
  const Floats nearest = __builtin_convertvector(units, Floats);
  const Ints back = __builtin_convertvector(nearest, Ints);
  const Ints grew = units < 0 ? back < units : back > units;  // -1 where it did
  sum = exponents == kExponent ? plain : Floats(Ints(nearest) + grew) * unit;
}

// The instructions that a lane has met since it last waited.
struct Queue {
  unsigned count, served;
  struct {
    float* c;
    uint32_t a[4], b[2];
  } at[64];
} queues[1024];

#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void serve_mma(void* const* lanes, unsigned) {
  const Queue* queue = static_cast<Queue*>(lanes[0]);  // the others follow it
  for (unsigned turn = 0; turn < queue->served; ++turn) {
    for (int half = 0; half < 2; ++half) {  // of the depth
      uint32_t in_a = 0, in_b = 0;
      for (int lane = 0; lane < 32; ++lane) {
        const auto& own = queue[lane].at[turn];
        in_a |= own.a[2 * half] | own.a[2 * half + 1], in_b |= own.b[half];
      }
      if (!(in_a | in_b)) continue;  // padding
      float a[16][8], b[8][8], c[16][8];
      for (int lane = 0; lane < 32; ++lane) {
        const auto& own = queue[lane].at[turn];
        const int group = lane / 4, place = lane % 4 * 2;
#pragma GCC unroll 2
        for (int i = 0; i < 2; ++i) {
          a[group][place + i] = half_at(own.a[2 * half], i);
          a[group + 8][place + i] = half_at(own.a[2 * half + 1], i);
          b[place + i][group] = half_at(own.b[half], i);
          memcpy(&c[group + 8 * i][place], own.c + 2 * i, 2 * sizeof(float));
        }
      }
      Floats right[8], sums[16];
      memcpy(right, b, sizeof b), memcpy(sums, c, sizeof c);
      for (int row = 0; row < 16; ++row) add_truncating(sums[row], a[row], right);
      memcpy(c, sums, sizeof c);
      for (int lane = 0; lane < 32; ++lane) {
        float* own = queue[lane].at[turn].c;
        memcpy(own, &c[lane / 4][lane % 4 * 2], 2 * sizeof(float));
        memcpy(own + 2, &c[lane / 4 + 8][lane % 4 * 2], 2 * sizeof(float));
      }
    }
  }
}

void serve_transpose(void* const* lanes, unsigned) {
  uint16_t cells[8][8];
  for (int lane = 0; lane < 32; ++lane) memcpy(&cells[lane / 4][lane % 4 * 2], lanes[lane], 4);
  for (int lane = 0; lane < 32; ++lane) {
    const int row = lane / 4, column = lane % 4 * 2;
    *static_cast<uint32_t*>(lanes[lane]) = cells[column][row] | uint32_t{cells[column + 1][row]}
                                                                    << 16;
  }
}

}  // namespace

uint32_t to_halves(float first, float second) { return to_half(first) | to_half(second) << 16; }

float half_at(uint32_t word, int place) { return kHalves[word >> 16 * place & 0xffff]; }

void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  Queue& queue = queues[threadIdx.x];
  queue.at[queue.count++] = {c, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
  if (queue.count == std::size(queue.at)) finish_mma();
}

void finish_mma() {
  Queue& queue = queues[threadIdx.x];
  queue.served = std::exchange(queue.count, 0);
  meet(~0u, serve_mma, &queue);
}

uint32_t transpose(uint32_t word) {
  meet(~0u, serve_transpose, &word);
  return word;
}

// For the test of the layout: runs both instructions on each lane's values, as floats.
extern "C" __attribute__((visibility("default"))) void disen_emulate_warp(const float (*a)[8],
                                                                          const float (*b)[4],
                                                                          float (*c)[4],
                                                                          float (*moved)[2]) {
  run_grid(1, 32, [&] {
    const int lane = threadIdx.x;
    const auto word = [](const float* values, int at) {
      return to_halves(values[2 * at], values[2 * at + 1]);
    };
    mma(c[lane], {word(a[lane], 0), word(a[lane], 1), word(a[lane], 2), word(a[lane], 3)},
        {word(b[lane], 0), word(b[lane], 1)});
    finish_mma();
    const uint32_t pair = transpose(word(moved[lane], 0));
    moved[lane][0] = half_at(pair, 0), moved[lane][1] = half_at(pair, 1);
  });
}

}  // namespace disen::gpu
