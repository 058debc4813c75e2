// What the ops share: errors, and a kernel's attributes, inputs and outputs.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "buffer.h"
#include "cores.h"
#include "tf_api.h"

namespace varseq {
namespace {

using Shape = std::vector<Index>;
constexpr Index kAny = -1;
constexpr Index kMostThreads = 4096;

InstructionSet best_instruction_set() {
  for (const auto set : {InstructionSet::kAvx512, InstructionSet::kAvx2}) {
    if (can_run(set)) return set;
  }
  return InstructionSet::kBaseline;
}

// The cores that this process may use, or fewer if TensorFlow's own environment variable says so.
Index usable_threads() {
  const Index cores = usable_cores();
  const char* variable = std::getenv("TF_NUM_INTRAOP_THREADS");
  const Index setting = variable ? std::strtol(variable, nullptr, 10) : 0;
  return std::clamp<Index>(setting > 0 ? std::min(setting, cores) : cores, 1, kMostThreads);
}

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

[[maybe_unused]] Index size_of(const Shape& shape) {
  Index size = 1;
  for (Index axis : shape) {
    if (__builtin_mul_overflow(size, axis, &size)) refuse("Expected a smaller shape than " + describe(shape) + ".");
  }
  return size;
}

[[maybe_unused]] void check_row_splits(const Index* splits, Index count, Index steps) {
  if (count == 0 || splits[0] != 0) refuse("Expected `row_splits` to start with 0.");
  for (Index row = 0; row + 1 < count; ++row) {
    if (splits[row + 1] < splits[row]) refuse("Expected lengths of 0 or more, but row " + std::to_string(row) + " has a negative length.");
  }
  if (splits[count - 1] != steps) {
    refuse("Expected lengths that add up to the " + std::to_string(steps) + " steps of `values`, got " +
           std::to_string(splits[count - 1]) + ".");
  }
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
                    "The native engine ran out of memory. Use a smaller batch, or recompute=True.");
    } catch (const std::invalid_argument& error) {
      tf::SetStatus(get(), tf::kInvalidArgument, error.what());
    } catch (const std::exception& error) {
      tf::SetStatus(get(), tf::kInternal, error.what());
    }
    return false;
  }

 private:
  std::unique_ptr<tf::Status, void (*)(tf::Status*)> status_{tf::NewStatus(), tf::DeleteStatus};
};

// Hands out a kernel's inputs and outputs in the order of the op's definition.
class Arguments {
 public:
  Arguments(tf::Context* context, const Status& status) : context_(context), status_(status) {}

  template <typename T>
  const T* any_input(Shape& shape) {
    tf::Tensor* tensor = nullptr;
    tf::GetInput(context_, inputs_++, &tensor, status_.get());
    status_.check();
    hold(tensor);
    shape.resize(tf::NumDims(tensor));
    for (std::size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = tf::Dim(tensor, static_cast<int>(axis));
    return static_cast<const T*>(tf::TensorData(tensor));
  }

  // Fills in the sizes given as kAny.
  template <typename T = float>
  const T* input(const char* name, Shape& expected) {
    Shape shape;
    const T* data = any_input<T>(shape);
    bool fits = shape.size() == expected.size();
    for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) fits = expected[axis] == kAny || expected[axis] == shape[axis];
    if (!fits) refuse("Expected `" + std::string(name) + "` of shape " + describe(expected) + ", got " + describe(shape) + ".");
    expected = shape;
    return data;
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

class Construction {
 public:
  Construction(tf::Construction* construction, const Status& status) : construction_(construction), status_(status) {}

  Index number(const char* name, Index least, Index most) const { return read(tf::OpKernelConstruction_GetAttrInt64, name, least, most); }
  float real(const char* name, float least, float most) const { return read(tf::OpKernelConstruction_GetAttrFloat, name, least, most); }
  bool flag(const char* name) const { return read<unsigned char>(tf::OpKernelConstruction_GetAttrBool, name, 0, 1) != 0; }

  // In a SavedModel, `instruction_set` is -1 and `threads` is 0: the machine that loads it decides.
  InstructionSet instruction_set() const {
    const Index asked = number("instruction_set", -1, static_cast<Index>(kLastInstructionSet));
    const auto set = asked < 0 ? best_instruction_set() : static_cast<InstructionSet>(asked);
    if (!can_run(set)) refuse("This CPU lacks the `instruction_set` asked for.");
    return set;
  }

  int threads() const {
    const Index asked = number("threads", 0, kMostThreads);
    return static_cast<int>(asked ? asked : usable_threads());
  }

 private:
  template <typename T, typename Get>
  T read(const Get& get, const char* name, T least, T most) const {
    T value = 0;
    get(construction_, name, &value, status_.get());
    status_.check();
    if (!(value >= least && value <= most)) {
      refuse("Expected `" + std::string(name) + "` from " + std::to_string(least) + " to " + std::to_string(most) +
             ", got " + std::to_string(value) + ".");
    }
    return value;
  }

  tf::Construction* construction_;
  const Status& status_;
};

using Names = std::vector<const char*>;

template <typename Attributes, Attributes (*kRead)(const Construction&), void (*kRun)(const Attributes&, Arguments&)>
void register_op(const char* name, const Names& attributes, const Names& inputs, const Names& outputs) {
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder(name);
  for (const char* spec : attributes) tf::OpDefinitionBuilderAddAttr(op, spec);
  for (const char* spec : inputs) tf::OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : outputs) tf::OpDefinitionBuilderAddOutput(op, spec);
  // The C API cannot build a matrix shape, so the Python side sets the static shapes.
  tf::OpDefinitionBuilderSetShapeInferenceFunction(op, tf::ShapeInferenceContextSetUnknownShape);
  const Status status;
  tf::RegisterOpDefinition(op, status.get());
  const auto create = [](tf::Construction* construction) -> void* {
    const Status status;
    Attributes* read = nullptr;
    if (!status.succeeds([&] { read = new Attributes(kRead(Construction(construction, status))); })) {
      tf::OpKernelConstruction_Failure(construction, status.get());
    }
    return read;
  };
  const auto compute = [](void* read, tf::Context* context) {
    const Status status;
    const bool done = status.succeeds([&] {
      Arguments arguments(context, status);
      kRun(*static_cast<const Attributes*>(read), arguments);
    });
    if (!done) tf::OpKernelContext_Failure(context, status.get());
  };
  const auto destroy = [](void* read) { delete static_cast<Attributes*>(read); };
  tf::RegisterKernelBuilder(name, tf::NewKernelBuilder(name, "CPU", create, compute, destroy), status.get());
}

}  // namespace
}  // namespace varseq
