#include "plan.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace varseq {
namespace {

// A group's states and a chunk's records should stay in cache, yet fill the register tiles.
constexpr Index kGroupRows = 48;
constexpr Index kChunkRecords = 192;
constexpr Index kCheckpointSteps = 8;
// Fewer multiply-adds than this do not repay waking a thread.
constexpr double kWorkPerThread = 1 << 20;
// A recurrent kernel of this many floats is worth splitting by columns when rows are few, and one
// that has outgrown the L2 cache whenever a lane could not fill a group.
constexpr Index kWideWeights = 1 << 16;
constexpr Index kHugeWeights = 1 << 18;
constexpr Index kTileRows = 6;

Index whole_lines(Index floats) { return (floats + kLine - 1) / kLine * kLine; }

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

// Each row, longest first, goes to the lane that has the fewest steps so far.
std::vector<std::vector<Row>> deal_rows(const Problem& problem, int lanes) {
  std::vector<Row> sorted(problem.rows);
  for (Index i = 0; i < problem.rows; ++i) {
    sorted[i] = {i, problem.row_splits[i], problem.row_splits[i + 1] - problem.row_splits[i]};
  }
  std::sort(sorted.begin(), sorted.end(), [](const Row& a, const Row& b) {
    return a.length != b.length ? a.length > b.length : a.index < b.index;
  });
  using Load = std::pair<Index, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<Load>> lightest;
  for (int lane = 0; lane < lanes; ++lane) lightest.push({0, lane});
  std::vector<std::vector<Row>> dealt(lanes);
  for (const Row& row : sorted) {
    const auto [load, lane] = lightest.top();
    lightest.pop();
    dealt[lane].push_back(row);
    lightest.push({load + row.length, lane});
  }
  return dealt;
}

}  // namespace

Plan::Plan(const Problem& problem) : layout(make_layout(problem)), lane_splits{0} {
  choose_lanes(problem);
  rows.reserve(problem.rows);
  for (const std::vector<Row>& lane : deal_rows(problem, lanes)) {
    const Index first = rows.size(), count = lane.size();
    const Index pieces = (count + kGroupRows - 1) / kGroupRows;
    rows.insert(rows.end(), lane.begin(), lane.end());
    for (Index piece = 0; piece < pieces; ++piece) {
      const Index begin = count * piece / pieces, end = count * (piece + 1) / pieces;
      add_group(problem, first + begin, end - begin);
    }
    lane_splits.push_back(groups.size());
  }
  history_size = direction_history * problem.directions;
}

void Plan::choose_lanes(const Problem& problem) {
  const Index steps = problem.row_splits[problem.rows];
  const double work = 1.0 * steps * problem.directions * (problem.features + problem.units + kLine) *
                      layout.gate_stride;
  threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, problem.threads));

  Index longest = 1;
  for (Index i = 0; i < problem.rows; ++i) {
    longest = std::max(longest, problem.row_splits[i + 1] - problem.row_splits[i]);
  }
  const Index weights = problem.units * layout.columns;
  const Index rows_per_lane =
      weights >= kHugeWeights ? kGroupRows : weights >= kWideWeights ? kTileRows / 2 : 1;
  const Index live_rows = (steps + longest - 1) / longest;  // at an average step
  const int wanted = threads % problem.directions == 0 ? threads / problem.directions : threads;
  lanes = static_cast<int>(std::clamp<Index>(live_rows / rows_per_lane, 1, wanted));
}

void Plan::add_group(const Problem& problem, Index first_row, Index count) {
  const Row* group = &rows[first_row];
  const Index first_chunk = chunks.size();
  const Index least_steps = problem.keep == Keep::kCheckpoints ? kCheckpointSteps : 1;
  Index live = count;
  for (Index step = 0; step < group[0].length;) {
    Chunk chunk{step, 0, 0, direction_history};
    while (group[live - 1].length <= step) --live;
    const Index checkpoint = state_count(problem.cell) * live * layout.state_stride;
    while (step < group[0].length && (chunk.records < kChunkRecords || chunk.steps < least_steps)) {
      while (group[live - 1].length <= step) --live;
      chunk.records += live;
      ++chunk.steps;
      ++step;
    }
    if (problem.keep == Keep::kEverything) direction_history += chunk.records * layout.record_stride;
    if (problem.keep == Keep::kCheckpoints) direction_history += checkpoint;
    most_records = std::max(most_records, chunk.records);
    chunks.push_back(chunk);
  }
  most_rows = std::max(most_rows, count);
  groups.push_back({first_row, count, first_chunk, static_cast<Index>(chunks.size()) - first_chunk});
}

}  // namespace varseq
