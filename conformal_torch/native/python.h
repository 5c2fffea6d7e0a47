// What every binding file needs: array types, and running without the GIL while still hearing Ctrl-C.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "parallel.h"

namespace conformal {

namespace nb = nanobind;

template <class T, size_t Dimensions>
using In = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class T, size_t Dimensions>
using Out = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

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
