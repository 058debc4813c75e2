// Runs a program over one group of rows, a chunk at a time. The order of the records is that of kernel.cc.
#pragma once

#include "instructions.h"
#include "product.h"

namespace varseq {
namespace {

constexpr Index kMostPrefetched = 1 << 15;  // floats

class Interpreter {
 public:
  Interpreter(const ProgramTask& task, const Group& group)
      : task_(task),
        program_(*task.program),
        rows_(task.rows + group.first_row),
        chunks_(task.chunks + group.first_chunk),
        group_(group) {}

  void forward() const {
    each_state([&](const Port& port, const PortData& data, float* row, Index at) {
      copy(row + port.offset, data.value + at, port.width);
    });
    for (Index i = 0; i < group_.chunks; ++i) {
      if (task_.keep == Keep::kCheckpoints) move_checkpoint(chunks_[i], /*save=*/true);
      gather_inputs(chunks_[i]);
      run_pass(chunks_[i], /*backward=*/false);
      const Index width = program_.output_width;
      each_record(chunks_[i], width > 0, [&](float* step, Index, Index at) {
        copy(task_.sequences + at * width, step + program_.output_offset, width);
      });
    }
    each_state([&](const Port& port, const PortData& data, float* row, Index at) {
      copy(data.final_state + at, row + port.offset, port.width);
    });
  }

  void backward() const {
    each_state([&](const Port& port, const PortData& data, float* row, Index at) {
      if (port.gradient >= 0) copy(row + port.gradient, data.state_gradient + at, port.width);
    });
    for (Index i = group_.chunks - 1; i >= 0; --i) {
      gather_inputs(chunks_[i]);
      if (task_.keep == Keep::kCheckpoints) {
        move_checkpoint(chunks_[i], /*save=*/false);
        run_pass(chunks_[i], /*backward=*/false);
      }
      gather_output_gradient(chunks_[i]);
      run_pass(chunks_[i], /*backward=*/true);
      hand_over_gradients(chunks_[i]);
    }
    each_state([&](const Port& port, const PortData& data, float* row, Index at) {
      if (port.gradient >= 0) copy(data.gradient + at, row + port.gradient, port.width);
    });
  }

 private:
  Index live_at(Index step) const {
    Index live = group_.rows;
    while (live > 0 && rows_[live - 1].length <= step) --live;
    return live;
  }

  // visit(port, its data, the row's part of kRow, where the row starts in the port's tensor)
  template <typename Visit>
  void each_state(const Visit& visit) const {
    for (Index p = 0; p < program_.port_count; ++p) {
      const Port& port = program_.ports[p];
      for (Index row = 0; port.kind == PortKind::kState && row < group_.rows; ++row) {
        visit(port, task_.ports[p], task_.space[kRow] + row * program_.width[kRow], rows_[row].index * port.width);
      }
    }
  }

  // visit(the record's part of kStep, its row of the batch, its row of the values)
  template <typename Visit>
  void each_record(const Chunk& chunk, bool is_wanted, const Visit& visit) const {
    float* record = task_.space[kStep];
    for (Index step = chunk.first_step; is_wanted && step < chunk.first_step + chunk.steps; ++step) {
      for (const Row* row = rows_; row < rows_ + group_.rows && row->length > step; ++row) {
        visit(record, row->index, row->start + (task_.reverse ? row->length - 1 - step : step));
        record += program_.width[kStep];
      }
    }
  }

  void move_checkpoint(const Chunk& chunk, bool save) const {
    for (Index row = 0, live = live_at(chunk.first_step); row < live; ++row) {
      float* checkpoint = task_.history + chunk.history + row * program_.state_width;
      float* states = task_.space[kRow] + row * program_.width[kRow];
      copy(save ? checkpoint : states, save ? states : checkpoint, program_.state_width);
    }
  }

  void gather_inputs(const Chunk& chunk) const {
    for (Index p = 0; p < program_.port_count; ++p) {
      const Port& port = program_.ports[p];
      const bool per_step = port.kind == PortKind::kSteps;
      each_record(chunk, per_step || port.kind == PortKind::kRows, [&](float* step, Index row, Index at) {
        copy(step + port.offset, task_.ports[p].value + (per_step ? at : row) * port.width, port.width);
      });
    }
  }

  void gather_output_gradient(const Chunk& chunk) const {
    const Index width = program_.output_width;
    each_record(chunk, width > 0, [&](float* step, Index, Index at) {
      float* to = step + program_.output_offset;
      if (task_.sequences_gradient) return copy(to, task_.sequences_gradient + at * width, width);
      for (Index u = 0; u < width; u += kWidth) store(to + u, Vector{});
    });
  }

  // Sums are made a chunk at a time, so that a long row does not round its late steps away.
  void hand_over_gradients(const Chunk& chunk) const {
    for (Index p = 0; p < program_.port_count; ++p) {
      const Port& port = program_.ports[p];
      each_record(chunk, port.kind == PortKind::kSteps && port.gradient >= 0, [&](float* step, Index, Index at) {
        copy(task_.ports[p].gradient + at * port.width, step + port.gradient, port.width);
      });
    }
    for (Index i = 0; i < program_.width[kSums]; i += kWidth) {
      store(task_.totals + i, load(task_.totals + i) + load(task_.space[kSums] + i));
      store(task_.space[kSums] + i, Vector{});
    }
  }

  void run_pass(const Chunk& chunk, bool backward) const {
    Frame all;
    for (int space = 0; space < kSpaces; ++space) {
      all.at[space] = task_.space[space];
      all.stride[space] = space == kShared || space == kSums ? 0 : program_.width[space];
    }
    if (task_.keep == Keep::kEverything) all.at[kRecord] = task_.history + chunk.history;
    const int section = backward ? kFirstBackward : 0;
    run(section, all, chunk.records, false);
    Index first = backward ? chunk.records : 0;
    for (Index i = 0; i < chunk.steps; ++i) {
      const Index step = chunk.first_step + (backward ? chunk.steps - 1 - i : i), live = live_at(step);
      if (backward) first -= live;
      Frame frame = all;
      frame.at[kStep] += first * frame.stride[kStep];
      frame.at[kRecord] += first * frame.stride[kRecord];
      if (backward && task_.keep == Keep::kEverything) prefetch_earlier(frame, live);
      run(section + 1, frame, live, step % 2 == 1);
      if (!backward) first += live;
    }
    run(section + 2, all, chunk.records, false);
  }

  // The history is cold, and the instructions go through it in an order that the hardware does not foresee.
  void prefetch_earlier(const Frame& frame, Index live) const {
    const Index floats = live * frame.stride[kRecord];
    if (frame.at[kRecord] - task_.history >= floats && floats <= kMostPrefetched) prefetch(frame.at[kRecord] - floats, floats);
  }

  // Between two products, a few rows at a time go through all the instructions, and so stay in cache.
  void run(int section, const Frame& frame, Index rows, bool is_odd) const {
    const Instruction* const end = program_.sections[section + 1];
    for (const Instruction* next = program_.sections[section]; next < end;) {
      if (next->code >= Code::kProduct) {
        run_product(*next++, frame, rows, is_odd);
        continue;
      }
      const Instruction* const start = next;
      Frame block = frame;
      for (Index done = 0; done < rows; done += task_.block_rows) {
        block.at[kStep] = frame.at[kStep] + done * frame.stride[kStep];
        block.at[kRecord] = frame.at[kRecord] + done * frame.stride[kRecord];
        if (section % kFirstBackward == 1) block.at[kRow] = frame.at[kRow] + done * frame.stride[kRow];
        const Index count = rows - done < task_.block_rows ? rows - done : task_.block_rows;
        for (next = start; next < end && next->code < Code::kProduct; ++next) execute(*next, block, count);
      }
    }
  }

  void run_product(const Instruction& in, const Frame& frame, Index rows, bool is_odd) const {
    const Port& port = program_.ports[in.matrix];
    const float* left = frame.start(in.from[0]);
    const Index left_stride = frame.stride[in.from[0].space];
    if (in.code == Code::kMatrixGradient) {
      const Panels right{frame.start(in.from[1]), frame.stride[in.from[1].space], kPanelWidth};
      return multiply({port.width, rows, port.columns, left, 1, left_stride, right, task_.matrix_gradients[in.matrix],
                       whole_lines(port.columns), /*add=*/true},
                      task_.crew);
    }
    const bool plain = in.code == Code::kProduct;
    multiply({rows, plain ? port.width : port.columns, plain ? port.columns : port.width, left, left_stride, 1,
              plain ? task_.ports[in.matrix].packed : task_.ports[in.matrix].transposed, frame.start(in.to),
              frame.stride[in.to.space], in.option != 0, is_odd},
             task_.crew);
  }

  const ProgramTask& task_;
  const Program& program_;
  const Row* const rows_;
  const Chunk* const chunks_;
  const Group group_;
};

void interpret(const ProgramTask& task, const Group& group, bool backward) {
  const Interpreter interpreter(task, group);
  backward ? interpreter.backward() : interpreter.forward();
}

}  // namespace
}  // namespace varseq
