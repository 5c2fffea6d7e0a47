// A growing array of plain records.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <type_traits>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace conformal {

// Unlike std::vector it lets a loop write past its size without a check or a zero fill, and it grows by realloc,
// which moves large blocks without copying them.
template <class T>
class Buffer {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Buffer() = default;

  // For a result that will not grow. Faulting in small pages would take as long as the search that fills them.
  explicit Buffer(size_t capacity) {
    reallocate(std::max<size_t>(capacity, 1));
#ifdef __linux__
    constexpr size_t kHugePage = 1 << 21;
    const size_t bytes = capacity * sizeof(T), skipped = -reinterpret_cast<uintptr_t>(data_) % kHugePage;
    if (bytes >= skipped + kHugePage) madvise(reinterpret_cast<char*>(data_) + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
  }

  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~Buffer() { std::free(data_); }

  // Room for `count` records after the last one. `set_size` then keeps those that were written.
  T* spare(size_t count) {
    if (size_ + count > capacity_) [[unlikely]] {
      reallocate(std::max(size_ + count, capacity_ + capacity_ / 2));
    }
    return data_ + size_;
  }
  void set_size(size_t size) { size_ = size; }
  void push_back(T record) {
    *spare(1) = record;
    ++size_;
  }
  void clear() { size_ = 0; }

  size_t size() const { return size_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](size_t index) const { return data_[index]; }

 private:
  void reallocate(size_t capacity) {
    void* moved = std::realloc(data_, capacity * sizeof(T));
    if (!moved) throw std::bad_alloc();
    data_ = static_cast<T*>(moved);
    capacity_ = capacity;
  }

  T* data_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace conformal
