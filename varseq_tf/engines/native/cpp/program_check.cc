#include "program_check.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>

namespace varseq {
namespace {

constexpr Index kMostFloats = 1 << 26;  // So no product of two sizes overflows.
constexpr Index kMostRows = 1 << 12;

void require(bool condition, const char* expected) {
  if (!condition) throw std::invalid_argument(std::string("The cell's program is malformed: expected ") + expected + ".");
}

}  // namespace

CheckedProgram::CheckedProgram(const std::int32_t* words, Index count) : Program{}, next_(words), end_(words + count) {
  next("a version that this release knows. Upgrade varseq_tf", kProgramVersion, kProgramVersion);
  for (Index& floats : width) {
    floats = next("spaces of a usable size", kLine, kMostFloats);
    require(floats % kLine == 0, "spaces of whole lines");
  }
  state_width = next("states within their space", 0, width[kRow]);
  output_offset = next("an output within its space", 0, kMostFloats);
  output_width = next("an output within its space", 0, kMostFloats);
  require_room(kStep, output_offset, output_width);
  group_rows = next("groups of a usable size", 1, kMostRows);
  chunk_records = next("chunks of a usable size", 1, kMostRows);
  constants.resize(next("constants within their space", 0, std::min(width[kShared], count)));
  port_count = next("fewer ports", 0, count);
  Index sizes[kSections];
  for (Index& size : sizes) size = next("fewer instructions", 0, count);

  using Limits = std::numeric_limits<std::int32_t>;
  for (float& constant : constants) {
    const auto bits = static_cast<std::int32_t>(next("more words", Limits::min(), Limits::max()));
    std::memcpy(&constant, &bits, sizeof constant);
  }
  for (Index p = 0; p < port_count; ++p) ports_.push_back(read_port());
  for (int section = 0; section < kSections; ++section) {
    for (Index i = 0; i < sizes[section]; ++i) instructions_.push_back(read_instruction(section));
  }
  require(next_ == end_, "no words after the last instruction");
  ports = ports_.data();
  sections[0] = instructions_.data();
  for (int section = 0; section < kSections; ++section) sections[section + 1] = sections[section] + sizes[section];
}

Index CheckedProgram::next(const char* what, Index least, Index most) {
  require(next_ < end_, "more words");
  require(least <= *next_ && *next_ <= most, what);
  return *next_++;
}

void CheckedProgram::require_room(Index space, Index offset, Index floats) const {
  require(offset + whole_lines(floats) <= width[space], "each value to lie within its space");
}

Port CheckedProgram::read_port() {
  Port port;
  port.kind = static_cast<PortKind>(next("a known kind of port", 0, static_cast<Index>(PortKind::kMatrix)));
  port.width = next("a port of a usable size", 1, kMostFloats);
  port.columns = next("a port of a usable size", 1, kMostFloats);
  port.offset = next("a port within its space", 0, kMostFloats);
  port.gradient = next("a gradient within its space", -1, port.kind == PortKind::kRows ? -1 : kMostFloats);
  if (port.kind == PortKind::kMatrix) return port;
  const Space space = port.kind == PortKind::kVector ? kShared : port.kind == PortKind::kState ? kRow : kStep;
  require_room(space, port.offset, port.width);
  if (port.gradient >= 0) require_room(space == kShared ? kSums : space, port.gradient, port.width);
  return port;
}

View CheckedProgram::read_view() {
  return {next("a known space", 0, kSpaces - 1), next("a view within its space", 0, kMostFloats),
          next("a view within its space", 0, kMostFloats), next("a flag", 0, 1)};
}

Instruction CheckedProgram::read_instruction(int section) {
  Instruction in;
  in.code = static_cast<Code>(next("a known instruction", 0, static_cast<Index>(Code::kMatrixGradient)));
  in.lines = next("an instruction of a usable size", 1, kMostFloats);
  in.width = next("an instruction of a usable size", 1, kMostFloats / in.lines);
  in.option = next("a flag", 0, 1);
  in.matrix = next("a port that exists", 0, kMostFloats);
  in.to = read_view();
  for (View& view : in.from) view = read_view();

  const bool is_backward = section >= kFirstBackward, is_step = section % kFirstBackward == 1;
  require(in.to.space != kShared && !(is_backward && in.to.space == kRecord), "no write to what is only read");
  require(is_backward || in.code <= Code::kTransposedProduct, "gradients only in the backward pass");
  for (const View* view : {&in.to, &in.from[0], &in.from[1], &in.from[2]}) {
    require(is_step || view->space != kRow, "the rows' own values only within a step");
    const bool is_one = view == &in.to ? in.code == Code::kSum || in.code == Code::kMax : view->repeated;
    if (in.code < Code::kProduct) require_room(view->space, view->offset + (in.lines - 1) * view->stride, is_one ? 1 : in.width);
  }
  if (in.code >= Code::kProduct) check_product(in);
  return in;
}

void CheckedProgram::check_product(const Instruction& in) const {
  require(in.matrix < port_count && ports_[in.matrix].kind == PortKind::kMatrix, "a matrix in each product");
  const Port& port = ports_[in.matrix];
  const bool is_gradient = in.code == Code::kMatrixGradient, is_transposed = in.code == Code::kTransposedProduct;
  require(!is_gradient || port.gradient >= 0, "a gradient only of a matrix that wants one");
  const View &left = in.from[0], &other = is_gradient ? in.from[1] : in.to;
  require(left.space >= kRow && other.space >= kRow, "products on values that all the rows have at once");
  const Index depth = is_transposed ? port.columns : port.width, columns = is_transposed ? port.width : port.columns;
  require_room(left.space, left.offset, depth);
  require_room(other.space, other.offset, columns);
  const bool apart = left.space != other.space || left.offset + depth <= other.offset ||
                     other.offset + whole_lines(columns) <= left.offset;
  require(is_gradient || apart, "a product that leaves its own factor alone");
}

}  // namespace varseq
