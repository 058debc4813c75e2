// The vector type of the instruction set being compiled for, and the activations on it.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "rnn.h"

#define VARSEQ_INLINE inline __attribute__((always_inline))

namespace varseq {
namespace {

// A tile of a product is kTileRows x kTileVectors accumulators, as many as the registers hold.
#if defined(__AVX512F__) || defined(VARSEQ_WIDE)
constexpr int kWidth = 16, kTileRows = 6, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kWidth = 8, kTileRows = 4, kTileVectors = 3;
#else
constexpr int kWidth = 4, kTileRows = 3, kTileVectors = 3;
#endif

using Vector = float __attribute__((vector_size(4 * kWidth)));
typedef float UnalignedVector __attribute__((vector_size(4 * kWidth), aligned(4)));

VARSEQ_INLINE Vector splat(float value) { return value - Vector{}; }
VARSEQ_INLINE Vector load(const float* from) { return *reinterpret_cast<const UnalignedVector*>(from); }
VARSEQ_INLINE void store(float* to, Vector value) { *reinterpret_cast<UnalignedVector*>(to) = value; }

// The forms with a count touch no more than `count` floats.
#if defined(__AVX512F__)
VARSEQ_INLINE __mmask16 first_lanes(Index count) { return static_cast<__mmask16>((1u << count) - 1); }

VARSEQ_INLINE Vector load(const float* from, Index count) {
  return count >= kWidth ? load(from) : Vector(_mm512_maskz_loadu_ps(first_lanes(count), from));
}

VARSEQ_INLINE void store(float* to, Vector value, Index count) {
  if (count >= kWidth) return store(to, value);
  _mm512_mask_storeu_ps(to, first_lanes(count), value);
}
#elif defined(__AVX2__)
VARSEQ_INLINE Vector load(const float* from, Index count) {
  if (count >= kWidth) return load(from);
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), lanes));
}

// In pieces of four, two and one, since the masked store is slow on AMD's processors.
VARSEQ_INLINE void store(float* to, Vector value, Index count) {
  if (count >= kWidth) return store(to, value);
  __m128 rest = _mm256_castps256_ps128(value);
  if (count & 4) {
    _mm_storeu_ps(to, rest);
    rest = _mm256_extractf128_ps(value, 1);
    to += 4;
  }
  if (count & 2) {
    _mm_storel_pi(reinterpret_cast<__m64*>(to), rest);
    rest = _mm_movehl_ps(rest, rest);
    to += 2;
  }
  if (count & 1) _mm_store_ss(to, rest);
}
#else
VARSEQ_INLINE Vector load(const float* from, Index count) {
  if (count >= kWidth) return load(from);
  Vector value{};
  for (int lane = 0; lane < kWidth - 1; ++lane) {
    if (lane < count) value[lane] = from[lane];
  }
  return value;
}

VARSEQ_INLINE void store(float* to, Vector value, Index count) {
  if (count >= kWidth) return store(to, value);
  for (int lane = 0; lane < kWidth - 1; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
}
#endif

// Not those of std, which the linker could share between instruction sets.
VARSEQ_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
VARSEQ_INLINE Index larger(Index a, Index b) { return a > b ? a : b; }

// A NaN in x passes through.
VARSEQ_INLINE Vector at_least(Vector x, Vector least) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, least, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(least, x);
#else
  return least > x ? least : x;
#endif
}

// A NaN passes through.
VARSEQ_INLINE Vector clamp(Vector x, float bound) {
#if defined(__AVX512F__)
  // The masked forms, because the plain ones trip GCC 12's uninitialised-value warning.
  return _mm512_maskz_max_ps(0xffff, splat(-bound), _mm512_maskz_min_ps(0xffff, splat(bound), x));
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(-bound), _mm256_min_ps(splat(bound), x));
#else
  x = x > splat(bound) ? splat(bound) : x;
  return x < splat(-bound) ? splat(-bound) : x;
#endif
}

VARSEQ_INLINE Vector sqrt(Vector x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kWidth; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// A minimax fit on [0, 9], good to 2e-8 before rounding. It passes 1 just after 9 and is cut off
// there, so saturated gates are exactly 0 or 1.
VARSEQ_INLINE Vector tanh(Vector x) {
  x = clamp(x, 10.0f);
  const Vector s = x * x;
  const Vector above =
      (((1.341982792e-08f * s + 2.066126581e-05f) * s + 3.498996375e-03f) * s + 1.338398010e-01f) * s + 1.0f;
  const Vector below =
      (((7.804731581e-07f * s + 3.291038738e-04f) * s + 2.589020692e-02f) * s + 4.671730101e-01f) * s + 1.0f;
  return clamp(x * above / below, 1.0f);
}

VARSEQ_INLINE Vector sigmoid(Vector x) { return 0.5f * tanh(0.5f * x) + 0.5f; }

// Slopes, from the activation's output.
VARSEQ_INLINE Vector tanh_slope(Vector y) { return 1.0f - y * y; }
VARSEQ_INLINE Vector sigmoid_slope(Vector y) { return y * (1.0f - y); }

VARSEQ_INLINE void prefetch(const float* from, Index count) {
  for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

VARSEQ_INLINE void fill(float* to, Index count) {
  for (Index i = 0; i < count; i += kWidth) store(to + i, Vector{}, count - i);
}

// to = from, or from * scale where there is one.
VARSEQ_INLINE void copy(float* to, const float* from, Index count, const float* scale = nullptr) {
  for (Index i = 0; i < count; i += kWidth) {
    const Vector value = load(from + i, count - i);
    store(to + i, scale ? value * load(scale + i, count - i) : value, count - i);
  }
}

}  // namespace
}  // namespace varseq
