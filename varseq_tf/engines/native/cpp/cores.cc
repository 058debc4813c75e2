#include "cores.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

namespace varseq {
namespace {

using Words = std::vector<std::string>;
constexpr int kNoQuota = INT_MAX;

// Empty if the file cannot be read.
std::string read(const std::string& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "r"), close);
  std::string text;
  for (int letter; file && (letter = std::fgetc(file.get())) != EOF;) text += static_cast<char>(letter);
  return text;
}

// Without the empty parts.
Words split(const std::string& text, char separator) {
  Words parts;
  for (size_t start = 0, end; start < text.size(); start = end + 1) {
    end = std::min(text.find(separator, start), text.size());
    if (end > start) parts.push_back(text.substr(start, end - start));
  }
  return parts;
}

bool names_cpu(const std::string& controllers) { return ("," + controllers + ",").find(",cpu,") != std::string::npos; }

// mountinfo writes a space as \040, and a backslash as \134.
std::string unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at) {
    path.replace(at, 4, 1, static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return path;
}

// With no quota, version 1 has -1 and version 2 has "max".
int quota_in(const std::string& folder, bool is_version_2) {
  const std::string text = is_version_2 ? read(folder + "/cpu.max")
                                        : read(folder + "/cpu.cfs_quota_us") + " " + read(folder + "/cpu.cfs_period_us");
  char* rest;
  const long long quota = std::strtoll(text.c_str(), &rest, 10), period = std::strtoll(rest, nullptr, 10);
  return quota > 0 && period > 0 ? static_cast<int>(std::clamp<long long>(quota / period, 1, kNoQuota)) : kNoQuota;
}

// The folders that lead from the top of a mount down to the process's group. A container's mount often starts
// at that group. If the group is not in the mount, only the top can be read.
Words way_down(const std::string& groups, bool is_version_2, const Words& top) {
  for (const std::string& line : split(groups, '\n')) {  // number:controllers:path
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (is_version_2 ? !controllers.empty() : !names_cpu(controllers)) continue;
    const Words path = split(line.substr(second + 1), '/');
    const auto [in_top, below] = std::mismatch(top.begin(), top.end(), path.begin(), path.end());
    if (in_top == top.end() && std::find(below, path.end(), "..") == path.end()) return Words(below, path.end());
  }
  return {};
}

}  // namespace

int cpu_quota(const std::string& root) {
  const std::string groups = read(root + "/proc/self/cgroup");
  int least = kNoQuota;
  for (const std::string& line : split(read(root + "/proc/self/mountinfo"), '\n')) {
    // id parent device top folder options [tags] - type source controllers
    const Words fields = split(line, ' ');
    const auto dash = std::find(fields.begin(), fields.end(), "-");
    if (dash - fields.begin() < 6 || fields.end() - dash < 3) continue;
    const bool is_version_2 = dash[1] == "cgroup2";
    if (!is_version_2 && !(dash[1] == "cgroup" && names_cpu(fields.back()))) continue;
    std::string folder = root + unescaped(fields[4]);
    least = std::min(least, quota_in(folder, is_version_2));
    for (const std::string& name : way_down(groups, is_version_2, split(unescaped(fields[3]), '/'))) {
      folder += "/" + name;
      least = std::min(least, quota_in(folder, is_version_2));
    }
  }
  return least == kNoQuota ? 0 : least;
}

int usable_cores() {
  static const int quota = cpu_quota("");  // Once: every call of an op comes here.
  int cores = 0;
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
  if (!cores) cores = std::max(1u, std::thread::hardware_concurrency());
  return quota ? std::min(cores, quota) : cores;
}

}  // namespace varseq
