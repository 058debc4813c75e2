// How many threads this process can keep busy.
#pragma once

#include <string>

namespace varseq {

// The whole cores, at least one, that the tightest CPU quota of the process's cgroups and their parents allows.
// 0 if there is none. `root` goes before each path: it is empty, or a folder of made-up files.
int cpu_quota(const std::string& root);

// The cores of the affinity mask, within that quota. Workers spin, so more of them would use the quota up.
int usable_cores();

}  // namespace varseq
