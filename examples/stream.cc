// Streams one sequence through a file from vs.export(model, path, format="onnx", stream=True).
//
//     make build/stream
//     build/stream model.onnx 16 < steps.txt
//
// It reads the features of each step as numbers, 16 steps at a time, and prints a line for each output step.
// The model must have one input of floats, and one output with floats at each step.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

namespace {

// Zeros of an input's type, for one row. A size that is not fixed, such as that of attention's past, is 0.
Ort::Value zeros(const Ort::TypeInfo& type) {
  const auto info = type.GetTensorTypeAndShapeInfo();
  std::vector<int64_t> shape = info.GetShape();
  for (int64_t& size : shape) size = std::max<int64_t>(size, 0);
  shape[0] = 1;
  Ort::Value value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), info.GetElementType());
  std::fill_n(value.GetTensorMutableData<char>(), value.GetTensorSizeInBytes(), 0);
  return value;
}

void stream(const char* path, int64_t chunk) {
  const Ort::Env environment;
  Ort::Session session(environment, path, Ort::SessionOptions());
  // The inputs are `sequences`, `lengths` and the states. Each state comes back with `_out` after its name.
  const std::vector<std::string> names = session.GetInputNames();
  std::vector<std::string> returned{"outputs", "output_lengths"};
  std::vector<Ort::Value> inputs;
  for (std::size_t i = 0; i < names.size(); ++i) {
    inputs.push_back(zeros(session.GetInputTypeInfo(i)));
    if (i > 1) returned.push_back(names[i] + "_out");
  }
  std::vector<const char*> input_names, output_names;
  for (const std::string& name : names) input_names.push_back(name.c_str());
  for (const std::string& name : returned) output_names.push_back(name.c_str());
  const int64_t features = inputs[0].GetTensorTypeAndShapeInfo().GetShape().at(2);
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);

  while (std::cin) {
    std::vector<float> numbers;
    for (float number; static_cast<int64_t>(numbers.size()) < chunk * features && std::cin >> number;) numbers.push_back(number);
    if (numbers.size() % features || (!std::cin && !std::cin.eof())) {
      throw std::runtime_error("Expected " + std::to_string(features) + " numbers for each step, with white space between them.");
    }
    const int64_t shape[] = {1, static_cast<int64_t>(numbers.size()) / features, features};
    inputs[0] = Ort::Value::CreateTensor(memory, numbers.data(), numbers.size(), shape, 3);
    *inputs[1].GetTensorMutableData<int64_t>() = shape[1];
    auto replies = session.Run({}, input_names.data(), inputs.data(), inputs.size(), output_names.data(), output_names.size());
    std::move(replies.begin() + 2, replies.end(), inputs.begin() + 2);

    // After a stride or pooling, a chunk may give fewer steps, or none.
    const int64_t steps = *replies[1].GetTensorData<int64_t>(), width = replies[0].GetTensorTypeAndShapeInfo().GetShape().at(2);
    for (int64_t i = 0; i < steps * width; ++i) std::cout << replies[0].GetTensorData<float>()[i] << ((i + 1) % width ? ' ' : '\n');
    std::cout.flush();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 || std::atoi(argv[2]) < 1) throw std::runtime_error("Usage: stream model.onnx steps-in-a-chunk < steps.txt");
  stream(argv[1], std::atoi(argv[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
