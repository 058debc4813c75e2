// Binds programs as the ops VarseqCell and VarseqCellGrad, and checks all that they are given.
#include "binding.h"
#include "program_call.h"

namespace varseq {
namespace {

struct Attributes {
  InstructionSet instruction_set;
  int threads;
  Index keep, ports, states, sequence_gradients;
  bool reverse;
};

Shape port_shape(const Port& port, Index steps, Index rows) {
  if (port.kind == PortKind::kMatrix) return {port.width, port.columns};
  return {port.kind == PortKind::kSteps ? steps : rows, port.width};
}

template <bool kBackward>
void run(const Attributes& a, Arguments& arguments) {
  Shape words{kAny}, splits{kAny};
  const std::int32_t* stored = arguments.input<std::int32_t>("program", words);
  const CheckedProgram program(stored, words[0]);
  const Index* row_splits = arguments.input<Index>("row_splits", splits);
  const Port *const first = program.ports, *const last = first + program.port_count;
  const auto is_state = [](const Port& port) { return port.kind == PortKind::kState; };
  if (a.ports != program.port_count || a.states != std::count_if(first, last, is_state) || first->kind != PortKind::kSteps) {
    refuse("Expected the inputs and states that the cell's program names, with its steps first.");
  }
  const Index rows = splits[0] - 1;
  ProgramProblem problem{program, static_cast<Keep>(a.keep), a.instruction_set, a.threads, a.reverse, rows, row_splits, {}};
  std::vector<Shape> shapes;
  Index steps = kAny;
  for (const Port* port = first; port < last; ++port) {
    Shape& shape = shapes.emplace_back(port_shape(*port, steps, rows));
    PortData& data = problem.ports.emplace_back();
    if (port->kind == PortKind::kVector) {
      data.value = arguments.any_input<float>(shape);
      double size = 1;
      for (const Index axis : shape) size *= axis;
      if (size != port->width) refuse("Expected " + std::to_string(port->width) + " weights, got " + describe(shape) + ".");
    } else {
      data.value = arguments.input("inputs", shape);
    }
    if (port == first) check_row_splits(row_splits, splits[0], steps = shape[0]);
  }
  const Schedule schedule = schedule_of(problem);
  if (kBackward) {
    const float* history = arguments.input("history", {schedule.history_size});
    const float* upstream = a.sequence_gradients ? arguments.input("sequences_gradient", {steps, program.output_width}) : nullptr;
    for (Index p = 0; p < a.ports; ++p) {
      if (is_state(first[p])) problem.ports[p].state_gradient = arguments.input("state_gradients", shapes[p]);
      problem.ports[p].gradient = arguments.output(first[p].gradient < 0 ? Shape{0} : shapes[p]);
    }
    return backward(problem, schedule, upstream, history);
  }
  float* sequences = arguments.output({steps, program.output_width});
  for (Index p = 0; p < a.ports; ++p) {
    if (is_state(first[p])) problem.ports[p].final_state = arguments.output(shapes[p]);
  }
  // Typed as integers, so that autodiff leaves it alone.
  forward(problem, schedule, sequences, arguments.output({schedule.history_size}, tf::kInt32));
}

template <bool kBackward>
Attributes read_attributes(const Construction& c) {
  constexpr Index kMany = 1 << 20;
  return {c.instruction_set(),
          c.threads(),
          c.number("keep", kBackward ? 1 : 0, static_cast<Index>(Keep::kEverything)),
          c.number("ports", 1, kMany),
          c.number("states", 1, kMany),
          kBackward ? c.number("sequence_gradients", 0, 1) : 0,
          c.flag("reverse")};
}

// `source` is what the program was compiled from. Only Python reads it, to derive the gradients.
template <bool kBackward>
void register_cell(const char* name, Names attributes, Names inputs, const Names& outputs) {
  attributes.insert(attributes.begin(), {"source: string", "keep: int", "instruction_set: int", "threads: int",
                                         "reverse: bool", "ports: int >= 1", "states: int >= 1"});
  inputs.insert(inputs.begin(), {"program: int32", "row_splits: int64", "inputs: ports * float"});
  register_op<Attributes, read_attributes<kBackward>, run<kBackward>>(name, attributes, inputs, outputs);
}

[[maybe_unused]] const bool registered = [] {
  if (!tf::all_found) return false;
  register_cell<false>("VarseqCell", {}, {}, {"sequences: float", "final_states: states * float", "history: int32"});
  register_cell<true>("VarseqCellGrad", {"sequence_gradients: int >= 0"},
                      {"history: int32", "sequences_gradient: sequence_gradients * float", "state_gradients: states * float"},
                      {"gradients: ports * float"});
  return true;
}();

}  // namespace
}  // namespace varseq
