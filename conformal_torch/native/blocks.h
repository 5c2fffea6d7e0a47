// Memory for results of unknown total size, in blocks that never move and go to Python without a copy.
#pragma once

#include <vector>

#include "buffer.h"

namespace conformal {

template <class T>
class Blocks {
 public:
  std::vector<Buffer<T>> all;

  // Room for `count` records at the end of the last block. `keep` then says how many were written.
  T* spare(size_t count) {
    if (all.empty() || all.back().size() + count > capacity_) {
      capacity_ = std::max(count, std::clamp(4 * capacity_, kSmallest, kLargest));
      all.emplace_back(capacity_);
    }
    return all.back().end();
  }

  void keep(size_t count) { all.back().set_size(all.back().size() + count); }

 private:
  static constexpr size_t kSmallest = (1 << 16) / sizeof(T), kLargest = (1 << 26) / sizeof(T);

  size_t capacity_ = 0;
};

}  // namespace conformal
