// The schedule of a built-in cell, and the layout of its records.
#pragma once

#include "schedule.h"

namespace varseq {

struct Plan : Schedule {
  explicit Plan(const Problem& problem);

  Layout layout;
};

}  // namespace varseq
