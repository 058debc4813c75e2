// Matrix products, built from register tiles.
#pragma once

#include "crew.h"
#include "kernel.h"
#include "vector.h"

namespace varseq {
namespace {

constexpr Index kPanelWidth = kTileVectors * kWidth;
constexpr Index kDepthBlock = 256;
// Fewer multiply-adds than this do not repay handing a share to a waiting thread.
constexpr Index kWorkPerShare = 1 << 15;

// out (+)= left x right. `out` is written in whole vectors, so its rows need room past `columns`.
struct Product {
  Index rows, depth, columns;
  const float* left;
  Index left_row_stride, left_depth_stride;
  Panels right;
  float* out;
  Index out_stride;
  bool add = false;
  // Walking the panels in turns forwards and backwards starts on those still in cache.
  bool backwards = false;
};

template <int kRows, int kVectors>
void tile(const Product& p, const float* left, const float* right, float* out, Index depth, bool add) {
  const Index row_stride = p.left_row_stride, left_step = p.left_depth_stride;
  const Index right_step = p.right.depth_stride, out_stride = p.out_stride;
  Vector sum[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = Vector{};
      __builtin_prefetch(out + r * out_stride + v * kWidth, 1);
    }
  }
  for (Index k = 0; k < depth; ++k) {
    Vector factor[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) factor[v] = load(right + k * right_step + v * kWidth);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vector scalar = splat(left[k * left_step + r * row_stride]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sum[r][v] += scalar * factor[v];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      float* to = out + r * out_stride + v * kWidth;
      store(to, add ? load(to) + sum[r][v] : sum[r][v]);
    }
  }
}

template <int kRows = kTileRows, int kVectors = kTileVectors, typename... Arguments>
VARSEQ_INLINE void any_tile(Index rows, Index vectors, const Arguments&... arguments) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return any_tile<kRows - 1, kVectors>(rows, vectors, arguments...);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return any_tile<kRows, kVectors - 1>(rows, vectors, arguments...);
  }
  tile<kRows, kVectors>(arguments...);
}

void multiply_panels(const Product& p, Index first_panel, Index end_panel) {
  const Index blocks = (p.depth + kDepthBlock - 1) / kDepthBlock;
  const Index block = blocks == 1 ? p.depth : (p.depth + blocks - 1) / blocks;
  for (Index i = first_panel; i < end_panel; ++i) {
    const Index panel = p.backwards ? first_panel + end_panel - 1 - i : i;
    const Index column = panel * kPanelWidth;
    const Index vectors = (p.columns - column + kWidth - 1) / kWidth;
    for (Index k = 0; k < p.depth; k += block) {
      const Index depth = p.depth - k < block ? p.depth - k : block;
      const float* right = p.right.data + panel * p.right.panel_stride + k * p.right.depth_stride;
      for (Index row = 0, rows; row < p.rows; row += rows) {
        // The last two tiles share what is left: a thin tile cannot hide its loads.
        const Index left = p.rows - row;
        rows = left <= kTileRows ? left : left < 2 * kTileRows ? (left + 1) / 2 : kTileRows;
        any_tile(rows, vectors, p, p.left + row * p.left_row_stride + k * p.left_depth_stride, right,
                 p.out + row * p.out_stride + column, depth, p.add || k > 0);
      }
    }
  }
}

// Each element is summed by one thread in one order, so the crew's size changes no bit.
void multiply(const Product& p, Crew* crew) {
  const Index panels = (p.columns + kPanelWidth - 1) / kPanelWidth;
  Index shares = crew ? p.rows * p.depth * p.columns / kWorkPerShare : 1;
  if (shares > panels) shares = panels;
  if (shares < 2) return multiply_panels(p, 0, panels);
  if (shares > crew->size()) shares = crew->size();
  crew->run(static_cast<int>(shares), [&](int share) {
    multiply_panels(p, panels * share / shares, panels * (share + 1) / shares);
  });
}

}  // namespace
}  // namespace varseq
