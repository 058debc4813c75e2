// What the parts of the stress test share.
#pragma once

#include <cmath>
#include <deque>
#include <vector>

using Arrays = std::deque<std::vector<float>>;

// Within `tolerance` of each array's largest number.
bool agree(const Arrays& a, const Arrays& b, float tolerance = 1e-4f);
bool check_layers(unsigned seed);
bool fuzz_programs(unsigned seed);
