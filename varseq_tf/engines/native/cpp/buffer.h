// Aligned, uninitialised memory. Large blocks are reused, because faulting in fresh pages at every
// step costs as much as the arithmetic on them.
#pragma once

#include <cstddef>

#include "rnn.h"

namespace varseq {

class Buffer {
 public:
  explicit Buffer(Index floats);  // Throws std::bad_alloc.
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&&) = delete;
  ~Buffer();

  float* data() const { return data_; }

 private:
  float* data_ = nullptr;
  std::size_t mapped_bytes_ = 0;  // 0 for a block from the heap
};

}  // namespace varseq
