// Runs the core on random shapes for the sanitizers. Every array has its exact size, and every way of
// computing a problem must agree with the plainest. Usage: stress [problems for each of two callers]
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "adam.h"
#include "plan.h"
#include "stress.h"

using namespace varseq;

bool agree(const Arrays& a, const Arrays& b, float tolerance) {
  for (std::size_t i = 0; i < a.size(); ++i) {
    float scale = 1;
    for (float value : a[i]) scale = std::max(scale, std::abs(value));
    for (std::size_t j = 0; j < a[i].size(); ++j) {
      if (!(std::abs(a[i][j] - b[i][j]) <= tolerance * scale)) return false;
    }
  }
  return true;
}

namespace {

// The outputs, then the gradients.
Arrays solve(const Problem& p, const Gradients& upstream, bool input_gradient) {
  Arrays results;
  const auto make = [&](Index size) { return results.emplace_back(size).data(); };
  const Index steps = p.row_splits[p.rows], width = p.directions * p.units, columns = gate_count(p.cell) * p.units;
  const Plan plan(p);
  std::vector<float> history(plan.history_size);
  Outputs outputs{upstream.sequences ? make(steps * width) : nullptr, {}, history.data()};
  Gradients g = upstream;
  g.history = history.data();
  g.values = input_gradient ? make(steps * p.features) : nullptr;
  for (int s = 0; s < state_count(p.cell); ++s) {
    outputs.states[s] = make(p.rows * width);
    g.initial[s] = p.initial[s] ? make(p.rows * width) : nullptr;
  }
  for (int d = 0; d < p.directions; ++d) {
    g.kernel[d] = make(p.features * columns);
    g.recurrent_kernel[d] = make(p.units * columns);
    g.bias[d] = make((p.cell == Cell::kGruResetAfter ? 2 : 1) * columns);
  }
  Problem inference = p;
  inference.keep = Keep::kNothing;
  forward(inference, Plan(inference), outputs);
  std::vector<float> packed(packed_size(p, plan));
  pack(p, plan, packed.data());
  Problem given = p;
  given.packed = p.threads % 2 ? nullptr : packed.data();
  forward(given, plan, outputs);
  backward(p, plan, g);
  return results;
}

// An `empty` problem has no rows, or no steps in them. Any other has at least one step.
bool check(unsigned seed, bool empty) {
  std::mt19937 random(seed);
  const auto between = [&](Index low, Index high) { return std::uniform_int_distribution<Index>(low, high)(random); };
  Arrays inputs;
  const auto draw = [&](Index size, float bound = 1) {
    std::vector<float>& array = inputs.emplace_back(size);
    for (float& value : array) value = std::uniform_real_distribution<float>(-bound, bound)(random);
    return array.data();
  };
  const auto maybe = [&](Index size) { return between(0, 1) ? draw(size) : nullptr; };

  // In turn: small, many rows, long rows, wide. Seeds 0 to 4 reach every cell, and 0 to 19 each in every kind.
  const unsigned kind = seed % 4;
  Problem p{};
  p.cell = static_cast<Cell>(seed % 5);
  p.directions = static_cast<int>(between(1, 2));
  p.rows = empty ? between(0, 2) : between(1, kind == 1 ? 130 : 9);
  p.features = between(1, 40);
  const bool one_step = seed % 3 == 2;  // Then the weights of whole vectors are not packed.
  p.units = one_step ? 16 * between(1, kind == 3 ? 18 : 3) : kind == 3 ? between(120, 300) : between(1, 40);
  std::vector<Index> splits{0};
  for (Index row = 0; row < p.rows; ++row) {
    const bool needs_step = row == p.rows - 1 && splits.back() == 0;
    splits.push_back(splits.back() + (empty ? 0 : between(needs_step, one_step ? 1 : kind == 2 ? 250 : 9)));
  }
  const Index steps = splits.back(), width = p.directions * p.units, columns = gate_count(p.cell) * p.units;
  p.row_splits = splits.data();
  p.values = draw(steps * p.features);
  for (int d = 0; d < p.directions; ++d) {
    p.direction[d] = {between(0, 1) == 1, draw(p.features * columns, 0.3f),
                      draw(p.units * columns, 1 / std::sqrt(2.0f * p.units)),
                      draw((p.cell == Cell::kGruResetAfter ? 2 : 1) * columns)};
  }
  p.input_mask = maybe(p.rows * p.directions * p.features);
  p.recurrent_mask = maybe(p.rows * width);
  Gradients upstream{};
  upstream.sequences = maybe(steps * width);
  for (int s = 0; s < state_count(p.cell); ++s) {
    p.initial[s] = maybe(p.rows * width);
    upstream.states[s] = maybe(p.rows * width);
  }
  const bool input_gradient = between(0, 1);

  p.keep = Keep::kEverything;
  p.threads = 1;
  const Arrays expected = solve(p, upstream, input_gradient);
  for (int index = 0; index <= static_cast<int>(kLastInstructionSet); ++index) {
    const auto set = static_cast<InstructionSet>(index);
    if (!can_run(set)) continue;
    p.instruction_set = set;
    p.keep = between(0, 1) ? Keep::kEverything : Keep::kCheckpoints;
    p.threads = static_cast<int>(between(1, 9));
    if (!agree(expected, solve(p, upstream, input_gradient))) return false;
  }
  for (const auto set : {InstructionSet::kWide, InstructionSet::kAvx512}) {
    for (const auto products : {Products::kBfloat16, Products::kBfloat16WithoutAmx}) {
      // The generic form is slow, and has no second variant.
      if (!can_run(set) || (set == InstructionSet::kWide && (kind == 3 || products == Products::kBfloat16))) continue;
      p.instruction_set = set;
      p.products = products;
      // Rounding can turn a relu off, which changes a gradient by any amount.
      if (!agree(expected, solve(p, upstream, input_gradient), p.cell == Cell::kRelu ? INFINITY : 0.05f)) return false;
    }
  }
  return true;
}

// A gradient for some rows, on any number of threads, must act as the dense one does on a single thread.
bool check_adam(unsigned seed) {
  std::mt19937 random(seed);
  const Index rows = 1 + random() % 3000, width = 1 + random() % 40, count = rows * width;
  std::vector<Index> chosen(1 + random() % 200);
  std::vector<float> before(count), values(chosen.size() * width), dense(count), squares(count);
  for (auto* array : {&before, &values}) {
    for (float& value : *array) value = std::uniform_real_distribution<float>(0, 1)(random);
  }
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    chosen[i] = random() % rows;
    for (Index j = 0; j < width; ++j) {
      dense[chosen[i] * width + j] += values[i * width + j];
      squares[chosen[i] * width + j] += values[i * width + j] * values[i * width + j];
    }
  }
  const auto update = [&](const float* gradient, const Index* given, InstructionSet set, int threads) {
    Arrays after(3, std::vector<float>(count));
    const AdamSpan span{count, gradient, nullptr, {before.data(), before.data(), before.data()},
                        {after[0].data(), after[1].data(), after[2].data()}, 0.1f, 0.1f, 0.01f, 1e-3f};
    adam({{span, given, static_cast<Index>(chosen.size()), width}}, set, threads);
    return after;
  };
  const auto expected = [&](bool sparse) {
    Arrays after(3, before);
    for (Index i = 0; i < count; ++i) {
      after[1][i] += (dense[i] - before[i]) * 0.1f;
      after[2][i] += ((sparse ? squares[i] : dense[i] * dense[i]) - before[i]) * 0.01f;
      after[0][i] -= after[1][i] * 0.1f / (std::sqrt(after[2][i]) + 1e-3f);
    }
    return after;
  };
  const auto set = static_cast<InstructionSet>(seed % (static_cast<int>(kLastInstructionSet) + 1));
  return !can_run(set) || (agree(expected(true), update(values.data(), chosen.data(), set, 1 + seed % 5)) &&
                           agree(expected(false), update(dense.data(), nullptr, set, 3)));
}

}  // namespace

int main(int argc, char** argv) {
  const unsigned count = argc > 1 ? std::atoi(argv[1]) : 20;
  std::atomic<int> failures{0};
  const auto caller = [&](unsigned first) {
    for (unsigned seed = first; seed < first + count; ++seed) {
      if (check(seed, false) && check(seed, true) && check_adam(seed) && check_layers(seed) && fuzz_programs(seed)) continue;
      std::printf("results differ for seed %u\n", seed);
      ++failures;
    }
  };
  std::thread other(caller, count);  // Two callers compete for the pool.
  caller(0);
  other.join();
  std::printf("%u problems, %d wrong\n", 2 * count, failures.load());
  return failures > 0;
}
