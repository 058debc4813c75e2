// Compiled as VARSEQ_TABLE for AMX, for AVX-512's bfloat16 instructions, and in generic vectors for the tests.
//
// All of them multiply pairs: a 32-bit word holds two numbers that are neighbours in the depth.
#include "half.h"

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#include "packing.h"
#include "vector.h"

namespace varseq {
namespace {

static_assert(kWidth == 16 && kHalfPanelWidth == kTileVectors * kWidth);
using Pairs = std::uint32_t __attribute__((vector_size(64)));

// The left factor is rounded in blocks of this size, on the stack.
constexpr Index kBlockRows = 160, kBlockDepth = 256;
constexpr Index kLeftStride = kBlockDepth / kHalfDepth | 1;  // in Pairs; odd, to spread over the cache's sets

#if defined(__AVX512BF16__)
// The 32 numbers of a and then b, in their order.
VARSEQ_INLINE Pairs in_turn(Vector a, Vector b) { return Pairs(_mm512_cvtne2ps_pbh(b, a)); }

// Each number of a, with that of b.
VARSEQ_INLINE Pairs side_by_side(Vector a, Vector b) {
  const Pairs order = Pairs{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001u + 0x100000u;
  return Pairs(_mm512_permutexvar_epi16(__m512i(order), __m512i(in_turn(a, b))));
}

VARSEQ_INLINE Pairs pick(Pairs a, Pairs b, Pairs places) {
  return Pairs(_mm512_permutex2var_epi32(__m512i(a), __m512i(places), __m512i(b)));
}

[[maybe_unused]] VARSEQ_INLINE Vector add_products(Vector sum, Pairs a, Pairs b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#else
VARSEQ_INLINE Pairs pick(Pairs a, Pairs b, Pairs places) {
  for (int lane = 0; lane < kWidth; ++lane) places[lane] = places[lane] < kWidth ? a[places[lane]] : b[places[lane] - kWidth];
  return places;
}

// To the nearest, with halves to the even one. The result is in the high bits.
Pairs rounded(Vector x) {
  const Pairs bits = Pairs(x);
  return (x != x ? bits | 0x400000u : bits + 0x7fffu + ((bits >> 16) & 1)) & 0xffff0000u;
}

Pairs side_by_side(Vector a, Vector b) { return rounded(a) >> 16 | rounded(b); }

Pairs in_turn(Vector a, Vector b) {
  const Pairs even = Pairs{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 2;
  return side_by_side(Vector(pick(Pairs(a), Pairs(b), even)), Vector(pick(Pairs(a), Pairs(b), even + 1)));
}

VARSEQ_INLINE Vector add_products(Vector sum, Pairs a, Pairs b) {
  return sum + Vector(a & 0xffff0000u) * Vector(b & 0xffff0000u) + Vector(a << 16) * Vector(b << 16);
}
#endif

// Four perfect shuffles turn a square of 16 words over.
VARSEQ_INLINE void transpose(Pairs (&square)[kWidth]) {
  const Pairs low{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Pairs next[kWidth];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) next[2 * i] = pick(square[i], square[i + 8], low), next[2 * i + 1] = pick(square[i], square[i + 8], low + 8);
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) square[i] = next[i];
  }
}

// Up to 32 numbers that lie together.
VARSEQ_INLINE Pairs pairs_along(const float* from, Index count) {
  return in_turn(load(from, count), count > kWidth ? load(from + kWidth, count - kWidth) : Vector{});
}

// Up to 16 columns of the rows k and k + 1 of a matrix. Past its depth come `last`, if there is one, and zeros.
VARSEQ_INLINE Pairs pairs_down(const float* matrix, Index stride, Index k, Index depth, Index count, const float* last = nullptr) {
  const auto row = [&](Index i) { return i < depth ? load(matrix + i * stride, count) : i == depth && last ? load(last, count) : Vector{}; };
  return side_by_side(row(k), row(k + 1));
}

void pack(const Packing& p, Index first_panel, Index end_panel) {
  const Index depth = (p.depth + (p.bias != nullptr) + kHalfDepth - 1) / kHalfDepth * kHalfDepth;
  for (Index k = 0; k < depth; k += kHalfDepth) {
    for (Index c = first_panel * p.width; c < smaller(end_panel * p.width, p.columns); c += kWidth) {
      Pairs square[kWidth];
      for (Index i = 0; i < kWidth; ++i) {
        if (p.transposed) {
          square[i] = c + i < p.columns ? pairs_along(p.matrix + (c + i) * p.stride + k, p.depth - k) : Pairs{};
        } else {
          square[i] = pairs_down(p.matrix + c, p.stride, k + 2 * i, p.depth, p.columns - c, p.bias ? p.bias + c : nullptr);
        }
      }
      if (p.transposed) transpose(square);
      float* to = p.to + (c / p.width * depth + k) / 2 * p.width + c % p.width;
      for (Index i = 0; i < kWidth; ++i) store(to + i * p.width, Vector(square[i]));
    }
  }
}

// A block of the left factor, with each row's pairs together.
void round_left(const Product& p, Index first_row, Index rows, Index first, Index depth, Pairs* to) {
  const float* from = p.left + first_row * p.left_row_stride + first * p.left_depth_stride;
  if (p.left_depth_stride == 1) {
    for (Index r = 0; r < rows; ++r) {
      for (Index k = 0; k < depth; k += kHalfDepth) to[r * kLeftStride + k / kHalfDepth] = pairs_along(from + r * p.left_row_stride + k, depth - k);
    }
    return;
  }
  for (Index k = 0; k < depth; k += kHalfDepth) {
    for (Index r = 0; r < rows; r += kWidth) {
      Pairs square[kWidth];
      for (Index i = 0; i < kWidth; ++i) square[i] = pairs_down(from + r, p.left_depth_stride, k + 2 * i, depth, rows - r);
      transpose(square);
      for (Index i = 0; i < kWidth; ++i) to[(r + i) * kLeftStride + k / kHalfDepth] = square[i];
    }
  }
}

// A block of the left factor times one panel, both rounded.
struct Block {
  Index rows, depth, vectors;
  const Pairs* left;
  const float* right;  // pairs too, but perhaps not aligned
  Index right_stride;
  float* out;
  Index out_stride;
  bool add;
};

#if defined(__AMX_BF16__)
constexpr Index kRowsAtOnce = 32;

// Tiles 0 to 3 are sums, 4 and 5 the two halves of the rows, and 6 and 7 two vectors of columns.
void shape_tiles(Index rows) {
  const auto first = static_cast<std::uint32_t>(smaller(rows, 16)), second = static_cast<std::uint32_t>(larger(rows - 16, 1));
  constexpr std::uint32_t kBytes = 64 * 0x10001;
  const Pairs wanted{1, 0, 0, 0, kBytes, kBytes, kBytes, kBytes, 0, 0, 0, 0, first * 0x101 + second * 0x1010000, first + second * 0x100 + 0x10100000};
  Pairs current;  // Asking is much quicker than setting.
  asm volatile("sttilecfg %0" : "=m"(current));
  if (_mm512_cmpneq_epi32_mask(__m512i(current), __m512i(wanted))) asm volatile("ldtilecfg %0" : : "m"(wanted));
}

template <bool kTall, bool kWide>
VARSEQ_INLINE void tiles(const Block& b, const Pairs* left, const float* right, float* out) {
  const Index out_bytes = b.out_stride * sizeof(float), right_bytes = b.right_stride * sizeof(float);
  float* lower = kTall ? out + 16 * b.out_stride : out;
#define VARSEQ_EACH_SUM(ACT)                  \
  ACT(0, out);                                \
  if (kWide) ACT(1, out + kWidth);            \
  if (kTall) ACT(2, lower);                   \
  if (kTall && kWide) ACT(3, lower + kWidth)
#define VARSEQ_LOAD(tile, at) _tile_loadd(tile, at, out_bytes)
#define VARSEQ_ZERO(tile, at) _tile_zero(tile)
#define VARSEQ_STORE(tile, at) _tile_stored(tile, at, out_bytes)
  if (b.add) {
    VARSEQ_EACH_SUM(VARSEQ_LOAD);
  } else {
    VARSEQ_EACH_SUM(VARSEQ_ZERO);
  }
  for (Index k = 0; k < b.depth; k += kHalfDepth, ++left, right += 16 * b.right_stride) {
    _tile_loadd(4, left, kLeftStride * sizeof(Pairs));
    _tile_loadd(6, right, right_bytes);
    _tile_dpbf16ps(0, 4, 6);
    if (kWide) _tile_loadd(7, right + kWidth, right_bytes);
    if (kWide) _tile_dpbf16ps(1, 4, 7);
    if (kTall) _tile_loadd(5, left + 16 * kLeftStride, kLeftStride * sizeof(Pairs));
    if (kTall) _tile_dpbf16ps(2, 5, 6);
    if (kTall && kWide) _tile_dpbf16ps(3, 5, 7);
  }
  VARSEQ_EACH_SUM(VARSEQ_STORE);
}

// All the tiles have one shape, since a change of shape is slow. So the rows are a multiple of 32, or fewer.
void multiply_block(const Block& b) {
  asm volatile("" : : : "memory");  // GCC does not know that the tiles read and write memory.
  shape_tiles(smaller(b.rows, kRowsAtOnce));
  for (Index r = 0; r < b.rows; r += kRowsAtOnce) {
    for (Index v = 0; v < b.vectors; v += 2) {
      const auto run = b.rows > 16 ? (v + 1 < b.vectors ? tiles<true, true> : tiles<true, false>)
                                   : (v + 1 < b.vectors ? tiles<false, true> : tiles<false, false>);
      run(b, b.left + r * kLeftStride, b.right + v * kWidth, b.out + r * b.out_stride + v * kWidth);
    }
  }
  asm volatile("" : : : "memory");
}
#else
constexpr Index kRowsAtOnce = 1;

template <int kRows, int kVectors>
void tile(const Block& b, Index row, Index rows, Index vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile<kRows - 1, kVectors>(b, row, rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return tile<kRows, kVectors - 1>(b, row, rows, vectors);
  }
  Vector sum[kRows][kVectors] = {};
  const auto* left = reinterpret_cast<const std::uint32_t*>(b.left + row * kLeftStride);
  for (Index k = 0; 2 * k < b.depth; ++k) {
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const Pairs pair = Pairs{} + left[r * kLeftStride * kWidth + k];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sum[r][v] = add_products(sum[r][v], pair, Pairs(load(b.right + k * b.right_stride + v * kWidth)));
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      float* to = b.out + (row + r) * b.out_stride + v * kWidth;
      store(to, b.add ? load(to) + sum[r][v] : sum[r][v]);
    }
  }
}

void multiply_block(const Block& b) {
  constexpr int kRows = 4;
  for (Index row = 0; row < b.rows; row += kRows) tile<kRows, kTileVectors>(b, row, b.rows - row, b.vectors);
}
#endif

void multiply(const Product& p, Index first_panel, Index end_panel) {
  Pairs left[kBlockRows * kLeftStride];
  alignas(64) float right[kBlockDepth / 2 * kHalfPanelWidth];
  for (Index k = 0; k < p.depth; k += kBlockDepth) {
    const Index depth = smaller(kBlockDepth, p.depth - k);
    for (Index row = 0; row < p.rows; row += kBlockRows) {
      const Index rows = smaller(kBlockRows, p.rows - row), whole = rows / kRowsAtOnce * kRowsAtOnce;
      round_left(p, row, rows, k, depth, left);
      for (Index i = first_panel; i < end_panel; ++i) {
        const Index panel = p.backwards ? first_panel + end_panel - 1 - i : i, column = panel * kHalfPanelWidth;
        const float* given = p.right.data + panel * p.right.panel_stride;
        Block b{whole, depth, smaller(kTileVectors, (p.columns - column + kWidth - 1) / kWidth), left, right, kHalfPanelWidth,
                p.out + row * p.out_stride + column, p.out_stride, p.add || k > 0};
        if (p.right.rounded) {
          b.right_stride = p.right.depth_stride;
          b.right = given + k / 2 * b.right_stride;
        } else {
          given += k * p.right.depth_stride;
          for (Index d = 0; d < (depth + kHalfDepth - 1) / kHalfDepth * kHalfDepth; d += 2) {
            for (Index c = 0; c < b.vectors * kWidth; c += kWidth) {
              store(right + d / 2 * kHalfPanelWidth + c, Vector(pairs_down(given + c, p.right.depth_stride, d, depth, kWidth)));
            }
          }
        }
        // The two shapes of block take turns to go first, which halves the changes of shape.
        for (Index part = 0; part < 2; ++part) {
          const Index first = (part + i) % 2 ? whole : 0;
          Block own = b;
          own.rows = (part + i) % 2 ? rows - whole : whole;
          if (own.rows == 0) continue;
          own.left += first * kLeftStride;
          own.out += first * p.out_stride;
          multiply_block(own);
        }
      }
    }
  }
}

}  // namespace

const HalfKernels VARSEQ_TABLE = {pack, multiply};

}  // namespace varseq
