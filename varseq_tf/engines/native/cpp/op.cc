// Binds the core as the ops VarseqRnn, VarseqRnnGrad and VarseqRnnPack, and checks all that they are given.
#include "binding.h"
#include "plan.h"

namespace varseq {
namespace {

struct Attributes {
  InstructionSet instruction_set;
  int threads;
  Index cell, keep, products;
  Index directions, states, input_masks, recurrent_masks;
  bool reverse;
  bool sequences;                // forward
  Index packed = 0;              // forward
  bool input_gradient;           // backward
  Index sequence_gradients = 0;  // backward
};

Index steps_of(const Problem& p) { return p.row_splits[p.rows]; }
Shape state_shape(const Problem& p) { return {p.rows, p.directions * p.units}; }
Shape kernel_shape(const Problem& p, Index depth) { return {depth, gate_count(p.cell) * p.units}; }

Shape bias_shape(const Problem& p) {
  return p.cell == Cell::kGruResetAfter ? kernel_shape(p, 2) : Shape{gate_count(p.cell) * p.units};
}

Problem read_problem(const Attributes& a, Arguments& arguments) {
  Problem p{};
  p.cell = static_cast<Cell>(a.cell);
  p.keep = static_cast<Keep>(a.keep);
  p.instruction_set = a.instruction_set;
  p.products = static_cast<Products>(a.products);
  p.threads = a.threads;
  p.directions = static_cast<int>(a.directions);

  Shape values{kAny, kAny}, splits{kAny}, recurrent{kAny, kAny};
  p.values = arguments.input("values", values);
  p.row_splits = arguments.input<Index>("row_splits", splits);
  check_row_splits(p.row_splits, splits[0], values[0]);
  p.rows = splits[0] - 1;
  p.features = values[1];
  for (int d = 0; d < p.directions; ++d) {
    p.direction[d].reverse = a.reverse != (d == 1);
    p.direction[d].recurrent_kernel = arguments.input("recurrent_kernels", recurrent);
  }
  p.units = recurrent[0];
  if (p.features < 1) refuse("Expected `values` with at least one feature, got " + describe(values) + ".");
  if (p.units < 1 || recurrent[1] / gate_count(p.cell) != p.units || recurrent != kernel_shape(p, p.units)) {
    refuse("Expected `recurrent_kernels` of shape [units, " + std::to_string(gate_count(p.cell)) + " * units], got " +
           describe(recurrent) + ".");
  }
  for (int d = 0; d < p.directions; ++d) p.direction[d].kernel = arguments.input("kernels", kernel_shape(p, p.features));
  for (int d = 0; d < p.directions; ++d) p.direction[d].bias = arguments.input("biases", bias_shape(p));
  for (int s = 0; s < a.states; ++s) p.initial[s] = arguments.input("initial_states", state_shape(p));
  if (a.input_masks) p.input_mask = arguments.input("input_mask", {p.rows, p.directions * p.features});
  if (a.recurrent_masks) p.recurrent_mask = arguments.input("recurrent_mask", state_shape(p));
  return p;
}

void run_forward(const Attributes& a, Arguments& arguments) {
  Problem p = read_problem(a, arguments);
  const Plan plan(p);
  if (a.packed) p.packed = arguments.input("packed", {packed_size(p, plan)});
  Outputs outputs{};
  float* sequences = arguments.output({a.sequences ? steps_of(p) : 0, p.directions * p.units});
  if (a.sequences) outputs.sequences = sequences;
  for (int s = 0; s < state_count(p.cell); ++s) outputs.states[s] = arguments.output(state_shape(p));
  // Typed as integers, so that autodiff leaves it alone.
  outputs.history = arguments.output({plan.history_size}, tf::kInt32);
  forward(p, plan, outputs);
}

void run_packing(const Attributes& a, Arguments& arguments) {
  const Problem p = read_problem(a, arguments);
  const Plan plan(p);
  pack(p, plan, arguments.output({packed_size(p, plan)}, tf::kInt32));
}

void run_backward(const Attributes& a, Arguments& arguments) {
  const Problem p = read_problem(a, arguments);
  const Plan plan(p);
  Gradients g{};
  g.history = arguments.input("history", {plan.history_size});
  if (a.sequence_gradients) g.sequences = arguments.input("sequences_gradient", {steps_of(p), p.directions * p.units});
  for (int s = 0; s < state_count(p.cell); ++s) g.states[s] = arguments.input("state_gradients", state_shape(p));
  float* values = arguments.output({a.input_gradient ? steps_of(p) : 0, p.features});
  if (a.input_gradient) g.values = values;
  for (int d = 0; d < p.directions; ++d) g.recurrent_kernel[d] = arguments.output(kernel_shape(p, p.units));
  for (int d = 0; d < p.directions; ++d) g.kernel[d] = arguments.output(kernel_shape(p, p.features));
  for (int d = 0; d < p.directions; ++d) g.bias[d] = arguments.output(bias_shape(p));
  for (int s = 0; s < a.states; ++s) g.initial[s] = arguments.output(state_shape(p));
  backward(p, plan, g);
}

template <bool kBackward>
Attributes read_attributes(const Construction& c) {
  Attributes a{};
  a.cell = c.number("cell", 0, static_cast<Index>(Cell::kRelu));
  a.keep = c.number("keep", kBackward ? 1 : 0, static_cast<Index>(Keep::kEverything));
  a.instruction_set = c.instruction_set();
  a.products = c.number("products", 0, static_cast<Index>(Products::kBfloat16WithoutAmx));
  a.threads = c.threads();
  a.directions = c.number("directions", 1, kMaxDirections);
  const Index states = state_count(static_cast<Cell>(a.cell));
  c.number("states", states, states);
  a.states = c.number("given_states", 0, states);
  a.input_masks = c.number("input_masks", 0, 1);
  a.recurrent_masks = c.number("recurrent_masks", 0, 1);
  a.reverse = c.flag("reverse");
  if (kBackward) {
    a.input_gradient = c.flag("input_gradient");
    a.sequence_gradients = c.number("sequence_gradients", 0, 1);
  } else {
    a.sequences = c.flag("return_sequences");
    a.packed = c.number("given_packed", 0, 1);
  }
  return a;
}

template <void (*kRun)(const Attributes&, Arguments&), bool kBackward = false>
void register_rnn(const char* name, Names attributes, Names inputs, const Names& outputs) {
  attributes.insert(attributes.begin(),
                    {"cell: int", "keep: int", "instruction_set: int", "threads: int", "reverse: bool",
                     "directions: int >= 1", "states: int >= 1", "given_states: int >= 0", "input_masks: int >= 0",
                     "recurrent_masks: int >= 0", "products: int = 0"});
  inputs.insert(inputs.begin(), {"values: float", "row_splits: int64", "recurrent_kernels: directions * float",
                                 "kernels: directions * float", "biases: directions * float",
                                 "initial_states: given_states * float", "input_mask: input_masks * float",
                                 "recurrent_mask: recurrent_masks * float"});
  register_op<Attributes, read_attributes<kBackward>, kRun>(name, attributes, inputs, outputs);
}

// If TensorFlow lacks a function, nothing is registered, and the Python side reports that.
[[maybe_unused]] const bool registered = [] {
  if (!tf::all_found) return false;
  const Names forward{"return_sequences: bool", "given_packed: int >= 0 = 0"}, packed{"packed: given_packed * int32"};
  register_rnn<run_packing>("VarseqRnnPack", forward, packed, {"weights: int32"});
  register_rnn<run_forward>("VarseqRnn", forward, packed,
                     {"sequences: float", "final_states: states * float", "history: int32"});
  register_rnn<run_backward, true>("VarseqRnnGrad", {"input_gradient: bool", "sequence_gradients: int >= 0"},
                    {"history: int32", "sequences_gradient: sequence_gradients * float", "state_gradients: states * float"},
                    {"d_values: float", "d_recurrent_kernels: directions * float", "d_kernels: directions * float",
                     "d_biases: directions * float", "d_initial_states: given_states * float"});
  return true;
}();

}  // namespace
}  // namespace varseq

extern "C" __attribute__((visibility("default"))) int varseq_can_run(int instruction_set) {
  return varseq::can_run(static_cast<varseq::InstructionSet>(instruction_set));
}

extern "C" __attribute__((visibility("default"))) int varseq_has_bfloat16(int instruction_set) {
  return varseq::halves_for(static_cast<varseq::InstructionSet>(instruction_set), varseq::Products::kBfloat16WithoutAmx) != nullptr;
}

extern "C" __attribute__((visibility("default"))) int varseq_cpu_quota(const char* root) {
  return varseq::cpu_quota(root);
}
