// Sets a call of a program up, as rnn.cc does for the built-in cells.
#include "program_call.h"

#include "workspace.h"

namespace varseq {
namespace {

constexpr Index kBlockFloats = 4096;  // of kTemporary: half of the smallest L1 cache
constexpr Index kMostBlockRows = 8;
constexpr Index kElementWork = 4;  // An instruction takes as long for one number as so many multiply-adds.

class Call {
 public:
  Call(const ProgramProblem& problem, const Schedule& schedule, bool backward)
      : problem_(problem),
        program_(problem.program),
        schedule_(schedule),
        kernels_(kernels_for(problem.instruction_set)),
        ports_(problem.ports),
        matrix_gradients_(schedule.lanes * ports_.size()),
        backward_(backward) {
    float* shared = zeros(program_.width[kShared]);
    std::copy(program_.constants.begin(), program_.constants.end(), shared);
    for (Index p = 0; p < program_.port_count; ++p) {
      const Port& port = program_.ports[p];
      if (port.kind == PortKind::kVector) std::copy_n(ports_[p].value, port.width, shared + port.offset);
    }
    const bool runs_forward = !backward || problem.keep == Keep::kCheckpoints;
    const Instruction* end = program_.sections[backward ? kSections : kFirstBackward];
    for (const Instruction* in = program_.sections[runs_forward ? 0 : kFirstBackward]; in < end; ++in) {
      if (in->code == Code::kProduct || in->code == Code::kTransposedProduct) add_packing(*in);
    }
    for (int lane = 0; lane < schedule.lanes; ++lane) add_task(lane, shared);
  }

  void run(float* history, float* sequences, const float* sequences_gradient) {
    in_parts(schedule_.threads, [&](Part part) {
      for (const Packing& packing : packings_) part.pack(packing);
    });
    run_tasks(tasks_, schedule_.threads, [&](ProgramTask& task, int lane) {
      task.history = history;
      task.sequences = sequences;
      task.sequences_gradient = sequences_gradient;
      for (Index p = 0; p < program_.port_count; ++p) {
        if (sums_matrix(p)) std::fill_n(task.matrix_gradients[p], matrix_floats(p), 0.0f);
      }
      for (Index g = schedule_.lane_splits[lane]; g < schedule_.lane_splits[lane + 1]; ++g) {
        kernels_.interpret(task, schedule_.groups[g], backward_);
      }
    });
    if (backward_) in_parts(schedule_.threads, [&](Part part) { collect_gradients(part); });
  }

 private:
  float* zeros(Index floats) {
    float* data = memory_.take(floats);
    std::fill_n(data, floats, 0.0f);
    return data;
  }

  bool sums_matrix(Index p) const {
    return backward_ && program_.ports[p].kind == PortKind::kMatrix && program_.ports[p].gradient >= 0;
  }

  Index matrix_floats(Index p) const { return program_.ports[p].width * whole_lines(program_.ports[p].columns); }

  void add_packing(const Instruction& in) {
    const Port& port = program_.ports[in.matrix];
    const bool transposed = in.code == Code::kTransposedProduct;
    Panels& panels = transposed ? ports_[in.matrix].transposed : ports_[in.matrix].packed;
    if (panels.data) return;
    const Index depth = transposed ? port.columns : port.width, columns = transposed ? port.width : port.columns;
    const Index width = std::min(kernels_.panel_width, whole_lines(columns));
    Packing packing{ports_[in.matrix].value, nullptr, depth, columns, port.columns, transposed, width};
    packing.to = memory_.take(packing.panels() * packing.panel_size());
    packings_.push_back(packing);
    panels = {packing.to, width, packing.panel_size()};
  }

  void add_task(int lane, float* shared) {
    const Index* width = program_.width;
    ProgramTask task{};
    task.program = &program_;
    task.ports = ports_.data();
    task.rows = schedule_.rows.data();
    task.chunks = schedule_.chunks.data();
    task.keep = problem_.keep;
    task.reverse = problem_.reverse;
    task.block_rows = std::clamp<Index>(kBlockFloats / width[kTemporary], 1, kMostBlockRows);
    task.space[kShared] = shared;
    task.space[kSums] = zeros(width[kSums]);
    task.space[kTemporary] = memory_.take(task.block_rows * width[kTemporary]);
    task.space[kRow] = memory_.take(schedule_.most_rows * width[kRow]);
    task.space[kStep] = memory_.take(schedule_.most_records * width[kStep]);
    if (problem_.keep != Keep::kEverything) task.space[kRecord] = memory_.take(schedule_.most_records * width[kRecord]);
    task.totals = zeros(width[kSums]);
    float** gradients = matrix_gradients_.data() + lane * ports_.size();
    for (Index p = 0; p < program_.port_count; ++p) gradients[p] = sums_matrix(p) ? memory_.take(matrix_floats(p)) : nullptr;
    task.matrix_gradients = gradients;
    tasks_.push_back(task);
  }

  void collect_gradients(Part part) const {
    for (Index p = 0; p < program_.port_count; ++p) {
      const Port& port = program_.ports[p];
      const bool is_matrix = port.kind == PortKind::kMatrix;
      if (port.gradient < 0 || !(is_matrix || port.kind == PortKind::kVector)) continue;
      const Index columns = is_matrix ? port.columns : port.width;
      const auto [begin, end] = part.of(is_matrix ? port.width : 1);
      for (Index row = begin; row < end; ++row) {
        const auto from = [&](int lane) {
          const ProgramTask& task = tasks_[lane];
          return is_matrix ? task.matrix_gradients[p] + row * whole_lines(columns) : task.totals + port.gradient;
        };
        add_lanes(schedule_.lanes, from, columns, ports_[p].gradient + row * columns);
      }
    }
  }

  const ProgramProblem& problem_;
  const CheckedProgram& program_;
  const Schedule& schedule_;
  const Kernels& kernels_;
  std::vector<PortData> ports_;
  std::vector<float*> matrix_gradients_;
  const bool backward_;
  Memory memory_;
  std::vector<Packing> packings_;
  std::vector<ProgramTask> tasks_;
};

}  // namespace

// From the forward sections alone, so that both passes agree.
Schedule schedule_of(const ProgramProblem& problem) {
  const Program& program = problem.program;
  double work = 0, recurrent_weights = 0;
  for (const Instruction* in = program.sections[0]; in < program.sections[kFirstBackward]; ++in) {
    const bool is_product = in->code >= Code::kProduct, is_step = program.sections[1] <= in && in < program.sections[2];
    const Index weights = is_product ? program.ports[in->matrix].width * program.ports[in->matrix].columns : 0;
    work += is_product ? weights : kElementWork * in->lines * whole_lines(in->width);
    recurrent_weights += is_step ? weights : 0;
  }
  return Schedule({problem.rows, problem.row_splits, problem.keep, problem.threads, 1, work,
                   static_cast<Index>(std::min(recurrent_weights, 1e18)), program.state_width, program.width[kRecord],
                   program.group_rows, program.chunk_records});
}

void forward(const ProgramProblem& problem, const Schedule& schedule, float* sequences, float* history) {
  Call(problem, schedule, false).run(history, sequences, nullptr);
}

void backward(const ProgramProblem& problem, const Schedule& schedule, const float* sequences_gradient,
              const float* history) {
  Call(problem, schedule, true).run(const_cast<float*>(history), nullptr, sequences_gradient);
}

}  // namespace varseq
