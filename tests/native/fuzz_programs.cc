// Gives the check of programs random and damaged ones, and runs those that it lets through.
#include <algorithm>
#include <random>
#include <stdexcept>
#include <vector>

#include "program_call.h"

using namespace varseq;

namespace {

using Words = std::vector<std::int32_t>;
constexpr int kWidth = 96;  // of each space

class Writer {
 public:
  explicit Writer(std::mt19937& random) : random_(random) {}

  // Nearly always within the rules, and often right at their edge.
  Words program() {
    const int constants = below(4), ports = 3 + below(4);
    add({kProgramVersion, kWidth, kWidth, kWidth, kWidth, kWidth, kWidth, below(kWidth + 1)});
    const int outputs = below(40);
    add({offset(outputs), outputs, 1 + below(9), 1 + below(40), constants, ports});
    int sizes[kSections];
    for (int& size : sizes) add({size = below(4)});
    for (int i = 0; i < constants; ++i) add({static_cast<std::int32_t>(random_())});
    depth_ = 1 + below(30), columns_ = 1 + below(40);
    add({static_cast<int>(PortKind::kMatrix), depth_, columns_, 0, 0});
    for (int p = 1; p < ports; ++p) {
      const int kind = below(4), width = 1 + below(40);
      add({kind, width, 1, offset(width), kind == static_cast<int>(PortKind::kRows) || !below(4) ? -1 : offset(width)});
    }
    for (int section = 0; section < kSections; ++section) {
      for (int i = 0; i < sizes[section]; ++i) instruction(section);
    }
    return words_;
  }

 private:
  int below(int count) { return static_cast<int>(random_() % count); }
  void add(std::initializer_list<std::int32_t> words) { words_.insert(words_.end(), words); }

  int offset(int floats) {
    const int most = kWidth - (floats + kLine - 1) / kLine * kLine;
    return below(2) ? most : below(most + 1);
  }

  int space(int section, int least, bool is_written) {
    for (;;) {
      const int own = least + below(kSpaces - least);
      const bool is_fixed = own == kShared || (own == kRecord && section >= kFirstBackward);
      if (!(is_written && is_fixed) && (own != kRow || section % kFirstBackward == 1)) return own;
    }
  }

  void instruction(int section) {
    const int first_product = static_cast<int>(Code::kProduct);
    if (!below(3)) {
      add({first_product + below(section < kFirstBackward ? 2 : 3), 1, 1, below(2), 0, kStep, 48, 0, 0});
      for (int i = 0; i < 3; ++i) add({space(section, kRow, false), i ? offset(48) : 0, 0, 0});
      return;
    }
    const int lines = 1 + below(3), width = 1 + below(20);
    add({below(first_product), lines, width, below(2), 0});
    for (int i = 0; i < 4; ++i) {
      const int stride = below(17);
      add({space(section, 0, i == 0), std::max(offset(width) - (lines - 1) * stride, 0), stride, below(2)});
    }
  }

  std::mt19937& random_;
  Words words_;
  int depth_ = 0, columns_ = 0;
};

void damage(Words& words, std::mt19937& random) {
  constexpr std::int32_t kOdd[] = {0, 1, -1, 16, 1 << 26, 0x7fffffff, -0x7fffffff - 1};
  for (unsigned count = random() % 4; count > 0 && !words.empty(); --count) {
    std::int32_t& word = words[random() % words.size()];
    const unsigned way = random() % 16;
    if (way == 0) {
      words.resize(random() % (words.size() + 2));
    } else {
      word = way < 5 ? kOdd[random() % 7] : static_cast<std::int32_t>(word + random() % 33 - 16);
    }
  }
}

// Every array has its exact size.
void run(const CheckedProgram& program, std::mt19937& random, bool is_large) {
  std::vector<Index> splits{0};
  for (unsigned row = random() % (is_large ? 60 : 5); row > 0; --row) splits.push_back(splits.back() + random() % (is_large ? 90 : 6));
  const Index rows = splits.size() - 1, steps = splits.back();
  auto set = static_cast<InstructionSet>(random() % (static_cast<int>(kLastInstructionSet) + 1));
  ProgramProblem problem{program, random() % 2 ? Keep::kEverything : Keep::kCheckpoints,
                         can_run(set) ? set : InstructionSet::kBaseline, 3, random() % 2 == 0, rows, splits.data(), {}};
  std::vector<std::vector<float>> arrays;
  const auto array = [&](Index floats) { return arrays.emplace_back(floats, 0.5f).data(); };
  for (const Port* port = program.ports; port < program.ports + program.port_count; ++port) {
    const PortKind kind = port->kind;
    const Index count = kind == PortKind::kSteps ? steps : kind == PortKind::kMatrix ? port->columns : kind == PortKind::kVector ? 1 : rows;
    const Index floats = count * port->width;
    problem.ports.push_back({array(floats), array(floats), array(floats), array(port->gradient < 0 ? 0 : floats), {}, {}});
  }
  const Schedule schedule = schedule_of(problem);
  float *sequences = array(steps * program.output_width), *history = array(schedule.history_size);
  forward(problem, schedule, sequences, history);
  backward(problem, schedule, random() % 2 ? sequences : nullptr, history);
}

// A sound program may ask for gigabytes.
bool is_small(const Program& program) {
  Index most = 0;
  for (const Index floats : program.width) most = std::max(most, floats);
  for (Index p = 0; p < program.port_count; ++p) most = std::max({most, program.ports[p].width, program.ports[p].columns});
  for (const Instruction* in = program.sections[0]; in < program.sections[kSections]; ++in) most = std::max(most, in->lines);
  return most < 1000;
}

}  // namespace

// False unless it has seen both programs that pass and programs that are refused.
bool fuzz_programs(unsigned seed) {
  std::mt19937 random(seed);
  int passed = 0, refused = 0;
  for (int i = 0; i < 200; ++i) {
    Words words = Writer(random).program();
    damage(words, random);
    try {
      const CheckedProgram program(words.data(), words.size());
      if (is_small(program)) run(program, random, passed++ == 0);
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  return passed > 20 && refused > 20;
}
