// The few operations that the kernels need of GCC's vector extensions, as loops, for compilers that lack those.
#pragma once

#include <functional>

namespace conformal {

// Each lane is rounded as a lone number is, so the results have the same bits as those of the extensions.
template <class Number, int kLanes>
struct PlainVector {
  Number lanes[kLanes];

  Number& operator[](int lane) { return lanes[lane]; }
  Number operator[](int lane) const { return lanes[lane]; }

  PlainVector& operator+=(PlainVector other) { return *this = each(*this, other, std::plus()); }
  friend PlainVector operator+(PlainVector a, Number b) { return each(a, filled(b), std::plus()); }
  friend PlainVector operator-(PlainVector a, PlainVector b) { return each(a, b, std::minus()); }
  friend PlainVector operator*(Number a, PlainVector b) { return each(filled(a), b, std::multiplies()); }
  friend PlainVector operator/(PlainVector a, Number b) { return each(a, filled(b), std::divides()); }

 private:
  static PlainVector filled(Number value) {
    PlainVector all;
    for (Number& lane : all.lanes) lane = value;
    return all;
  }

  template <class Operation>
  static PlainVector each(PlainVector a, PlainVector b, Operation operation) {
    for (int lane = 0; lane < kLanes; ++lane) a[lane] = operation(a[lane], b[lane]);
    return a;
  }
};

}  // namespace conformal
