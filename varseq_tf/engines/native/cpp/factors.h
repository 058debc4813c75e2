// What a matrix product is given. Plain structs only, as in kernel.h.
#pragma once

#include "rnn.h"

namespace varseq {

// The right factor of a product, in panels of `Kernels::panel_width` columns.
struct Panels {
  const float* data;
  Index depth_stride, panel_stride;
  bool rounded = false;  // to pairs of bfloat16, as in half.cc
  const float* last_row = nullptr;  // in place of the matrix's, for a bias that was not packed with it
};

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

}  // namespace varseq
