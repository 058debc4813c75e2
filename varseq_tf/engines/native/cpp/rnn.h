// The numerical core: a recurrent layer over flat values and row splits. Knows nothing of TensorFlow.
//
// N real steps, B rows, F features, U units, G gates, D directions. All arrays are row-major.
#pragma once

#include <cstdint>

namespace varseq {

using Index = std::int64_t;

enum class Cell { kLstm, kGruResetAfter, kGruResetBefore, kTanh, kRelu };
// kWide has the shapes of kAvx512 in generic vectors, so that any machine can test them.
enum class InstructionSet { kBaseline, kAvx2, kAvx512, kWide };
constexpr InstructionSet kLastInstructionSet = InstructionSet::kWide;

// bfloat16 is a wish: a CPU that has no instructions for it computes in float32.
enum class Products { kFloat32, kBfloat16, kBfloat16WithoutAmx };

// What the forward pass leaves for the backward pass.
enum class Keep { kNothing, kCheckpoints, kEverything };

constexpr int kMaxDirections = 2;
constexpr int kMaxStates = 2;

struct Direction {
  bool reverse;
  const float* kernel;            // [F, G U], gates in Keras's order
  const float* recurrent_kernel;  // [U, G U]
  const float* bias;              // [G U]; [2, G U] for a GRU that resets after
};

struct Problem {
  Cell cell;
  Keep keep;
  InstructionSet instruction_set;
  Products products;
  int threads;  // Fixes how sums are split, so equal values give equal bits.
  int directions;
  Index rows, features, units;
  const float* values;      // [N, F]
  const Index* row_splits;  // [B + 1], rising from 0 to N
  Direction direction[kMaxDirections];
  const float* initial[kMaxStates];  // [B, D U] each; null for zeros
  const float* input_mask;           // [B, D F] or null
  const float* recurrent_mask;       // [B, D U] or null
  const float* packed;               // what pack() wrote for these weights and this machine, or null
};

struct Outputs {
  float* sequences;           // [N, D U], at the position of each input step; null to skip
  float* states[kMaxStates];  // [B, D U] each
  float* history;             // [history_size(plan)]
};

struct Gradients {
  const float* history;
  const float* sequences;           // [N, D U]; null for zeros
  const float* states[kMaxStates];  // [B, D U] each; null for zeros
  // Results, shaped as in Problem. `values` and `initial` may be null, to skip them.
  float* values;
  float* initial[kMaxStates];
  float* kernel[kMaxDirections];
  float* recurrent_kernel[kMaxDirections];
  float* bias[kMaxDirections];
};

struct Plan;

int gate_count(Cell cell);
int state_count(Cell cell);
bool can_run(InstructionSet instruction_set);

// The weights as the forward pass reads them, for a caller that makes many small calls with the same ones.
Index packed_size(const Problem& problem, const Plan& plan);
void pack(const Problem& problem, const Plan& plan, float* packed);

// All throw std::bad_alloc when memory runs out.
void forward(const Problem& problem, const Plan& plan, const Outputs& outputs);
void backward(const Problem& problem, const Plan& plan, const Gradients& gradients);

}  // namespace varseq
