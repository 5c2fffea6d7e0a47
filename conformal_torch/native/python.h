// What every binding file needs: array types, and running without the GIL while still hearing Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <numeric>
#include <span>

#include "buffer.h"
#include "parallel.h"

namespace conformal {

namespace nb = nanobind;

template <class T, size_t Dimensions>
using In = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class T, size_t Dimensions>
using Out = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<const T> span_of(const In<T, 1>& array) {
  return {array.data(), array.size()};
}

template <class T>
using Result = nb::ndarray<nb::numpy, T>;

// Hands a container's memory to NumPy without a copy, as an array of `T`.
template <class T, class Container>
Result<T> hand_over(Container&& container, std::initializer_list<size_t> shape) {
  auto* owned = new Container(std::move(container));
  nb::capsule owner(owned, [](void* pointer) noexcept { delete static_cast<Container*>(pointer); });
  return Result<T>(std::to_address(owned->begin()), shape, owner);
}

// A new array whose values the caller fills in.
template <class T>
Result<T> new_result(std::initializer_list<size_t> shape) {
  return hand_over<T>(Buffer<T>(std::reduce(shape.begin(), shape.end(), size_t{1}, std::multiplies())), shape);
}

// `share_rows` with the GIL released. Raises what a signal handler raises, such as KeyboardInterrupt.
inline void share_rows_without_gil(int64_t rows, int threads, const std::function<void(Worker&)>& work) {
  try {
    nb::gil_scoped_release released;
    const auto signalled = [] {
      nb::gil_scoped_acquire acquired;
      return PyErr_CheckSignals() != 0;
    };
    share_rows(rows, threads, signalled, work);
  } catch (const Interrupted&) {
    throw nb::python_error();
  }
}

}  // namespace conformal
