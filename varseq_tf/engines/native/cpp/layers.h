// The layers that have no recurrence: attention, convolution, layer normalization and dropout.
// Plain structs only, as in kernel.h. All arrays are row-major.
#pragma once

#include "rnn.h"

namespace varseq {

struct Machine {
  InstructionSet instruction_set;
  int threads;  // Fixes how the gradients of weights are summed. No other number depends on it.
};

// Whether a number is dropped is a hash of its line and column, so no mask is stored.
struct Dropping {
  std::uint64_t key;
  std::uint32_t threshold;  // A hash below this drops. 0 for no dropout.
  float scale;
};

Dropping dropping(const Index seed[2], float rate);

struct Attention {
  Index rows, heads, key_heads;  // Each head of the keys serves heads / key_heads of the queries.
  Index depth, width;            // of a head's keys, and of its values
  const float* queries;          // [Q, heads depth]
  const float* keys;             // [K, key_heads depth]
  const float* values;           // [K, key_heads width]
  const Index *query_splits, *key_splits;
  const Index* offsets;  // for each row, how many keys come before its first query; null for none
  const unsigned char* visible;  // [K]: 0 hides a key. Null for none.
  const float* bias;             // [pairs, bias_heads], added to the scaled scores. Null for none.
  const Index* pair_splits;      // with a bias: where each row's pairs start. They lie query by query.
  Index bias_heads;              // `heads`, or 1 for all
  bool causal;
  Index window;  // A key must be fewer steps than this from its query.
  float scale;
  Dropping dropping;  // A line is one head of one query, and a column is a key's place in its row.
  // The forward pass writes these, and the backward pass reads them.
  float* contexts;    // [Q, heads width]
  float* statistics;  // [Q, heads, 2]: the largest score, and 1 over the sum of the weights
};

constexpr Index kNoWindow = Index{1} << 60;

struct AttentionGradients {
  const float* contexts;
  float *queries, *keys, *values;
  float* bias = nullptr;  // null to skip it
};

enum class Padding { kValid, kSame, kCausal };

// A dense layer is a convolution with one tap, on one row.
struct Convolution {
  Index rows, features, columns;
  Index taps, dilation, stride;
  Padding padding;
  bool relu;
  const float* values;  // [N, features]
  const float* kernel;  // [taps features, columns]
  const float* bias;    // [columns] or null
  const Index *row_splits, *output_splits;
  float* outputs;  // [M, columns]. The backward pass reads it for `relu`.
};

struct ConvolutionGradients {
  const float* outputs;
  float *values, *kernel, *bias;  // `values` may be null, to skip it
};

struct Normalization {
  Index lines, features;
  float epsilon;
  const float *values, *gamma, *beta;
};

struct NormalizationGradients {
  const float* outputs;
  float *values, *gamma, *beta;
};

struct Dropout {
  Index lines, columns;
  const float* values;
  const Index* numbers;  // of the lines; null for 0, 1, 2, ...
  Dropping dropping;
  float* outputs;
};

// Fills [rows + 1] splits for the pairs of a query and a key. False if their number overflows.
bool split_pairs(const Attention& attention, Index* pair_splits);

// Fills [rows + 1] splits for the outputs.
void split_outputs(const Convolution& convolution, Index* output_splits);

// All throw std::bad_alloc when memory runs out.
void forward(const Attention&, Machine);
void backward(const Attention&, const AttentionGradients&, Machine);
void forward(const Convolution&, Machine);
void backward(const Convolution&, const ConvolutionGradients&, Machine);
void forward(const Normalization&, float* outputs, Machine);
void backward(const Normalization&, const NormalizationGradients&, Machine);
void forward(const Dropout&, Machine);

}  // namespace varseq
