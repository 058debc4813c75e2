// Matrix products, built from register tiles.
#pragma once

#include "crew.h"
#include "kernel.h"
#include "vector.h"

namespace varseq {
namespace {

constexpr Index kPanelWidth = kTileVectors * kWidth;
constexpr Index kDepthBlock = 256, kLineBytes = kLine * sizeof(float);
// A panel whose rows lie far apart fills more of the cache than it needs. This many rows repay copying it.
constexpr Index kRowsToPack = 24;
// It takes eight independent sums to keep the multipliers busy, so a lone row spans several panels.
constexpr int kRowPanels = (8 + kTileVectors - 1) / kTileVectors;
// Fewer multiply-adds than this do not repay handing a share to a waiting thread.
constexpr Index kWorkPerShare = 1 << 15;

// At each step of its depth, a full tile fetches one cache line from `ahead` on.
template <int kRows, int kVectors>
void tile(const Product& p, const float* left, const float* right, Index right_step, float* out, Index depth, bool add,
          const float* last_row, std::uintptr_t ahead) {
  const Index row_stride = p.left_row_stride, left_step = p.left_depth_stride;
  const Index panel_step = p.right.panel_stride, out_stride = p.out_stride;
  Vector sum[kRows][kVectors];
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = Vector{};
      __builtin_prefetch(out + r * out_stride + v * kWidth, 1);
    }
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    if constexpr (kRows > 3 && kVectors == kTileVectors) __builtin_prefetch(reinterpret_cast<const void*>(ahead + k * kLineBytes), 0, 2);
    Vector factor[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      factor[v] = load(right + v / kTileVectors * panel_step + k * right_step + v % kTileVectors * kWidth);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const Vector scalar = splat(left[k * left_step + r * row_stride]);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sum[r][v] += scalar * factor[v];
    }
  }
  if (last_row) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sum[r][v] += splat(left[depth * left_step + r * row_stride]) * load(last_row + v * kWidth);
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      float* to = out + r * out_stride + v * kWidth;
      store(to, add ? load(to) + sum[r][v] : sum[r][v]);
    }
  }
}

template <int kRows, int kVectors, typename... Arguments>
VARSEQ_INLINE void any_tile(Index rows, Index vectors, const Arguments&... arguments) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return any_tile<kRows - 1, kVectors>(rows, vectors, arguments...);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return any_tile<kRows, kVectors - 1>(rows, vectors, arguments...);
  }
  tile<kRows, kVectors>(arguments...);
}

// In tiles of up to kRows rows and kPanels panels.
template <int kRows, int kPanels>
void multiply_tiles(const Product& p, Index first_panel, Index end_panel) {
  const Index spans = (end_panel - first_panel + kPanels - 1) / kPanels;
  const Index end_column = end_panel * kPanelWidth < p.columns ? end_panel * kPanelWidth : p.columns;
  const Index blocks = (p.depth + kDepthBlock - 1) / kDepthBlock;
  const Index block = blocks == 1 ? p.depth : (p.depth + blocks - 1) / blocks;
  for (Index i = 0; i < spans; ++i) {
    const Index panel = first_panel + kPanels * (p.backwards ? spans - 1 - i : i);
    const Index column = panel * kPanelWidth;
    const Index vectors = (end_column - column + kWidth - 1) / kWidth;
    for (Index k = 0; k < p.depth; k += block) {
      const float* last_row = p.right.last_row && k + block >= p.depth ? p.right.last_row + column : nullptr;
      const Index depth = smaller(p.depth - k, block) - (last_row != nullptr);
      const float* right = p.right.data + panel * p.right.panel_stride + k * p.right.depth_stride;
      Index right_step = p.right.depth_stride;
      alignas(64) float packed[kPanels == 1 ? kDepthBlock * kPanelWidth : 1];
      if (kPanels == 1 && right_step > kPanelWidth && p.rows >= kRowsToPack) {
        const Index width = vectors < kTileVectors ? vectors * kWidth : kPanelWidth;
        for (Index d = 0; d < depth; ++d) {
          for (Index c = 0; c < width; c += kWidth) store(packed + d * kPanelWidth + c, load(right + d * right_step + c));
        }
        right = packed;
        right_step = kPanelWidth;
      }
      // Packed weights may have outgrown the cache, so the first tiles of a block fetch the next one.
      const Index next = k + block < p.depth ? block * right_step : (p.backwards ? -1 : 1) * p.right.panel_stride - k * right_step;
      const std::uintptr_t here = reinterpret_cast<std::uintptr_t>(right);
      Index fetched = p.right.panel_stride > kPanelWidth ? 0 : kPanelWidth;  // of each row of that block
      for (Index row = 0, rows; row < p.rows; row += rows) {
        // The last two tiles share what is left: a thin tile cannot hide its loads.
        const Index left = p.rows - row;
        rows = left <= kRows ? left : left < 2 * kRows ? (left + 1) / 2 : kRows;
        any_tile<kRows, kPanels * kTileVectors>(rows, vectors, p,
                                                p.left + row * p.left_row_stride + k * p.left_depth_stride, right,
                                                right_step, p.out + row * p.out_stride + column, depth, p.add || k > 0, last_row,
                                                here + (fetched < kPanelWidth ? next + fetched * depth : 0) * sizeof(float));
        fetched += kLine;
      }
    }
  }
}

void multiply_panels(const Product& p, Index first_panel, Index end_panel) {
  if (p.rows == 1) return multiply_tiles<1, kRowPanels>(p, first_panel, end_panel);
  multiply_tiles<kTileRows, 1>(p, first_panel, end_panel);
}

void multiply(const Product& p) { multiply_panels(p, 0, (p.columns + kPanelWidth - 1) / kPanelWidth); }

// Each element is summed by one thread in one order, so the crew's size changes no bit.
void multiply(const Product& p, Crew* crew, const HalfKernels* halves = nullptr) {
  const auto multiply_some = halves ? halves->multiply : multiply_panels;
  const Index panels = (p.columns + kPanelWidth - 1) / kPanelWidth;
  Index shares = p.rows * p.depth * p.columns / (halves ? 4 * kWorkPerShare : kWorkPerShare);
  if (shares > panels) shares = panels;
  if (shares > 1 && shares > crew->size()) shares = crew->size();
  if (shares < 2) return multiply_some(p, 0, panels);
  crew->run(static_cast<int>(shares), [&](int share) {
    multiply_some(p, panels * share / shares, panels * (share + 1) / shares);
  });
}

}  // namespace
}  // namespace varseq
