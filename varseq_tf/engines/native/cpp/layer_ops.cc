// Binds the layers of layers.h as ops, each with its gradient, and checks all that they are given.
#include "binding.h"
#include "layers.h"

namespace varseq {
namespace {

constexpr Index kMost = Index{1} << 30;  // A product of two such sizes cannot overflow.

Machine machine_of(const Construction& c) { return {c.instruction_set(), c.threads()}; }

Dropping read_dropping(Arguments& arguments, float rate) {
  Shape shape{2};
  return dropping(arguments.input<Index>("seed", shape), rate);
}

// `rows` is filled in if it is kAny.
const Index* read_splits(Arguments& arguments, const char* name, Index& rows, Index steps) {
  Shape shape{rows == kAny ? kAny : rows + 1};
  const Index* splits = arguments.input<Index>(name, shape);
  check_row_splits(splits, shape[0], steps);
  rows = shape[0] - 1;
  return splits;
}

// [lines, count times a size of 1 or more]. Returns that size.
Index size_of_each(const char* name, const Shape& shape, Index count) {
  if (shape[1] < 1 || shape[1] > kMost || shape[1] % count) {
    refuse("Expected the features of `" + std::string(name) + "` to be a multiple of " + std::to_string(count) + ", from 1 to " +
           std::to_string(kMost) + ", got shape " + describe(shape) + ".");
  }
  return shape[1] / count;
}

struct AttentionAttributes {
  Machine machine;
  Attention problem;
  Index offsets, seeds, visible, biases, bias_gradients;
  float rate;
};

template <bool kBackward>
AttentionAttributes read_attention(const Construction& c) {
  Attention p{};
  p.heads = c.number("heads", 1, kMost);
  p.key_heads = c.number("key_heads", 1, p.heads);
  if (p.heads % p.key_heads) refuse("Expected `heads` to be a multiple of `key_heads`.");
  p.causal = c.flag("causal");
  const Index window = c.number("window", 0, kNoWindow);
  p.window = window ? window : kNoWindow;
  p.scale = c.real("scale", 0, 1e30f);
  const Index biases = c.number("biases", 0, 1), bias_gradients = kBackward ? c.number("bias_gradients", 0, biases) : 0;
  return {machine_of(c), p, c.number("given_offsets", 0, 1), c.number("seeds", 0, 1), c.number("given_visible", 0, 1),
          biases, bias_gradients, c.real("rate", 0, 1)};
}

// Returns its shape. `pair_splits` must outlive the problem.
Shape read_bias(Arguments& arguments, Attention& p, std::vector<Index>& pair_splits) {
  pair_splits.resize(p.rows + 1);
  if (!split_pairs(p, pair_splits.data())) refuse("Expected fewer pairs of a query and a key for a `bias`.");
  Shape shape{pair_splits.back(), kAny};
  p.bias = arguments.input("bias", shape);
  if (shape[1] != 1 && shape[1] != p.heads) {
    refuse("Expected `bias` to have 1 column, or one for each of the " + std::to_string(p.heads) + " heads, got shape " + describe(shape) + ".");
  }
  p.pair_splits = pair_splits.data();
  p.bias_heads = shape[1];
  return shape;
}

template <bool kBackward>
void run_attention(const AttentionAttributes& a, Arguments& arguments) {
  Attention p = a.problem;
  Shape queries{kAny, kAny};
  p.queries = arguments.input("queries", queries);
  p.depth = size_of_each("queries", queries, p.heads);
  Shape keys{kAny, p.key_heads * p.depth};
  p.keys = arguments.input("keys", keys);
  Shape values{keys[0], kAny};
  p.values = arguments.input("values", values);
  p.width = size_of_each("values", values, p.key_heads);
  p.rows = kAny;
  p.query_splits = read_splits(arguments, "query_splits", p.rows, queries[0]);
  p.key_splits = read_splits(arguments, "key_splits", p.rows, keys[0]);
  Shape rows{p.rows};
  if (a.offsets) p.offsets = arguments.input<Index>("offsets", rows);
  for (Index row = 0; row < p.rows && a.offsets; ++row) {
    if (p.offsets[row] >= 0 && p.offsets[row] <= p.key_splits[row + 1] - p.key_splits[row]) continue;
    refuse("Expected `offsets` from 0 to the number of keys, but row " + std::to_string(row) + " has " + std::to_string(p.offsets[row]) + ".");
  }
  p.dropping = a.seeds ? read_dropping(arguments, a.rate) : Dropping{0, 0, 1};
  Shape key_steps{keys[0]};
  if (a.visible) p.visible = arguments.input<unsigned char>("visible", key_steps);
  std::vector<Index> pair_splits;
  const Shape bias = a.biases ? read_bias(arguments, p, pair_splits) : Shape{};
  Shape contexts{queries[0], p.heads * p.width}, statistics{queries[0], p.heads, 2};
  if (!kBackward) {
    p.contexts = arguments.output(contexts);
    p.statistics = arguments.output(statistics, tf::kInt32);  // Typed as integers, so that autodiff leaves it alone.
    return forward(p, a.machine);
  }
  p.contexts = const_cast<float*>(arguments.input("contexts", contexts));
  p.statistics = const_cast<float*>(arguments.input("statistics", statistics));
  AttentionGradients g{arguments.input("gradient", contexts), arguments.output(queries), arguments.output(keys), arguments.output(values)};
  if (a.bias_gradients) g.bias = arguments.output(bias);
  backward(p, g, a.machine);
}

struct ConvolutionAttributes {
  Machine machine;
  Convolution problem;
  Index splits, biases;
  bool input_gradient;
};

template <bool kBackward>
ConvolutionAttributes read_convolution(const Construction& c) {
  Convolution p{};
  p.columns = c.number("columns", 1, kMost);
  p.taps = c.number("taps", 1, kMost);
  p.dilation = c.number("dilation", 1, kMost);
  p.stride = c.number("stride", 1, kMost);
  p.padding = static_cast<Padding>(c.number("padding", 0, static_cast<Index>(Padding::kCausal)));
  p.relu = c.flag("relu");
  return {machine_of(c), p, c.number("given_splits", 0, 1), c.number("biases", 0, 1), kBackward && c.flag("input_gradient")};
}

// The kernel and the bias may have any shape of the right size, which spares an op to reshape each.
const float* read_weight(Arguments& arguments, const char* name, Shape& shape, Index lines, Index columns) {
  const float* weight = arguments.any_input<float>(shape);
  const Index size = size_of(shape);
  if (size % columns || size / columns != lines) {
    refuse("Expected `" + std::string(name) + "` to hold " + describe({lines, columns}) + " numbers, got shape " + describe(shape) + ".");
  }
  return weight;
}

template <bool kBackward>
void run_convolution(const ConvolutionAttributes& a, Arguments& arguments) {
  Convolution p = a.problem;
  Shape values{kAny, kAny}, kernel, bias{p.columns};
  p.values = arguments.input("values", values);
  p.features = size_of_each("values", values, 1);
  p.kernel = read_weight(arguments, "kernel", kernel, p.taps * p.features, p.columns);
  if (a.biases) p.bias = read_weight(arguments, "bias", bias, 1, p.columns);
  const Index one_row[] = {0, values[0]};
  p.rows = a.splits ? kAny : 1;
  p.row_splits = a.splits ? read_splits(arguments, "row_splits", p.rows, values[0]) : one_row;
  std::vector<Index> output_splits(p.rows + 1);
  split_outputs(p, output_splits.data());
  p.output_splits = output_splits.data();
  Shape outputs{output_splits.back(), p.columns};
  if (!kBackward) {
    p.outputs = arguments.output(outputs);
    return forward(p, a.machine);
  }
  p.outputs = const_cast<float*>(arguments.input("outputs", outputs));
  ConvolutionGradients g{arguments.input("gradient", outputs), arguments.output({a.input_gradient ? values[0] : 0, p.features}),
                         arguments.output(kernel), arguments.output(bias)};
  if (!a.input_gradient) g.values = nullptr;
  backward(p, g, a.machine);
}

struct NumberAndMachine {
  Machine machine;
  float number;
  Index numbered = 0;
};

NumberAndMachine read_normalization(const Construction& c) { return {machine_of(c), c.real("epsilon", 0, 1e30f)}; }

template <bool kBackward>
void run_normalization(const NumberAndMachine& a, Arguments& arguments) {
  Shape values{kAny, kAny};
  const float* given = arguments.input("values", values);
  Shape weight{size_of_each("values", values, 1)};
  const Normalization p{values[0], values[1], a.number, given, arguments.input("gamma", weight), arguments.input("beta", weight)};
  if (!kBackward) return forward(p, arguments.output(values), a.machine);
  const NormalizationGradients g{arguments.input("gradient", values), arguments.output(values), arguments.output(weight), arguments.output(weight)};
  backward(p, g, a.machine);
}

NumberAndMachine read_dropout(const Construction& c) { return {machine_of(c), c.real("rate", 0, 1), c.number("numbered", 0, 1)}; }

// The last axis has the columns, and all the others count the lines.
void run_dropout(const NumberAndMachine& a, Arguments& arguments) {
  Shape shape;
  Dropout p{};
  p.values = arguments.any_input<float>(shape);
  if (shape.empty()) refuse("Expected `values` with at least one axis, got a scalar.");
  p.dropping = read_dropping(arguments, a.number);
  Shape lines(shape.begin(), shape.end() - 1);
  if (a.numbered) p.numbers = arguments.input<Index>("lines", lines);
  p.columns = shape.back();
  p.lines = p.columns ? size_of(lines) : 0;
  p.outputs = arguments.output(shape);
  forward(p, a.machine);
}

Names joined(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

[[maybe_unused]] const bool registered = [] {
  if (!tf::all_found) return false;
  const Names machine{"instruction_set: int", "threads: int"};

  Names attributes = joined(machine, {"heads: int", "key_heads: int", "causal: bool", "window: int", "scale: float", "rate: float",
                                      "given_offsets: int >= 0", "seeds: int >= 0", "given_visible: int >= 0 = 0", "biases: int >= 0 = 0"});
  Names inputs{"queries: float",    "keys: float", "values: float", "query_splits: int64", "key_splits: int64",
               "offsets: given_offsets * int64", "seed: seeds * int64", "visible: given_visible * bool", "bias: biases * float"};
  register_op<AttentionAttributes, read_attention<false>, run_attention<false>>("VarseqAttention", attributes, inputs,
                                                                                {"contexts: float", "statistics: int32"});
  register_op<AttentionAttributes, read_attention<true>, run_attention<true>>(
      "VarseqAttentionGrad", joined(attributes, {"bias_gradients: int >= 0 = 0"}),
      joined(inputs, {"contexts: float", "statistics: int32", "gradient: float"}),
      {"d_queries: float", "d_keys: float", "d_values: float", "d_bias: bias_gradients * float"});

  attributes = joined(machine, {"columns: int", "taps: int", "dilation: int", "stride: int", "padding: int", "relu: bool",
                                "biases: int >= 0", "given_splits: int >= 0"});
  inputs = {"values: float", "kernel: float", "bias: biases * float", "row_splits: given_splits * int64"};
  register_op<ConvolutionAttributes, read_convolution<false>, run_convolution<false>>("VarseqConvolution", attributes, inputs, {"outputs: float"});
  register_op<ConvolutionAttributes, read_convolution<true>, run_convolution<true>>(
      "VarseqConvolutionGrad", joined(attributes, {"input_gradient: bool"}), joined(inputs, {"outputs: float", "gradient: float"}),
      {"d_values: float", "d_kernel: float", "d_bias: float"});

  attributes = joined(machine, {"epsilon: float"});
  inputs = {"values: float", "gamma: float", "beta: float"};
  register_op<NumberAndMachine, read_normalization, run_normalization<false>>("VarseqNormalization", attributes, inputs, {"outputs: float"});
  register_op<NumberAndMachine, read_normalization, run_normalization<true>>(
      "VarseqNormalizationGrad", attributes, joined(inputs, {"gradient: float"}), {"d_values: float", "d_gamma: float", "d_beta: float"});

  register_op<NumberAndMachine, read_dropout, run_dropout>("VarseqDropout", joined(machine, {"rate: float", "numbered: int >= 0"}),
                                                           {"values: float", "seed: int64", "lines: numbered * int64"}, {"outputs: float"});
  return true;
}();

}  // namespace
}  // namespace varseq
