// Layer normalization over the features of each line.
#pragma once

#include "dropout.h"

namespace varseq {
namespace {

// A line of the values, less its mean and over its deviation.
class Standardized {
 public:
  Standardized(const Normalization& p, Index line) : values_(p.values + line * p.features), features_(p.features) {
    Vector sum{}, squares{};
    for (Index f = 0; f < features_; f += kWidth) sum += load(values_ + f, features_ - f);
    mean_ = total(sum) / features_;
    for (Index f = 0; f < features_; f += kWidth) squares += at(f) * at(f);
    scale = 1 / __builtin_sqrtf(total(squares) / features_ + p.epsilon);
  }

  // The spare lanes are zero.
  VARSEQ_INLINE Vector at(Index f) const {
    const Vector value = (load(values_ + f, features_ - f) - mean_) * scale;
    return features_ - f >= kWidth ? value : lane_numbers() < static_cast<int>(features_ - f) ? value : Vector{};
  }

  float scale = 1;

 private:
  const float* values_;
  Index features_;
  float mean_;
};

void normalize(const Normalization& given, float* outputs, Range lines) {
  const Normalization p = given;
  for (Index line = lines.begin; line < lines.end; ++line) {
    const Standardized x(p, line);
    for (Index f = 0, left = p.features; left > 0; f += kWidth, left -= kWidth) {
      store(outputs + line * p.features + f, x.at(f) * load(p.gamma + f, left) + load(p.beta + f, left), left);
    }
  }
}

void normalize_back(const Normalization& given, const NormalizationGradients& gradients, Range lines) {
  const Normalization p = given;
  const NormalizationGradients g = gradients;
  for (Index line = lines.begin; line < lines.end; ++line) {
    const Standardized x(p, line);
    const float* from = g.outputs + line * p.features;
    Vector sum{}, along{};
    for (Index f = 0, left = p.features; left > 0; f += kWidth, left -= kWidth) {
      const Vector delta = load(from + f, left), scaled = delta * load(p.gamma + f, left), value = x.at(f);
      sum += scaled;
      along += scaled * value;
      store(g.gamma + f, load(g.gamma + f) + delta * value);
      store(g.beta + f, load(g.beta + f) + delta);
    }
    const float mean = total(sum) / p.features, slope = total(along) / p.features;
    for (Index f = 0, left = p.features; left > 0; f += kWidth, left -= kWidth) {
      const Vector scaled = load(from + f, left) * load(p.gamma + f, left);
      store(g.values + line * p.features + f, (scaled - mean - x.at(f) * slope) * x.scale, left);
    }
  }
}

}  // namespace
}  // namespace varseq
