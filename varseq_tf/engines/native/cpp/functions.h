// Functions of a vector that programs use. All keep their relative accuracy near zero and in their tails.
#pragma once

#include "vector.h"

namespace varseq {
namespace {

using Integers = int __attribute__((vector_size(4 * kWidth)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

VARSEQ_INLINE Vector flag(Integers condition) { return condition ? splat(1) : Vector{}; }
VARSEQ_INLINE Vector abs(Vector x) { return Vector(Integers(x) & 0x7fffffff); }
// A NaN passes through, as in TensorFlow.
VARSEQ_INLINE Vector maximum(Vector a, Vector b) { return ((a > b) | (a != a)) ? a : b; }
VARSEQ_INLINE Vector minimum(Vector a, Vector b) { return ((a < b) | (a != a)) ? a : b; }

// To the nearest whole number, with halves to the even one. From 2^23 on, floats are whole.
VARSEQ_INLINE Vector round(Vector x) {
  const Vector shift = x < 0 ? splat(-0x1p23f) : splat(0x1p23f);
  return abs(x) < 0x1p23f ? (x + shift) - shift : x;
}

VARSEQ_INLINE Vector floor(Vector x) { return round(x) - flag(round(x) > x); }

// 2^n e^r, with |r| up to ln(2) / 2. The power is applied in two halves, so that it may overflow or underflow.
VARSEQ_INLINE Vector exp(Vector x) {
  x = clamp(x, 104.0f);
  const Vector shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  const Vector r = x - n * kLn2High - n * kLn2Low, s = r * r;
  const Vector series = 1.0f + r + s * (0.5f + r * (1.0f / 6) + s * (1.0f / 24 + r * (1.0f / 120) + s * (1.0f / 720)));
  const Integers biased = ((Integers(shifted) & 0xffff) + 254) & 0x1ff, half = biased >> 1;
  return series * Vector(half << 23) * Vector((biased - half) << 23);
}

VARSEQ_INLINE Vector expm1(Vector x) {
  const Vector t = tanh(0.5f * x);
  return abs(x) < 1.0f ? 2.0f * t / (1.0f - t) : exp(x) - 1.0f;
}

// n ln(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is within a factor of sqrt(2) of 1.
VARSEQ_INLINE Vector log(Vector x) {
  const Integers bits = Integers(abs(x)), n = (bits - 0x3f3504f3) >> 23;
  const Vector m = Vector(bits - n * (1 << 23)), power = __builtin_convertvector(n, Vector);
  const Vector t = (m - 1.0f) / (m + 1.0f), s = t * t;
  const Vector series = 2.0f + s * (2.0f / 3 + s * (2.0f / 5 + s * (2.0f / 7 + s * (2.0f / 9))));
  const Vector usual = power * kLn2High + (power * kLn2Low + t * series);
  return x > 0 ? (x < kInfinity ? usual : x) : x == 0 ? splat(-kInfinity) : splat(__builtin_nanf(""));
}

// The second term makes up for what rounding 1 + x lost.
VARSEQ_INLINE Vector log1p(Vector x) {
  const Vector sum = 1.0f + x;
  return log(sum) + (abs(x) < 0.5f ? (x - (sum - 1.0f)) / sum : Vector{});
}

VARSEQ_INLINE Vector logistic(Vector x) { return 1.0f / (1.0f + exp(-x)); }
VARSEQ_INLINE Vector softplus(Vector x) { return (x > 0 ? x : Vector{}) + log1p(exp(-abs(x))); }

// t exp(p(t) - x^2), with t = 1 / (1 + |x| / 2) and p fitted by least squares.
VARSEQ_INLINE Vector erfc(Vector x) {
  constexpr float kFit[] = {1.591031320e-01f, -7.574169008e-01f, 1.335334461e+00f, -9.314164696e-01f, 1.117484399e-01f,
                            -9.920816287e-02f, 6.815790036e-02f, 3.797706324e-01f, 9.994122548e-01f, -1.265485229e+00f};
  const Vector t = 1.0f / (1.0f + 0.5f * abs(x));
  Vector p{};
  for (const float coefficient : kFit) p = p * t + coefficient;
  const Vector tail = t * exp(p - x * x);
  return x < 0 ? 2.0f - tail : tail;
}

// For what cells seldom use.
template <typename Function>
VARSEQ_INLINE Vector by_lane(Vector a, Vector b, const Function& function) {
  for (int lane = 0; lane < kWidth; ++lane) a[lane] = function(a[lane], b[lane]);
  return a;
}

// The result has the sign of the divisor.
VARSEQ_INLINE Vector modulo(Vector a, Vector b) {
  const Vector rest = by_lane(a, b, [](float x, float y) { return __builtin_fmodf(x, y); });
  return ((rest != 0) & ((rest < 0) != (b < 0))) ? rest + b : rest;
}

VARSEQ_INLINE float total(Vector x) {
#pragma GCC unroll 4
  for (int half = kWidth / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  }
  return x[0];
}

}  // namespace
}  // namespace varseq
