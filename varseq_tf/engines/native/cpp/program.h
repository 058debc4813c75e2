// A cell as a program: instructions on strided views of a few blocks of memory. `engines/programs` writes it.
//
// Plain structs only, as in kernel.h. Saved models hold these numbers, so they may only be added to.
#pragma once

#include "kernel.h"

namespace varseq {

constexpr Index kProgramVersion = 1;

enum Space {
  kShared,     // weights and constants: the same for all rows
  kSums,       // their gradients, to which all rows add
  kTemporary,  // for each row; it lasts until the next product, or the end of the section
  kRow,        // for each row; it lasts from step to step, and starts with the states
  kStep,       // for each step of each row in a chunk
  kRecord,     // likewise, and kept for the backward pass
  kSpaces
};

// clang-format off
enum class Code {
  kCopy, kAbs, kFloor, kRound, kSqrt, kExp, kExpm1, kLog, kLog1p, kTanh, kSigmoid, kSoftplus, kErfc, kSin, kCos,
  kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kPower, kModulo, kLess, kLessEqual, kEqual,
  kTanhGradient, kSigmoidGradient,
  kSelect, kMultiplyAdd,
  kSum, kMax,  // of each line
  kProduct, kTransposedProduct,
  kMatrixGradient,
};
// clang-format on

struct View {
  Index space, offset;
  Index stride;    // from one line to the next
  Index repeated;  // If not 0, one number stands for the whole line.
};

// It works on `lines` lines of `width` numbers in each row. It may read on to the end of a vector.
struct Instruction {
  Code code;
  Index lines, width;
  Index option;  // For a product: whether it adds to `to`. Otherwise: whether it may write whole vectors.
  Index matrix;  // the port of a product's right factor
  View to, from[3];
};

// One input of the op: [N, width], [B, width] twice, `width` numbers in any shape, or [width, columns].
enum class PortKind { kSteps, kRows, kState, kVector, kMatrix };

struct Port {
  PortKind kind;
  Index width, columns;
  Index offset;    // in kStep, kStep, kRow and kShared
  Index gradient;  // in kStep, nowhere, kRow and kSums; -1 if it is not wanted
};

// A pass over a chunk runs its first section on all the chunk's records at once, the second at each step
// on the rows that are still running, and the third on all the records again.
constexpr int kSections = 6, kFirstBackward = 3;

struct Program {
  Index width[kSpaces];  // floats, in whole lines
  Index state_width;     // the part of kRow that a checkpoint keeps
  Index output_offset, output_width;  // in kStep. In the backward pass their gradient lies there.
  Index group_rows, chunk_records;
  Index port_count;
  const Port* ports;
  const Instruction* sections[kSections + 1];  // Each ends where the next starts.
};

struct PortData {
  const float* value;
  float* final_state;           // forward
  const float* state_gradient;  // backward: that of the final state
  float* gradient;              // backward
  Panels packed, transposed;
};

// One lane, with its working memory.
struct ProgramTask {
  const Program* program;
  const PortData* ports;
  const Row* rows;
  const Chunk* chunks;
  Crew* crew;
  Keep keep;
  bool reverse;
  Index block_rows;  // how many rows kTemporary holds
  float* space[kSpaces];
  float* history;
  float* sequences;                 // forward
  const float* sequences_gradient;  // backward; null for zeros
  float* totals;                    // kSums, added up over the chunks
  float* const* matrix_gradients;   // for each port: [width, columns in whole lines]
};

}  // namespace varseq
