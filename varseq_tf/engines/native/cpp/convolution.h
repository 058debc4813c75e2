// A convolution as one product for each chunk of output steps, whose windows are laid out in the cache.
#pragma once

#include "layer_kernels.h"
#include "product.h"

namespace varseq {
namespace {

// Where the window of an output step lies.
class Window {
 public:
  Window(const Convolution& p, Index output) : p_(p), output_(output) {
    for (Index end = p.rows; end - row_ > 1;) {
      const Index middle = (row_ + end) / 2;
      (p.output_splits[middle] <= output ? row_ : end) = middle;
    }
  }

  void next() {
    for (++output_; row_ + 1 < p_.rows && p_.output_splits[row_ + 1] <= output_;) ++row_;
  }

  Range row() const { return {p_.row_splits[row_], p_.row_splits[row_ + 1]}; }
  Index index() const { return output_ - p_.output_splits[row_]; }

  // The step of the first tap, which may be before the row.
  Index start() const {
    const Index reach = (p_.taps - 1) * p_.dilation, outputs = p_.output_splits[row_ + 1] - p_.output_splits[row_];
    const Index missing = larger(0, (outputs - 1) * p_.stride + reach + 1 - (row().end - row().begin));
    return row().begin + index() * p_.stride - (p_.padding == Padding::kCausal ? reach : p_.padding == Padding::kSame ? missing / 2 : 0);
  }

 private:
  const Convolution& p_;
  Index output_, row_ = 0;
};

bool is_dense(const Convolution& p) { return p.taps == 1 && p.stride == 1; }

void gather_windows(const Convolution& p, const ConvolutionMemory& m, Index first, Index count) {
  Window window(p, first);
  for (Index i = 0; i < count; ++i, window.next()) {
    const Range row = window.row();
    float* to = m.windows + i * m.window_stride;
    for (Index tap = 0, at = window.start(); tap < p.taps; ++tap, at += p.dilation, to += p.features) {
      if (at >= row.begin && at < row.end) {
        copy(to, p.values + at * p.features, p.features);
      } else {
        fill(to, p.features);
      }
    }
  }
}

// Adds the windows in the memory to those of their steps that are `owned`.
void scatter_windows(const Convolution& p, const ConvolutionMemory& m, Index first, Index count, Range owned, float* sums) {
  Window window(p, first);
  for (Index i = 0; i < count; ++i, window.next()) {
    const Index begin = larger(window.row().begin, owned.begin), end = smaller(window.row().end, owned.end);
    const float* from = m.windows + i * m.window_stride;
    for (Index tap = 0, at = window.start(); tap < p.taps; ++tap, at += p.dilation, from += p.features) {
      for (Index f = 0; f < p.features && at >= begin && at < end; f += kWidth) {
        float* to = sums + at * p.features + f;
        store(to, load(to, p.features - f) + load(from + f, p.features - f), p.features - f);
      }
    }
  }
}

// No more than a chunk of outputs.
void convolve(const Convolution& p, const ConvolutionMemory& m, Range outputs) {
  const Index count = outputs.end - outputs.begin, depth = p.taps * p.features;
  const Index columns = p.columns, whole = columns / kLine * kLine;
  if (!is_dense(p)) gather_windows(p, m, outputs.begin, count);
  const float* left = is_dense(p) ? p.values + outputs.begin * depth : m.windows;
  const Index stride = is_dense(p) ? depth : m.window_stride;
  float* out = p.outputs + outputs.begin * columns;
  multiply({count, depth, whole, left, stride, 1, {p.kernel, columns, kPanelWidth}, out, columns});
  multiply({count, depth, columns - whole, left, stride, 1, m.last_columns, m.last_outputs, kLine});
  const Vector floor = splat(p.relu ? 0 : -__builtin_inff());
  for (Index i = 0; i < count; ++i, out += columns) {
    for (Index c = 0; c < columns; c += kWidth) {
      Vector sum = c < whole ? load(out + c) : load(m.last_outputs + i * kLine + c - whole);
      if (p.bias) sum += load(p.bias + c, columns - c);
      store(out + c, at_least(sum, floor), columns - c);
    }
  }
}

// A thread owns the input steps from the first window of its outputs to that of the next thread's. Some earlier
// windows reach those steps too, and it computes their gradients again. So no two threads add to one step.
void convolve_back(const Convolution& p, const ConvolutionGradients& g, const ConvolutionMemory& m, Range outputs) {
  const Index depth = p.taps * p.features, columns = p.columns;
  const auto first_step = [&](Index output) {
    if (output == 0 || output == p.output_splits[p.rows]) return output ? p.row_splits[p.rows] : 0;
    const Window window(p, output);
    return larger(window.start(), window.row().begin);
  };
  const Range owned{first_step(outputs.begin), first_step(outputs.end)};
  const bool direct = is_dense(p) && depth % kWidth == 0;
  if (g.values && !direct) fill(g.values + owned.begin * p.features, (owned.end - owned.begin) * p.features);
  float* bias = m.sums + depth * m.column_stride;
  fill(bias, m.column_stride);

  const auto unwind = [&](Index first, Index count, bool is_own) {
    for (Index i = 0; i < count; ++i) {
      const Index at = (first + i) * columns;
      for (Index c = 0; c < columns; c += kWidth) {
        Vector delta = load(g.outputs + at + c, columns - c);
        if (p.relu) delta = load(p.outputs + at + c, columns - c) > 0 ? delta : Vector{};
        store(m.deltas + i * m.column_stride + c, delta);
        if (is_own) store(bias + c, load(bias + c) + delta);
      }
    }
    if (g.values) {
      multiply({count, columns, depth, m.deltas, m.column_stride, 1, m.transposed,
                direct ? g.values + first * depth : m.windows, direct ? depth : m.window_stride});
      if (!direct) scatter_windows(p, m, first, count, owned, g.values);
    }
    if (!is_own) return;
    gather_windows(p, m, first, count);
    multiply({depth, count, columns, m.windows, 1, m.window_stride, {m.deltas, m.column_stride, kPanelWidth}, m.sums,
              m.column_stride, first > outputs.begin});
  };
  const Index earlier = g.values ? smaller(Window(p, outputs.begin).index(), (p.taps - 1) * p.dilation / p.stride) : 0;
  for (Index i = outputs.begin - earlier; i < outputs.begin; i += m.chunk) unwind(i, smaller(m.chunk, outputs.begin - i), false);
  for (Index i = outputs.begin; i < outputs.end; i += m.chunk) unwind(i, smaller(m.chunk, outputs.end - i), true);
}

}  // namespace
}  // namespace varseq
