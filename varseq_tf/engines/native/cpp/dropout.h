// Dropout's random numbers, which are hashes of a key, a line and a column.
#pragma once

#include "functions.h"
#include "layer_kernels.h"

namespace varseq {
namespace {

using Bits = std::uint32_t __attribute__((vector_size(4 * kWidth)));

// Each bit of the result depends on every bit of x.
template <typename Word>
VARSEQ_INLINE Word scramble(Word x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

VARSEQ_INLINE std::uint32_t line_hash(const Dropping& d, Index line) {
  const std::uint64_t mixed = d.key + static_cast<std::uint64_t>(line);
  return scramble(scramble(static_cast<std::uint32_t>(mixed)) ^ static_cast<std::uint32_t>(mixed >> 32));
}

template <typename Word>
VARSEQ_INLINE Word column_hash(const Dropping& d, Word column) {
  return scramble(column + static_cast<std::uint32_t>(d.key >> 24));
}

// From line_hash ^ column_hash. Only the high bits matter, so the last shift of `scramble` is left out.
VARSEQ_INLINE Integers is_kept(const Dropping& d, Bits x) {
  x *= 0x7feb352du;
  return (x ^ (x >> 15)) * 0x846ca68bu >= d.threshold;
}

VARSEQ_INLINE Integers lane_numbers() {
  Integers numbers{};
  for (int lane = 0; lane < kWidth; ++lane) numbers[lane] = lane;
  return numbers;
}

void drop(const Dropout& p, Range lines) {
  const Dropping d = p.dropping;
  const Index columns = p.columns;
  for (Index line = lines.begin; line < lines.end; ++line) {
    const std::uint32_t hash = line_hash(d, p.numbers ? p.numbers[line] : line);
    const float* from = p.values + line * columns;
    float* to = p.outputs + line * columns;
    for (Index c = 0; c < columns; c += kWidth) {
      const Integers kept = is_kept(d, column_hash(d, Bits(lane_numbers()) + static_cast<std::uint32_t>(c)) ^ hash);
      store(to + c, kept ? load(from + c, columns - c) * d.scale : Vector{}, columns - c);
    }
  }
}

}  // namespace
}  // namespace varseq
