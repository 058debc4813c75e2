// Who computes which rows, in what order, and where each step's record lies.
#pragma once

#include <vector>

#include "kernel.h"

namespace varseq {

// A batch, and the sizes of the cell that runs on it.
struct Demand {
  Index rows;
  const Index* row_splits;
  Keep keep;
  int threads, directions;
  double work;              // multiply-adds in one step of one row
  Index recurrent_weights;  // those that each step reads
  Index state_floats, record_floats;
  Index group_rows, chunk_records;  // the most that stay in cache
  bool rounded = false;             // whether the products are in bfloat16
};

// Rows are dealt to lanes, one thread each per direction. A lane runs its rows in groups, longest
// first, and a group's steps in chunks. Both directions follow the same schedule.
struct Schedule {
  explicit Schedule(const Demand& demand);

  std::vector<Row> rows;
  std::vector<Chunk> chunks;
  std::vector<Group> groups;
  std::vector<Index> lane_splits;  // Lane i owns groups[lane_splits[i]] up to lane i + 1's first.
  int lanes = 1;
  int threads = 1;              // In all. Those that have no lane share the products of one that has.
  Index most_rows = 0;          // in a group
  Index most_records = 0;       // in a chunk
  Index direction_history = 0;  // floats
  Index history_size = 0;       // floats, all directions

 private:
  void choose_lanes(const Demand& demand);
  void add_group(const Demand& demand, Index first_row, Index count);
};

}  // namespace varseq
