// Copies weights into the order in which the product tiles read them.
#pragma once

#include "kernel.h"

namespace varseq {

// A [depth, columns] matrix to pack. Its rows lie `stride` apart, or its columns if `transposed`.
struct Packing {
  const float* matrix;
  const float* bias;  // one more row, or null
  Index depth, columns, stride;
  bool transposed;
  Index width;  // of a panel
  float* to = nullptr;
  const HalfKernels* halves = nullptr;

  Index panels() const { return (columns + width - 1) / width; }
  Index panel_size() const {
    const Index rows = depth + (bias != nullptr);
    return (halves ? (rows + kHalfDepth - 1) / kHalfDepth * kHalfDepth / 2 : rows) * width;
  }
  void pack(Index first_panel, Index end_panel) const;
};

}  // namespace varseq
