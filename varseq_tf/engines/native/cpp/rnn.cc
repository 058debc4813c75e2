// Sets a call of a built-in cell up: memory, packed weights and threads.
#include "rnn.h"

#include "plan.h"
#include "workspace.h"

namespace varseq {
namespace {

constexpr Index kMostStepsUnpacked = 12;

class Call {
 public:
  Call(const Problem& problem, const Plan& plan, float* history)
      : problem_(problem), plan_(plan), layout_(plan.layout), kernels_(kernels_for(problem.instruction_set)),
        halves_(halves_for(problem.instruction_set, problem.products)) {
    for (int d = 0; d < problem.directions; ++d) {
      for (int lane = 0; lane < plan.lanes; ++lane) add_task(d, history ? history + d * plan.direction_history : nullptr);
    }
  }

  void forward(const Outputs& outputs) {
    reads_weights_once_ = !problem_.packed && problem_.row_splits[problem_.rows] <= kMostStepsUnpacked &&
                          std::all_of(plan_.rows.begin(), plan_.rows.end(), [](const Row& row) { return row.length <= 1; });
    lay_out(const_cast<float*>(problem_.packed), /*together=*/problem_.packed);
    if (problem_.packed) packings_.clear();
    run_lanes([&](const Task& task, const Group* groups, Index count) {
      for (Index g = 0; g < count; ++g) kernels_.forward(task, groups[g], outputs);
    });
  }

  // Returns the number of floats, and writes them unless `packed` is null.
  Index pack(float* packed) {
    lay_out(packed, /*together=*/true);
    if (packed) pack_weights();
    return used_;
  }

  void backward(const Gradients& gradients) {
    // Both directions reach every input step, so the second writes apart and is added after.
    const Index values = gradients.values ? problem_.row_splits[problem_.rows] * problem_.features : 0;
    float* second = values && problem_.directions > 1 ? memory_.take(values) : nullptr;
    for (Task& task : tasks_) add_backward_memory(task, task.direction == 0 ? gradients.values : second);
    for (int d = 0; d < problem_.directions; ++d) {
      if (problem_.keep == Keep::kCheckpoints) add_forward_weights(d);
      add_backward_weights(d, values > 0);
    }
    const bool alone = has_direction_to_itself();
    run_lanes([&](const Task& task, const Group* groups, Index count) {
      bool has_sums = false;
      for (Index g = 0; g < count; ++g) {
        kernels_.backward(task, groups[g], gradients, has_sums);
        has_sums = has_sums || groups[g].chunks > 0;
      }
      if (!has_sums) clear_sums(task);
      if (alone) collect_sums(task.direction, gradients, Part());
    });
    if (alone && !second) return;
    in_parts(plan_.threads, [&](Part part) {
      for (int d = 0; d < problem_.directions && !alone; ++d) collect_sums(d, gradients, part);
      const auto [begin, end] = part.of(second ? values : 0);
      for (Index i = begin; i < end; ++i) gradients.values[i] += second[i];
    });
  }

 private:
  // The forward weights. If `together`, they lie one after another from `start`.
  void lay_out(float* start, bool together) {
    start_ = start;
    together_ = together;
    for (int d = 0; d < problem_.directions; ++d) add_forward_weights(d);
  }

  void add_task(int direction, float* history) {
    Task task{};
    task.problem = &problem_;
    task.layout = &layout_;
    task.weights = &weights_[direction];
    task.rows = plan_.rows.data();
    task.chunks = plan_.chunks.data();
    task.halves = halves_;
    task.direction = direction;
    task.history = history;
    for (float*& state : task.state) state = memory_.take(plan_.most_rows * layout_.state_stride);
    task.mask = memory_.take(plan_.most_rows * layout_.state_stride);
    task.product = memory_.take(plan_.most_rows * layout_.gate_stride);
    task.inputs = memory_.take(plan_.most_records * layout_.input_stride);
    if (problem_.keep != Keep::kEverything) task.records = memory_.take(plan_.most_records * layout_.record_stride);
    tasks_.push_back(task);
  }

  void add_backward_memory(Task& task, float* values_gradient) {
    for (float*& state : task.state_gradient) state = memory_.take(plan_.most_rows * layout_.state_stride);
    task.deltas = memory_.take(plan_.most_records * layout_.delta_stride);
    task.values_gradient = values_gradient;
    if (values_gradient) task.input_gradient = memory_.take(plan_.most_records * layout_.input_stride);
    task.kernel_gradient = memory_.take((problem_.features + 1) * layout_.gate_stride);
    for (int s = 0; s < layout_.stages; ++s) {
      task.recurrent_gradient[s] = memory_.take(layout_.recurrent_depth * layout_.gate_stride);
    }
  }

  Panels add_packing(const float* matrix, const float* bias, Index depth, Index columns, bool transposed) {
    // The tiles read whole vectors. Either way the sums are made in the same order, so they have the same bits.
    if (reads_weights_once_ && !transposed && !halves_ && columns % kLine == 0) {
      return {matrix, layout_.columns, kernels_.panel_width, false, bias};
    }
    const Index width = std::min(kernels_.panel_width, whole_lines(columns));
    Packing packing{matrix, bias, depth, columns, layout_.columns, transposed, width, nullptr, halves_};
    const Index size = packing.panels() * packing.panel_size();
    packing.to = !together_ ? memory_.take(size) : start_ ? start_ + used_ : nullptr;
    used_ += size;
    packings_.push_back(packing);
    return {packing.to, width, packing.panel_size(), halves_ != nullptr};
  }

  void add_forward_weights(int d) {
    const Direction& from = problem_.direction[d];
    const float* recurrent_bias = layout_.recurrent_depth > problem_.units ? from.bias + layout_.columns : nullptr;
    weights_[d].kernel = add_packing(from.kernel, from.bias, problem_.features, layout_.columns, false);
    for (int s = 0; s < layout_.stages; ++s) {
      const Stage& stage = layout_.stage[s];
      weights_[d].recurrent[s] =
          add_packing(from.recurrent_kernel + stage.first_column, recurrent_bias, problem_.units, stage.columns, false);
    }
  }

  void add_backward_weights(int d, bool input_gradient) {
    const Direction& from = problem_.direction[d];
    if (input_gradient) {
      weights_[d].kernel_transposed = add_packing(from.kernel, nullptr, layout_.columns, problem_.features, true);
    }
    for (int s = 0; s < layout_.stages; ++s) {
      const Stage& stage = layout_.stage[s];
      weights_[d].recurrent_transposed[s] =
          add_packing(from.recurrent_kernel + stage.first_column, nullptr, stage.columns, problem_.units, true);
    }
  }

  void pack_weights() {
    in_parts(plan_.threads, [&](Part part) {
      for (const Packing& packing : packings_) part.pack(packing);
    });
  }

  // Then its thread packs the weights and collects the sums itself, while they are in its cache.
  bool has_direction_to_itself() const { return plan_.lanes == 1 && plan_.threads <= problem_.directions; }

  // Packs the weights, and calls visit(task, its groups, their number) for each task.
  template <typename Visit>
  void run_lanes(const Visit& visit) {
    const bool alone = has_direction_to_itself();
    if (!alone && !packings_.empty()) pack_weights();
    const std::size_t each = alone ? packings_.size() / tasks_.size() : 0;
    run_tasks(tasks_, plan_.threads, [&](const Task& task, int index) {
      for (std::size_t i = index * each; i < (index + 1) * each; ++i) Part().pack(packings_[i]);
      const Index* splits = &plan_.lane_splits[index % plan_.lanes];
      visit(task, plan_.groups.data() + splits[0], splits[1] - splits[0]);
    });
  }

  void clear_sums(const Task& task) const {
    std::fill_n(task.kernel_gradient, (problem_.features + 1) * layout_.gate_stride, 0.0f);
    for (int s = 0; s < layout_.stages; ++s) {
      std::fill_n(task.recurrent_gradient[s], layout_.recurrent_depth * layout_.gate_stride, 0.0f);
    }
  }

  // Adds the lanes' sums, and parts the bias rows from the kernels.
  void collect_sums(int d, const Gradients& gradients, Part part) const {
    const auto collect = [&](const auto& sum_of, Index rows, Index columns, float* matrix, Index matrix_rows, float* bias) {
      const auto [begin, end] = part.of(rows);
      for (Index row = begin; row < end; ++row) {
        const auto from = [&](int lane) { return sum_of(tasks_[d * plan_.lanes + lane]) + row * layout_.gate_stride; };
        add_lanes(plan_.lanes, from, columns, row < matrix_rows ? matrix + row * layout_.columns : bias);
      }
    };
    collect([](const Task& task) { return task.kernel_gradient; }, problem_.features + 1, layout_.columns,
            gradients.kernel[d], problem_.features, gradients.bias[d]);
    for (int s = 0; s < layout_.stages; ++s) {
      collect([s](const Task& task) { return task.recurrent_gradient[s]; }, layout_.recurrent_depth,
              layout_.stage[s].columns, gradients.recurrent_kernel[d] + layout_.stage[s].first_column,
              problem_.units, gradients.bias[d] + layout_.columns);
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const Layout& layout_;
  const Kernels& kernels_;
  const HalfKernels* const halves_;
  bool reads_weights_once_ = false;  // as in one step of a stream, where packing them would be most of the work
  bool together_ = false;
  float* start_ = nullptr;
  Index used_ = 0;
  PackedWeights weights_[kMaxDirections] = {};
  Memory memory_;
  std::vector<Packing> packings_;  // those of the first direction, then as many of the second
  std::vector<Task> tasks_;  // the lanes of the first direction, then those of the second
};

}  // namespace

int gate_count(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kTanh || cell == Cell::kRelu ? 1 : 3; }

int state_count(Cell cell) { return cell == Cell::kLstm ? 2 : 1; }

Index packed_size(const Problem& problem, const Plan& plan) { return Call(problem, plan, nullptr).pack(nullptr); }

void pack(const Problem& problem, const Plan& plan, float* packed) { Call(problem, plan, nullptr).pack(packed); }

void forward(const Problem& problem, const Plan& plan, const Outputs& outputs) {
  Call(problem, plan, outputs.history).forward(outputs);
}

void backward(const Problem& problem, const Plan& plan, const Gradients& gradients) {
  Call(problem, plan, const_cast<float*>(gradients.history)).backward(gradients);
}

}  // namespace varseq
