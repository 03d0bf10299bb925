// The affinity walk. R is symmetric, so P^n = D^-1/2 S^n D^1/2 with S = D^-1/2 R D^-1/2 symmetric
// too, and only half of the distances and of each product is computed.
//
// Arithmetic sets the speed. Matrices are stored as panels of columns. By symmetry that layout
// suits both sides of a tile product, so nothing is ever packed.
#include <math.h>

#include "affinity_walk/affinity_walk.h"
#include "common/simd_math.h"
#include "common/tile.h"
#include "common/workers.h"

namespace disen::DISEN_BACKEND {
namespace {

constexpr int64_t kDepthChunk = 3072 / kPanel;  // 12 KB of a panel: two fit the first-level cache
constexpr int64_t kGroup = 192 / kPanel;        // panels a side of a second-level cache tile

// A symmetric matrix as [panels, rows, kPanel]. Lanes past the last column are zero.
struct Symmetric {
  float* data;
  int64_t rows;

  int64_t panels() const { return ceil_div(rows, kPanel); }
  int64_t extent(int64_t panel) const { return smaller(kPanel, rows - panel * kPanel); }
  float* at(int64_t row, int64_t panel) const { return data + (panel * rows + row) * kPanel; }

  // Copies the tile in the rows of `upper` and the columns of `panel` across the diagonal.
  void mirror(int64_t upper, int64_t panel) const {
    if (upper == panel) return;
    transpose(at(upper * kPanel, panel), kPanel, kPanel, extent(panel), at(panel * kPanel, upper),
              kPanel);
  }
};

int64_t matrix_size(int64_t rows) { return round_up(round_up(rows, kPanel) * rows, 16); }

// From differences: the Gram matrix would leave 1e-3 between equal rows.
struct SquaredDifference : MultiplyAdd {
  DISEN_INLINE Vec operator()(Vec sum, Vec a, Vec b) const { return sum + (a - b) * (a - b); }
};

// One head's steps, on a fixed number of workers.
class Head {
 public:
  static int64_t size(const Walk& walk, int workers) {
    return matrix_size(walk.rows) +
           round_up(round_up(walk.rows, kPanel) + workers * walk.width * kPanel, 16);
  }

  Head(Context& context, const Walk& walk, int workers, float* memory)
      : context_(context),
        walk_(walk),
        workers_(workers),
        stride_(walk.heads * walk.width),
        affinity_{memory, walk.rows},
        degree_(memory + matrix_size(walk.rows)) {}

  // out [rows, rows] = T
  void power(int64_t head, const Symmetric (&spare)[2], float* out) const {
    const int64_t rows = walk_.rows;
    form_affinity(head);
    float* root = degree_;
    for (int64_t row = 0; row < rows; ++row) root[row] = 1 / sqrtf(root[row]);
    for_panels([&](int64_t panel, int) {
      for (int64_t row = 0; row < rows; ++row) {
        float* values = affinity_.at(row, panel);
        for_vectors(affinity_.extent(panel), [&](int64_t at, auto part) {
          store(values + at,
                load(values + at) * (part.load(root + panel * kPanel + at) * root[row]));
        });
      }
    });

    const Symmetric result = matrix_power(affinity_, walk_.steps, spare,
                                          [&](auto... matrices) { return multiply(matrices...); });

    for_panels([&](int64_t group, int) {
      for (int64_t panel = 0; panel < result.panels(); ++panel) {
        for_vectors(result.extent(panel), [&](int64_t at, auto part) {
          const int64_t column = panel * kPanel + at;
          const Vec scale = (1 - walk_.alpha) / part.load(root + column);
          for (int64_t row = group * kPanel; row < group * kPanel + result.extent(group); ++row) {
            part.store(out + row * rows + column,
                       load(result.at(row, panel) + at) * root[row] * scale);
          }
        });
      }
      for (int64_t row = group * kPanel; row < group * kPanel + result.extent(group); ++row) {
        out[row * rows + row] += walk_.alpha;
      }
    });
  }

  Symmetric affinity() const { return affinity_; }

  // out = T @ z for one head. `between` is [2, rows, width].
  void mean(int64_t head, float* between, float* out) const {
    const int64_t rows = walk_.rows, width = walk_.width;
    const float* z = walk_.z + head * width;
    form_affinity(head);
    Scalars from{z, 1, stride_};
    for (int64_t step = 0; step < walk_.steps; ++step) {
      float* to = between + step % 2 * rows * width;
      for_panels([&](int64_t panel, int worker) {
        float* sums = lanes(worker);
        clear(sums, width * kPanel);
        for (int64_t first = 0; first < rows; first += kDepthChunk) {
          add_tile(width, smaller(kDepthChunk, rows - first),
                   {from.data + first * from.depth_stride, 1, from.depth_stride},
                   affinity_.at(first, panel), sums, true);
        }
        for (int64_t at = 0; at < kPanel; at += kLanes) {
          const Vec inverse = 1.0f / load(degree_ + panel * kPanel + at);
          for (float* sum = sums + at; sum < sums + width * kPanel; sum += kPanel) {
            store(sum, load(sum) * inverse);
          }
        }
        transpose(sums, kPanel, width, affinity_.extent(panel), to + panel * kPanel * width, width);
      });
      from = {to, 1, width};
    }
    for (int64_t row = 0; row < rows; ++row) {
      float* to = out + row * stride_ + head * width;
      scale_row(to, z + row * stride_, walk_.alpha, width);
      add_row(to, from.data + row * width, 1 - walk_.alpha, width);
    }
  }

 private:
  // A worker's own [width, kPanel].
  float* lanes(int worker) const {
    return degree_ + (affinity_.panels() + worker * walk_.width) * kPanel;
  }

  template <class Body>
  void for_each(int64_t tasks, const Body& body) const {
    for_tasks(context_, workers_, tasks, [&](int64_t task, int worker) {
      const FlushDenormals flush;
      body(task, worker);
    });
  }

  template <class Body>
  void for_panels(const Body& body) const {
    for_each(affinity_.panels(), body);
  }

  static DISEN_INLINE void add_tile(int64_t rows, int64_t depth, Scalars a, const float* panel,
                                    float* out, bool add) {
    product(rows, depth, a, {panel, kPanel}, [=](int64_t row, int v, Vec sum) DISEN_LAMBDA {
      float* to = out + row * kPanel + v * kLanes;
      store(to, add ? sum + load(to) : sum);
    });
  }

  // Fills R and its row sums.
  void form_affinity(int64_t head) const {
    const float* z = walk_.z + head * walk_.width;
    const float scale = -walk_.inverse_temperature * kLog2E;
    for_panels([&](int64_t panel, int worker) {
      const int64_t count = affinity_.extent(panel);
      to_lanes(z + panel * kPanel * stride_, stride_, count, walk_.width, lanes(worker), kPanel);
      const Prefix real[] = {Prefix(count), Prefix(larger(0, count - kLanes)),
                             Prefix(larger(0, count - 2 * kLanes))};
      for (int64_t upper = 0; upper <= panel; ++upper) {
        float* tile = affinity_.at(upper * kPanel, panel);
        const int64_t height = affinity_.extent(upper);
        // A vector at a time: the differences need registers too.
        for (int v = 0; v < kPanelVectors; ++v) {
          product<1, SquaredDifference>(
              height, walk_.width, {z + upper * kPanel * stride_, stride_, 1},
              {lanes(worker) + v * kLanes, kPanel}, [=](int64_t row, int, Vec square) DISEN_LAMBDA {
                store(tile + row * kPanel + v * kLanes, square);
              });
          for (int64_t row = 0; row < height; ++row) {
            float* value = tile + row * kPanel + v * kLanes;
            const Vec distance = walk_.squared ? load(value) : sqrt(load(value));
            store(value, real[v].keep(exp2(distance * scale)));
          }
        }
        affinity_.mirror(upper, panel);
      }
    });
    for_panels([&](int64_t panel, int) {
      Panel total = {};
      for (int64_t first = 0; first < walk_.rows; first += 64) {  // two levels round less
        Panel sum = {};
        for (int64_t row = first; row < smaller(first + 64, walk_.rows); ++row) {
          for (int v = 0; v < kPanelVectors; ++v)
            sum[v] += load(affinity_.at(row, panel) + v * kLanes);
        }
        for (int v = 0; v < kPanelVectors; ++v) total[v] += sum[v];
      }
      for (int v = 0; v < kPanelVectors; ++v)
        store(degree_ + panel * kPanel + v * kLanes, total[v]);
    });
  }

  // out = a @ b, for two powers of one symmetric matrix.
  Symmetric multiply(Symmetric a, Symmetric b, Symmetric out) const {
    const int64_t panels = out.panels();
    const int64_t group = larger(1, smaller(kGroup, panels / (2 * workers_)));
    const int64_t groups = ceil_div(panels, group);
    for_each(groups * groups, [&](int64_t task, int) {
      const int64_t left = task / groups * group, top = task % groups * group;
      auto for_tiles = [&](auto body) {
        for (int64_t panel = left; panel < smaller(left + group, panels); ++panel) {
          for (int64_t upper = top; upper < smaller(top + group, panel + 1); ++upper)
            body(upper, panel);
        }
      };
      for (int64_t first = 0; top <= left && first < out.rows; first += kDepthChunk) {
        for_tiles([&](int64_t upper, int64_t panel) {
          add_tile(out.extent(upper), smaller(kDepthChunk, out.rows - first),
                   {a.at(first, upper), 1, kPanel}, b.at(first, panel),
                   out.at(upper * kPanel, panel), first > 0);
        });
      }
      for_tiles([&](int64_t upper, int64_t panel) { out.mirror(upper, panel); });
    });
    return out;
  }

  Context& context_;
  const Walk walk_;
  const int workers_;
  const int64_t stride_;
  const Symmetric affinity_;
  float* const degree_;
};

// body(steps, head, `spare` floats) for each head. Workers share a large matrix. Small ones go to a
// worker each, which saves the waits between steps and the traffic between caches.
template <class Body>
void for_heads(Context& context, const Walk& walk, int64_t depth, int64_t spare, const Body& body) {
  const int workers =
      workers_for(context, ceil_div(walk.rows, kPanel), 0.5 * walk.rows * walk.rows * depth);
  const bool apart = walk.rows <= 1024 && (walk.heads % workers == 0 || walk.heads >= 4 * workers);
  const int teams = apart ? workers : 1, members = apart ? 1 : workers;
  const PerWorker<> memory(context, teams, Head::size(walk, members) + spare);
  for_tasks(context, teams, walk.heads, [&](int64_t head, int team) {
    body(Head(context, walk, members, memory[team]), head,
         memory[team] + Head::size(walk, members));
  });
}

}  // namespace

void run(Context& context, const AffinityWalkArgs& args) {
  const Walk& walk = args.walk;
  const int64_t rows = walk.rows, size = matrix_size(rows);
  const int spares = (walk.steps > 1) + !is_power_of_two(walk.steps);
  for_heads(context, walk, rows + walk.width, spares * size,
            [&](const Head& steps, int64_t head, float* spare) {
              const Symmetric second =
                  spares == 2 ? Symmetric{spare + size, rows} : steps.affinity();
              steps.power(head, {{spare, rows}, second}, args.out + head * rows * rows);
            });
}

void run(Context& context, const WalkMeanArgs& args) {
  const Walk& walk = args.walk;
  for_heads(context, walk, 2 * walk.width, 2 * walk.rows * walk.width,
            [&](const Head& steps, int64_t head, float* between) {
              steps.mean(head, between, args.out);
            });
}

}  // namespace disen::DISEN_BACKEND
