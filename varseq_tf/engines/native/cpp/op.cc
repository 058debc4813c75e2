// Binds the core as the ops VarseqRnn and VarseqRnnGrad, and checks all that they are given.
#include <initializer_list>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "buffer.h"
#include "plan.h"
#include "tf_api.h"

namespace varseq {
namespace {

using Shape = std::vector<Index>;
constexpr Index kAny = -1;
constexpr Index kMostThreads = 4096;

struct Error {
  tf::Code code;
  std::string message;
};

[[noreturn]] void refuse(const std::string& message) { throw Error{tf::kInvalidArgument, message}; }

std::string describe(const Shape& shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  return "[" + text + "]";
}

class Status {
 public:
  tf::Status* get() const { return status_.get(); }

  void check() const {
    if (tf::GetCode(get()) != tf::kOk) throw Error{tf::GetCode(get()), tf::Message(get())};
  }

  // No exception may cross the C API.
  template <typename Work>
  bool succeeds(const Work& work) const {
    try {
      work();
      return true;
    } catch (const Error& error) {
      tf::SetStatus(get(), error.code, error.message.c_str());
    } catch (const std::bad_alloc&) {
      tf::SetStatus(get(), tf::kResourceExhausted,
                    "The native RNN engine ran out of memory. Use a smaller batch, or recompute=True.");
    } catch (const std::exception& error) {
      tf::SetStatus(get(), tf::kInternal, error.what());
    }
    return false;
  }

 private:
  std::unique_ptr<tf::Status, void (*)(tf::Status*)> status_{tf::NewStatus(), tf::DeleteStatus};
};

struct Attributes {
  Index cell, keep, instruction_set, threads;
  Index directions, states, input_masks, recurrent_masks;
  bool reverse;
  bool sequences;                // forward
  bool input_gradient;           // backward
  Index sequence_gradients = 0;  // backward
};

// Hands out a kernel's inputs and outputs in the order of the op's definition.
class Arguments {
 public:
  Arguments(tf::Context* context, const Status& status) : context_(context), status_(status) {}

  // Fills in the sizes given as kAny.
  template <typename T = float>
  const T* input(const char* name, Shape& expected) {
    tf::Tensor* tensor = nullptr;
    tf::GetInput(context_, inputs_++, &tensor, status_.get());
    status_.check();
    hold(tensor);
    Shape shape(tf::NumDims(tensor));
    bool fits = shape.size() == expected.size();
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = tf::Dim(tensor, static_cast<int>(axis));
      fits = fits && (expected[axis] == kAny || expected[axis] == shape[axis]);
    }
    if (!fits) refuse("Expected `" + std::string(name) + "` of shape " + describe(expected) + ", got " + describe(shape) + ".");
    expected = shape;
    return static_cast<const T*>(tf::TensorData(tensor));
  }

  const float* input(const char* name, Shape&& expected) { return input<float>(name, expected); }

  float* output(const Shape& shape, tf::DataType type = tf::kFloat) {
    Index size = 1;
    for (Index axis : shape) {
      if (__builtin_mul_overflow(size, axis, &size)) throw std::bad_alloc();
    }
    auto buffer = std::make_unique<Buffer>(size);
    float* data = buffer->data();
    tf::Tensor* tensor = tf::NewTensor(
        type, shape.data(), static_cast<int>(shape.size()), data, size * sizeof(float),
        [](void*, std::size_t, void* owner) { delete static_cast<Buffer*>(owner); }, buffer.release());
    if (!tensor) throw std::bad_alloc();
    hold(tensor);
    tf::SetOutput(context_, outputs_++, tensor, status_.get());
    status_.check();
    return static_cast<float*>(tf::TensorData(tensor));
  }

 private:
  using Held = std::unique_ptr<tf::Tensor, void (*)(tf::Tensor*)>;
  void hold(tf::Tensor* tensor) { tensors_.push_back(Held(tensor, tf::DeleteTensor)); }

  tf::Context* context_;
  const Status& status_;
  int inputs_ = 0, outputs_ = 0;
  std::vector<Held> tensors_;
};

Index steps_of(const Problem& p) { return p.row_splits[p.rows]; }
Shape state_shape(const Problem& p) { return {p.rows, p.directions * p.units}; }
Shape kernel_shape(const Problem& p, Index depth) { return {depth, gate_count(p.cell) * p.units}; }

Shape bias_shape(const Problem& p) {
  return p.cell == Cell::kGruResetAfter ? kernel_shape(p, 2) : Shape{gate_count(p.cell) * p.units};
}

void check_row_splits(const Index* splits, Index count, Index steps) {
  if (count == 0 || splits[0] != 0) refuse("Expected `row_splits` to start with 0.");
  for (Index row = 0; row + 1 < count; ++row) {
    if (splits[row + 1] < splits[row]) refuse("Expected lengths of 0 or more, but row " + std::to_string(row) + " has a negative length.");
  }
  if (splits[count - 1] != steps) {
    refuse("Expected lengths that add up to the " + std::to_string(steps) + " steps of `values`, got " +
           std::to_string(splits[count - 1]) + ".");
  }
}

Problem read_problem(const Attributes& a, Arguments& arguments) {
  Problem p{};
  p.cell = static_cast<Cell>(a.cell);
  p.keep = static_cast<Keep>(a.keep);
  p.instruction_set = static_cast<InstructionSet>(a.instruction_set);
  p.threads = static_cast<int>(a.threads);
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
  const Problem p = read_problem(a, arguments);
  const Plan plan(p);
  Outputs outputs{};
  float* sequences = arguments.output({a.sequences ? steps_of(p) : 0, p.directions * p.units});
  if (a.sequences) outputs.sequences = sequences;
  for (int s = 0; s < state_count(p.cell); ++s) outputs.states[s] = arguments.output(state_shape(p));
  // Typed as integers, so that autodiff leaves it alone.
  outputs.history = arguments.output({plan.history_size}, tf::kInt32);
  forward(p, plan, outputs);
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
Attributes read_attributes(tf::Construction* construction, const Status& status) {
  const auto number = [&](const char* name, Index least, Index most) {
    Index value = 0;
    tf::OpKernelConstruction_GetAttrInt64(construction, name, &value, status.get());
    status.check();
    if (value < least || value > most) {
      refuse("Expected `" + std::string(name) + "` from " + std::to_string(least) + " to " + std::to_string(most) +
             ", got " + std::to_string(value) + ".");
    }
    return value;
  };
  const auto flag = [&](const char* name) {
    unsigned char value = 0;
    tf::OpKernelConstruction_GetAttrBool(construction, name, &value, status.get());
    status.check();
    return value != 0;
  };
  Attributes a{};
  a.cell = number("cell", 0, static_cast<Index>(Cell::kRelu));
  a.keep = number("keep", kBackward ? 1 : 0, static_cast<Index>(Keep::kEverything));
  a.instruction_set = number("instruction_set", 0, static_cast<Index>(InstructionSet::kAvx512));
  if (!can_run(static_cast<InstructionSet>(a.instruction_set))) refuse("This CPU lacks the `instruction_set` asked for.");
  a.threads = number("threads", 1, kMostThreads);
  a.directions = number("directions", 1, kMaxDirections);
  const Index states = state_count(static_cast<Cell>(a.cell));
  number("states", states, states);
  a.states = number("given_states", 0, states);
  a.input_masks = number("input_masks", 0, 1);
  a.recurrent_masks = number("recurrent_masks", 0, 1);
  a.reverse = flag("reverse");
  if (kBackward) {
    a.input_gradient = flag("input_gradient");
    a.sequence_gradients = number("sequence_gradients", 0, 1);
  } else {
    a.sequences = flag("return_sequences");
  }
  return a;
}

template <bool kBackward>
void* create(tf::Construction* construction) {
  const Status status;
  Attributes* attributes = nullptr;
  if (!status.succeeds([&] { attributes = new Attributes(read_attributes<kBackward>(construction, status)); })) {
    tf::OpKernelConstruction_Failure(construction, status.get());
  }
  return attributes;
}

template <bool kBackward>
void compute(void* attributes, tf::Context* context) {
  const Status status;
  const bool done = status.succeeds([&] {
    Arguments arguments(context, status);
    (kBackward ? run_backward : run_forward)(*static_cast<const Attributes*>(attributes), arguments);
  });
  if (!done) tf::OpKernelContext_Failure(context, status.get());
}

using Names = std::initializer_list<const char*>;

template <bool kBackward>
void register_op(const char* name, Names attributes, Names inputs, Names outputs) {
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder(name);
  const Names shared_attributes = {"cell: int", "keep: int", "instruction_set: int", "threads: int", "reverse: bool",
                                   "directions: int >= 1", "states: int >= 1", "given_states: int >= 0",
                                   "input_masks: int >= 0", "recurrent_masks: int >= 0"};
  const Names shared_inputs = {"values: float", "row_splits: int64", "recurrent_kernels: directions * float",
                               "kernels: directions * float", "biases: directions * float",
                               "initial_states: given_states * float", "input_mask: input_masks * float",
                               "recurrent_mask: recurrent_masks * float"};
  for (const Names& names : {shared_attributes, attributes}) {
    for (const char* spec : names) tf::OpDefinitionBuilderAddAttr(op, spec);
  }
  for (const Names& names : {shared_inputs, inputs}) {
    for (const char* spec : names) tf::OpDefinitionBuilderAddInput(op, spec);
  }
  for (const char* spec : outputs) tf::OpDefinitionBuilderAddOutput(op, spec);
  // The C API cannot build a matrix shape, so the Python side sets the static shapes.
  tf::OpDefinitionBuilderSetShapeInferenceFunction(op, tf::ShapeInferenceContextSetUnknownShape);
  const Status status;
  tf::RegisterOpDefinition(op, status.get());
  const auto destroy = [](void* kernel) { delete static_cast<Attributes*>(kernel); };
  tf::RegisterKernelBuilder(name, tf::NewKernelBuilder(name, "CPU", create<kBackward>, compute<kBackward>, destroy),
                            status.get());
}

// If TensorFlow lacks a function, nothing is registered, and the Python side reports that.
[[maybe_unused]] const bool registered = [] {
  if (!tf::all_found) return false;
  register_op<false>("VarseqRnn", {"return_sequences: bool"}, {},
                     {"sequences: float", "final_states: states * float", "history: int32"});
  register_op<true>("VarseqRnnGrad", {"input_gradient: bool", "sequence_gradients: int >= 0"},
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
