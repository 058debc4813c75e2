// Runs a checked program on a batch. Knows nothing of TensorFlow.
#pragma once

#include <vector>

#include "program_check.h"
#include "schedule.h"

namespace varseq {

struct ProgramProblem {
  const CheckedProgram& program;
  Keep keep;
  InstructionSet instruction_set;
  int threads;
  bool reverse;
  Index rows;
  const Index* row_splits;
  std::vector<PortData> ports;  // without their packed matrices
};

Schedule schedule_of(const ProgramProblem& problem);

// Both throw std::bad_alloc when memory runs out.
void forward(const ProgramProblem& problem, const Schedule& schedule, float* sequences, float* history);
void backward(const ProgramProblem& problem, const Schedule& schedule, const float* sequences_gradient,
              const float* history);

}  // namespace varseq
