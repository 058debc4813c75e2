// The maths of each cell between its matrix products, for one step of one row.
//
// Each function handles the vector of units that starts at `u`. Gates lie side by side without
// padding, as in Keras, so they are stored with a count; lanes past it hold junk that no product reads.
#pragma once

#include "vector.h"

namespace varseq {
namespace {

struct Step {
  Index units;
  float* gates;          // the input's share, until forward() replaces it with the activations
  float* operand;        // h * mask: the left factor of the first product
  float* reset_operand;  // r * h * mask: the left factor of the second
  float* previous;
  float* candidate;
  const float* product;  // forward: this stage's result; backward: the next stage's operand gradient
  const float* mask;
  float* h;  // backward: the gradients of the states
  float* c;
  float* delta;            // gradient of the input's share of the gates
  float* recurrent_delta;  // gradient of the first product

  VARSEQ_INLINE Vector get(const float* from, int gate, Index u) const { return load(from + gate * units + u); }
  VARSEQ_INLINE Vector total(int gate, Index u) const { return get(gates, gate, u) + get(product, gate, u); }
  VARSEQ_INLINE void put(float* to, int gate, Index u, Vector value) const {
    store(to + gate * units + u, value, units - u);
  }
};

// backward() leaves in `h` only the gradient that bypasses the first product.
struct Lstm {
  static constexpr int kStages = 1;

  static VARSEQ_INLINE void forward(const Step& s, int, Index u) {
    const Vector i = sigmoid(s.total(0, u)), f = sigmoid(s.total(1, u));
    const Vector g = tanh(s.total(2, u)), o = sigmoid(s.total(3, u));
    const Vector before = load(s.c + u), c = f * before + i * g;
    s.put(s.gates, 0, u, i);
    s.put(s.gates, 1, u, f);
    s.put(s.gates, 2, u, g);
    s.put(s.gates, 3, u, o);
    store(s.previous + u, before);
    store(s.c + u, c);
    store(s.h + u, o * tanh(c));
  }

  static VARSEQ_INLINE void backward(const Step& s, int, Index u) {
    const Vector i = s.get(s.gates, 0, u), f = s.get(s.gates, 1, u);
    const Vector g = s.get(s.gates, 2, u), o = s.get(s.gates, 3, u);
    const Vector before = load(s.previous + u), squashed = tanh(f * before + i * g);
    const Vector dh = load(s.h + u), dc = load(s.c + u) + dh * o * tanh_slope(squashed);
    s.put(s.delta, 0, u, dc * g * sigmoid_slope(i));
    s.put(s.delta, 1, u, dc * before * sigmoid_slope(f));
    s.put(s.delta, 2, u, dc * i * tanh_slope(g));
    s.put(s.delta, 3, u, dh * squashed * sigmoid_slope(o));
    store(s.c + u, dc * f);
    store(s.h + u, Vector{});
  }
};

// What the two GRUs share: h = z * h + (1 - z) * n.
struct Gru {
  static VARSEQ_INLINE void blend(const Step& s, Index u, Vector z, Vector n) {
    const Vector before = load(s.h + u);
    s.put(s.gates, 2, u, n);
    store(s.previous + u, before);
    store(s.h + u, z * before + (1.0f - z) * n);
  }

  struct Deltas {
    Vector z, n;
  };

  static VARSEQ_INLINE Deltas blend_backward(const Step& s, Index u) {
    const Vector z = s.get(s.gates, 0, u), n = s.get(s.gates, 2, u), dh = load(s.h + u);
    const Deltas d{dh * (load(s.previous + u) - n) * sigmoid_slope(z), dh * (1.0f - z) * tanh_slope(n)};
    s.put(s.delta, 0, u, d.z);
    s.put(s.delta, 2, u, d.n);
    store(s.h + u, dh * z);
    return d;
  }
};

struct GruResetAfter : Gru {
  static constexpr int kStages = 1;

  static VARSEQ_INLINE void forward(const Step& s, int, Index u) {
    const Vector z = sigmoid(s.total(0, u)), r = sigmoid(s.total(1, u));
    const Vector candidate = s.get(s.product, 2, u), n = tanh(s.get(s.gates, 2, u) + r * candidate);
    s.put(s.gates, 0, u, z);
    s.put(s.gates, 1, u, r);
    store(s.candidate + u, candidate);
    blend(s, u, z, n);
  }

  static VARSEQ_INLINE void backward(const Step& s, int, Index u) {
    const Deltas d = blend_backward(s, u);
    const Vector r = s.get(s.gates, 1, u), dr = d.n * load(s.candidate + u) * sigmoid_slope(r);
    s.put(s.delta, 1, u, dr);
    s.put(s.recurrent_delta, 0, u, d.z);
    s.put(s.recurrent_delta, 1, u, dr);
    s.put(s.recurrent_delta, 2, u, d.n * r);
  }
};

struct GruResetBefore : Gru {
  static constexpr int kStages = 2;

  static VARSEQ_INLINE void forward(const Step& s, int stage, Index u) {
    if (stage == 1) {
      return blend(s, u, s.get(s.gates, 0, u), tanh(s.get(s.gates, 2, u) + load(s.product + u)));
    }
    const Vector z = sigmoid(s.total(0, u)), r = sigmoid(s.total(1, u));
    s.put(s.gates, 0, u, z);
    s.put(s.gates, 1, u, r);
    store(s.reset_operand + u, r * load(s.operand + u));
  }

  static VARSEQ_INLINE void backward(const Step& s, int stage, Index u) {
    if (stage == 1) {
      blend_backward(s, u);
      return;
    }
    const Vector r = s.get(s.gates, 1, u), back = load(s.product + u);
    s.put(s.delta, 1, u, back * load(s.operand + u) * sigmoid_slope(r));
    store(s.h + u, load(s.h + u) + back * r * load(s.mask + u));
  }
};

template <bool kRelu>
struct Simple {
  static constexpr int kStages = 1;

  static VARSEQ_INLINE void forward(const Step& s, int, Index u) {
    const Vector x = s.total(0, u), h = kRelu ? (x < Vector{} ? Vector{} : x) : tanh(x);
    store(s.gates + u, h);
    store(s.h + u, h);
  }

  static VARSEQ_INLINE void backward(const Step& s, int, Index u) {
    const Vector h = load(s.gates + u);
    store(s.delta + u, load(s.h + u) * (kRelu ? (h > Vector{} ? splat(1) : Vector{}) : tanh_slope(h)));
    store(s.h + u, Vector{});
  }
};

}  // namespace
}  // namespace varseq
