#include "plan.h"

#include <utility>

namespace varseq {
namespace {

// A group's states and a chunk's records should stay in cache, yet fill the register tiles.
constexpr Index kGroupRows = 48;
constexpr Index kChunkRecords = 192;

// An odd number of cache lines, so that successive rows fall into different cache sets.
Index stride_for(Index floats) { return whole_lines(floats) | kLine; }

Layout make_layout(const Problem& problem) {
  const Index units = problem.units, state = whole_lines(units);
  const bool reset_after = problem.cell == Cell::kGruResetAfter;
  Layout layout{};
  layout.columns = gate_count(problem.cell) * units;
  layout.recurrent_depth = units + reset_after;
  layout.input_stride = stride_for(problem.features + 1);
  layout.state_stride = state;
  // The last gate is read in whole vectors from wherever it starts.
  const Index gates = whole_lines(layout.columns - units + state);
  layout.gate_stride = stride_for(gates);
  layout.delta_stride = stride_for(reset_after ? 2 * gates : gates);

  Index end = gates;
  const auto reserve = [&end](Index floats) { return std::exchange(end, end + whole_lines(floats)); };
  layout.stages = 1;
  layout.stage[0] = {0, layout.columns, reserve(layout.recurrent_depth), reset_after ? gates : 0};
  if (problem.cell == Cell::kGruResetBefore) {
    layout.stages = 2;
    layout.stage[0].columns = 2 * units;
    layout.stage[1] = {2 * units, units, reserve(units), 2 * units};
  }
  if (gate_count(problem.cell) > 1) layout.previous = reserve(units);
  if (reset_after) layout.candidate = reserve(units);
  layout.record_stride = stride_for(end);
  return layout;
}

Demand demand_of(const Problem& p, const Layout& layout) {
  const double work = 1.0 * (p.features + p.units + kLine) * layout.gate_stride;
  return {p.rows, p.row_splits, p.keep, p.threads, p.directions, work, p.units * layout.columns,
          state_count(p.cell) * layout.state_stride, layout.record_stride, kGroupRows, kChunkRecords,
          halves_for(p.instruction_set, p.products) != nullptr};
}

}  // namespace

Plan::Plan(const Problem& problem) : Schedule(demand_of(problem, make_layout(problem))), layout(make_layout(problem)) {}

}  // namespace varseq
