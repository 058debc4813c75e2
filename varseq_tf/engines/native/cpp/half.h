// Products whose factors are rounded to bfloat16, with float32 sums. Plain structs only, as in kernel.h.
#pragma once

#include "factors.h"

namespace varseq {

struct Packing;

constexpr Index kHalfPanelWidth = 64;
constexpr Index kHalfDepth = 32;  // A packed matrix has a multiple of this many rows, in pairs.

struct HalfKernels {
  void (*pack)(const Packing&, Index first_panel, Index end_panel);
  void (*multiply)(const Product&, Index first_panel, Index end_panel);
};

extern const HalfKernels kGenericHalves, kAvx512Halves, kAmxHalves;

// Null if the products are to be in float32.
const HalfKernels* halves_for(InstructionSet instruction_set, Products products);

}  // namespace varseq
