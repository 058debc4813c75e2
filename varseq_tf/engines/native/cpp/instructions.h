// What each instruction of a program does to a block of rows, other than the products.
#pragma once

#include "functions.h"
#include "program.h"

namespace varseq {
namespace {

// Where the first row of a block lies in each space, and how far apart the rows are.
struct Frame {
  float* at[kSpaces];
  Index stride[kSpaces];

  VARSEQ_INLINE float* start(const View& view) const { return at[view.space] + view.offset; }
};

struct Operand {
  VARSEQ_INLINE Operand(const Frame& frame, const View& view)
      : at(frame.start(view)), row_stride(frame.stride[view.space]), stride(view.stride), repeated(view.repeated) {}

  VARSEQ_INLINE float* line(Index row, Index index) const { return at + row * row_stride + index * stride; }
  VARSEQ_INLINE Vector get(const float* line, Index u) const { return repeated ? splat(*line) : load(line + u); }

  float* const at;
  const Index row_stride, stride;
  const bool repeated;
};

template <typename Function>
__attribute__((noinline)) void map(const Instruction& in, const Frame& frame, Index rows, const Function& function) {
  const Operand to(frame, in.to), a(frame, in.from[0]), b(frame, in.from[1]), c(frame, in.from[2]);
  const Index lines = in.lines, width = in.width, whole = in.option ? width : width / kWidth * kWidth;
  if (lines == 1 && whole == width && !(a.repeated || b.repeated || c.repeated)) {
    for (Index row = 0; row < rows; ++row) {
      float* out = to.line(row, 0);
      const float *x = a.line(row, 0), *y = b.line(row, 0), *z = c.line(row, 0);
      for (Index u = 0; u < width; u += kWidth) store(out + u, function(load(x + u), load(y + u), load(z + u)));
    }
    return;
  }
  for (Index row = 0; row < rows; ++row) {
    for (Index line = 0; line < lines; ++line) {
      float* out = to.line(row, line);
      const float *x = a.line(row, line), *y = b.line(row, line), *z = c.line(row, line);
      Index u = 0;
      for (; u < whole; u += kWidth) store(out + u, function(a.get(x, u), b.get(y, u), c.get(z, u)));
      if (u < width) store(out + u, function(a.get(x, u), b.get(y, u), c.get(z, u)), width - u);
    }
  }
}

// Of the products of two operands. What lies past the end of a line stays out.
void sum(const Instruction& in, const Frame& frame, Index rows) {
  const Operand to(frame, in.to), a(frame, in.from[0]), b(frame, in.from[1]);
  const Index lines = in.lines, width = in.width, whole = width / kWidth * kWidth;
  Integers lane;
  for (int i = 0; i < kWidth; ++i) lane[i] = i;
  const Integers is_real = lane < static_cast<int>(width - whole);
  for (Index row = 0; row < rows; ++row) {
    for (Index line = 0; line < lines; ++line) {
      const float *x = a.line(row, line), *y = b.line(row, line);
      Vector sums{};
      for (Index u = 0; u < whole; u += kWidth) sums += a.get(x, u) * b.get(y, u);
      if (whole < width) sums += is_real ? a.get(x, whole) * b.get(y, whole) : Vector{};
      *to.line(row, line) = total(sums);
    }
  }
}

void greatest(const Instruction& in, const Frame& frame, Index rows) {
  const Operand to(frame, in.to), a(frame, in.from[0]);
  for (Index row = 0; row < rows; ++row) {
    for (Index line = 0; line < in.lines; ++line) {
      const float* x = a.line(row, line);
      float best = x[0];
      for (Index u = 1; u < in.width && !a.repeated; ++u) best = x[u] > best || x[u] != x[u] ? x[u] : best;
      *to.line(row, line) = best;
    }
  }
}

#define VARSEQ_RULE(code, result) \
  case Code::code:                \
    return map(in, frame, rows, [](Vector a, [[maybe_unused]] Vector b, [[maybe_unused]] Vector c) { return result; })

VARSEQ_INLINE void execute(const Instruction& in, const Frame& frame, Index rows) {
  switch (in.code) {
    VARSEQ_RULE(kCopy, a);
    VARSEQ_RULE(kAbs, abs(a));
    VARSEQ_RULE(kFloor, floor(a));
    VARSEQ_RULE(kRound, round(a));
    VARSEQ_RULE(kSqrt, sqrt(a));
    VARSEQ_RULE(kExp, exp(a));
    VARSEQ_RULE(kExpm1, expm1(a));
    VARSEQ_RULE(kLog, log(a));
    VARSEQ_RULE(kLog1p, log1p(a));
    VARSEQ_RULE(kTanh, tanh(a));
    VARSEQ_RULE(kSigmoid, logistic(a));
    VARSEQ_RULE(kSoftplus, softplus(a));
    VARSEQ_RULE(kErfc, erfc(a));
    VARSEQ_RULE(kSin, by_lane(a, a, [](float x, float) { return __builtin_sinf(x); }));
    VARSEQ_RULE(kCos, by_lane(a, a, [](float x, float) { return __builtin_cosf(x); }));
    VARSEQ_RULE(kAdd, a + b);
    VARSEQ_RULE(kSubtract, a - b);
    VARSEQ_RULE(kMultiply, a * b);
    VARSEQ_RULE(kDivide, a / b);
    VARSEQ_RULE(kMaximum, maximum(a, b));
    VARSEQ_RULE(kMinimum, minimum(a, b));
    VARSEQ_RULE(kPower, by_lane(a, b, [](float x, float y) { return __builtin_powf(x, y); }));
    VARSEQ_RULE(kModulo, modulo(a, b));
    VARSEQ_RULE(kLess, flag(a < b));
    VARSEQ_RULE(kLessEqual, flag(a <= b));
    VARSEQ_RULE(kEqual, flag(a == b));
    VARSEQ_RULE(kTanhGradient, b * tanh_slope(a));
    VARSEQ_RULE(kSigmoidGradient, b * sigmoid_slope(a));
    VARSEQ_RULE(kSelect, a != 0 ? b : c);
    VARSEQ_RULE(kMultiplyAdd, a * b + c);
    case Code::kSum: return sum(in, frame, rows);
    case Code::kMax: return greatest(in, frame, rows);
    default: return;
  }
}

#undef VARSEQ_RULE

}  // namespace
}  // namespace varseq
