#include "schedule.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace varseq {
namespace {

constexpr Index kCheckpointSteps = 8;
// Fewer multiply-adds than this do not repay waking a thread.
constexpr double kWorkPerThread = 1 << 20;
constexpr Index kStepsToReadWeights = 4;  // Fetching the weights takes as long as this many steps of a row.
// A recurrent kernel of this many floats is worth splitting by columns when rows are few, and one
// that has outgrown the L2 cache whenever a lane could not fill a group.
constexpr Index kWideWeights = 1 << 16;
constexpr Index kHugeWeights = 1 << 18;
constexpr Index kTileRows = 6;

// Each row, longest first, goes to the lane that has the fewest steps so far.
std::vector<std::vector<Row>> deal_rows(const Demand& demand, int lanes) {
  std::vector<Row> sorted(demand.rows);
  for (Index i = 0; i < demand.rows; ++i) {
    sorted[i] = {i, demand.row_splits[i], demand.row_splits[i + 1] - demand.row_splits[i]};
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

Schedule::Schedule(const Demand& demand) : lane_splits{0} {
  choose_lanes(demand);
  rows.reserve(demand.rows);
  for (const std::vector<Row>& lane : deal_rows(demand, lanes)) {
    const Index first = rows.size(), count = lane.size();
    const Index pieces = (count + demand.group_rows - 1) / demand.group_rows;
    rows.insert(rows.end(), lane.begin(), lane.end());
    for (Index piece = 0; piece < pieces; ++piece) {
      const Index begin = count * piece / pieces, end = count * (piece + 1) / pieces;
      add_group(demand, first + begin, end - begin);
    }
    lane_splits.push_back(groups.size());
  }
  history_size = direction_history * demand.directions;
}

void Schedule::choose_lanes(const Demand& demand) {
  const Index steps = demand.row_splits[demand.rows];
  const double work = demand.work * (steps + kStepsToReadWeights) * demand.directions;
  threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, demand.threads));

  Index longest = 1;
  for (Index i = 0; i < demand.rows; ++i) {
    longest = std::max(longest, demand.row_splits[i + 1] - demand.row_splits[i]);
  }
  const Index weights = demand.recurrent_weights;
  // Sharing columns keeps each thread's weights in its cache, but passes the rows between the cores. That does
  // not repay where the weights are read only once, or are small enough in bfloat16.
  const bool shares_well = longest > 1 && !(demand.rounded && weights <= 4 * kHugeWeights);
  const Index rows_per_lane = weights >= kHugeWeights   ? (shares_well ? demand.group_rows : 2 * kTileRows)
                              : weights >= kWideWeights ? kTileRows / 2
                                                        : 1;
  const Index live_rows = (steps + longest - 1) / longest;  // at an average step
  const int wanted = threads % demand.directions == 0 ? threads / demand.directions : threads;
  lanes = static_cast<int>(std::clamp<Index>(live_rows / rows_per_lane, 1, wanted));
}

void Schedule::add_group(const Demand& demand, Index first_row, Index count) {
  const Row* group = &rows[first_row];
  const Index first_chunk = chunks.size();
  const Index least_steps = demand.keep == Keep::kCheckpoints ? kCheckpointSteps : 1;
  Index live = count;
  for (Index step = 0; step < group[0].length;) {
    Chunk chunk{step, 0, 0, direction_history};
    while (group[live - 1].length <= step) --live;
    const Index checkpoint = live * demand.state_floats;
    while (step < group[0].length && (chunk.records < demand.chunk_records || chunk.steps < least_steps)) {
      while (group[live - 1].length <= step) --live;
      chunk.records += live;
      ++chunk.steps;
      ++step;
    }
    if (demand.keep == Keep::kEverything) direction_history += chunk.records * demand.record_floats;
    if (demand.keep == Keep::kCheckpoints) direction_history += checkpoint;
    most_records = std::max(most_records, chunk.records);
    chunks.push_back(chunk);
  }
  most_rows = std::max(most_rows, count);
  groups.push_back({first_row, count, first_chunk, static_cast<Index>(chunks.size()) - first_chunk});
}

}  // namespace varseq
