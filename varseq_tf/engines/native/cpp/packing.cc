#include "packing.h"

#include <algorithm>
#include <cstring>

namespace varseq {
namespace {

constexpr Index kRowsAtOnce = 8;

using Quad = float __attribute__((vector_size(16)));

// By copying, since the floats need not be aligned, and Clang assumes that a reference to a vector is.
Quad load(const float* from) {
  Quad quad;
  std::memcpy(&quad, from, sizeof quad);
  return quad;
}

void store(float* to, Quad quad) { std::memcpy(to, &quad, sizeof quad); }

void transpose_4x4(const float* from, Index from_stride, float* to, Index to_stride) {
  const Quad a = load(from), b = load(from + from_stride);
  const Quad c = load(from + 2 * from_stride), d = load(from + 3 * from_stride);
  for (int i = 0; i < 4; ++i) store(to + i * to_stride, Quad{a[i], b[i], c[i], d[i]});
}

// `from` is [columns, depth]. Blocks of one cache line of depth keep both sides in cache.
void transpose(const float* from, Index stride, Index depth, Index columns, float* to, Index width) {
  const Index even_depth = depth / kLine * kLine, even_columns = columns / 4 * 4;
  for (Index block = 0; block < even_depth; block += kLine) {
    for (Index column = 0; column < even_columns; column += 4) {
      for (Index k = block; k < block + kLine; k += 4) {
        transpose_4x4(from + column * stride + k, stride, to + k * width + column, width);
      }
    }
  }
  for (Index column = 0; column < columns; ++column) {
    for (Index k = column < even_columns ? even_depth : 0; k < depth; ++k) {
      to[k * width + column] = from[column * stride + k];
    }
  }
}

}  // namespace

void Packing::pack(Index first_panel, Index end_panel) const {
  if (halves) return halves->pack(*this, first_panel, end_panel);
  for (Index panel = first_panel; panel < end_panel; ++panel) {
    const Index first = panel * width, count = std::min(width, columns - first);
    float* out = to + panel * panel_size();
    if (count < width) std::fill_n(out, panel_size(), 0.0f);
    if (transposed) transpose(matrix + first * stride, stride, depth, count, out, width);
    if (bias) std::memcpy(out + depth * width, bias + first, count * sizeof(float));
  }
  // A few rows at a time across all the panels, so that the matrix is read in the order in which it lies.
  for (Index block = 0; block < depth && !transposed; block += kRowsAtOnce) {
    for (Index panel = first_panel; panel < end_panel; ++panel) {
      const Index first = panel * width, count = std::min(width, columns - first);
      for (Index k = block; k < std::min(block + kRowsAtOnce, depth); ++k) {
        std::memcpy(to + panel * panel_size() + k * width, matrix + k * stride + first, count * sizeof(float));
      }
    }
  }
}

}  // namespace varseq
