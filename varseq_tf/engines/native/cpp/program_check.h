// Reads a stored program. One that passes touches no memory but its own, whatever else may be wrong with it.
#pragma once

#include <vector>

#include "program.h"

namespace varseq {

// The words are, in order:
//   the version; `width`, `state_width`, `output_offset`, `output_width`, `group_rows` and `chunk_records`;
//   the numbers of constants, of ports, and of instructions in each section;
//   the bits of the constants, which lie at the start of kShared; the ports; the instructions.
class CheckedProgram : public Program {
 public:
  CheckedProgram(const std::int32_t* words, Index count);  // Throws std::invalid_argument.
  CheckedProgram(const CheckedProgram&) = delete;
  CheckedProgram& operator=(const CheckedProgram&) = delete;

  std::vector<float> constants;

 private:
  Index next(const char* what, Index least, Index most);
  void require_room(Index space, Index offset, Index floats) const;
  Port read_port();
  View read_view();
  Instruction read_instruction(int section);
  void check_product(const Instruction& in) const;

  const std::int32_t *next_, *end_;
  std::vector<Port> ports_;
  std::vector<Instruction> instructions_;
};

}  // namespace varseq
