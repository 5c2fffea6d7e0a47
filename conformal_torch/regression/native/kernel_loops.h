// The bodies of `Kernels`. kernels.h includes this file once for each instruction set, inside its namespace, because a
// template cannot take the instructions to compile for as a parameter.

constexpr int kFloats = sizeof(Floats) / sizeof(float);
constexpr int kDoubles = sizeof(Doubles) / sizeof(double);

template <class Vector, class Number>
CONFORMAL_KERNEL Vector load(const Number* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector, class Number>
CONFORMAL_KERNEL void store(Number* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Appends the points of two vectors that are within the list's limit.
CONFORMAL_KERNEL void shortlist(Floats left, Floats right, int32_t first, Shortlist& list) {
  uint32_t within = at_most(left, list.limit) | at_most(right, list.limit) << kFloats;
  if (!within) return;
  float values[2 * kFloats];
  store(values, left), store(values + kFloats, right);
  int64_t size = list.size;
  for (; within; within &= within - 1, ++size) {
    const int lane = std::countr_zero(within);
    list.value[size] = values[lane], list.index[size] = first + lane;
  }
  list.size = size;
}

// kRows queries against two vectors of points: as many sums as the registers hold.
CONFORMAL_KERNEL void sift_block(const float* points, int32_t first, int64_t features, const float* queries,
                                 Shortlist* lists, Lookahead ahead) {
  Floats left[kRows], right[kRows];
  CONFORMAL_UNROLL_ROWS
  for (int row = 0; row < kRows; ++row) left[row] = load<Floats>(points), right[row] = load<Floats>(points + kFloats);
  for (int64_t feature = 0; feature < features; ++feature, queries += kGroup) {
    points += kTile;
    ahead.fetch(feature);
    const Floats left_points = load<Floats>(points), right_points = load<Floats>(points + kFloats);
    CONFORMAL_UNROLL_ROWS
    for (int row = 0; row < kRows; ++row) {
      left[row] = minus_product(left[row], queries[row], left_points);
      right[row] = minus_product(right[row], queries[row], right_points);
    }
  }
  CONFORMAL_UNROLL_ROWS
  for (int row = 0; row < kRows; ++row) shortlist(left[row], right[row], first, lists[row]);
}

CONFORMAL_KERNEL void sift(const float* tiles, int64_t count, int32_t first, int64_t features, const float* group,
                           Shortlist* lists, Lookahead ahead) {
  for (int64_t tile = 0; tile < count; ++tile, tiles += (1 + features) * kTile, first += kTile) {
    for (int row = 0; row < kGroup; row += kRows) {
      for (int lane = 0; lane < kTile; lane += 2 * kFloats) {
        sift_block(tiles + lane, first + lane, features, group + row, lists + row, ahead);
      }
    }
    ahead.start += features * ahead.step;
  }
}

// Bisects on the value: counting has no branch to mispredict, unlike quickselect.
CONFORMAL_KERNEL Bracket bracket(Shortlist& list, int64_t k, float tolerance) {
  const float *const begin = list.value, *const end = begin + list.size;
  std::fill_n(list.value + list.size, kFloats, std::numeric_limits<float>::quiet_NaN());  // Fails every comparison.
  Floats lows = Floats{} + kInfinity, highs = Floats{} + -kInfinity;
  for (const float* at = begin; at < end; at += kFloats) {
    const Floats values = load<Floats>(at);
#if defined(CONFORMAL_VECTOR_EXTENSIONS)
    lows = values < lows ? values : lows, highs = values > highs ? values : highs;
#else
    for (int lane = 0; lane < kFloats; ++lane) {
      lows[lane] = std::min(lows[lane], values[lane]), highs[lane] = std::max(highs[lane], values[lane]);
    }
#endif
  }
  float low = kInfinity, high = -kInfinity;
  for (int lane = 0; lane < kFloats; ++lane) low = std::min(low, lows[lane]), high = std::max(high, highs[lane]);
  Bracket found{-kInfinity, high};
  while (found.high - low > tolerance) {
    const float middle = low + (found.high - low) / 2;
    if (middle <= low || middle >= found.high) break;
    int64_t count = 0;
    for (const float* at = begin; at < end; at += kFloats) count += std::popcount(at_most(load<Floats>(at), middle));
    if (count == k) return {middle, middle};
    if (count > k) {
      found.high = middle;
    } else {
      found.low = low = middle;
    }
  }
  return found;
}

// A vector of a row's columns. Lanes beyond the row hold the next row's numbers, whose results nobody reads.
CONFORMAL_KERNEL Doubles load_columns(Matrix rows, int32_t row, int64_t column) {
  const double* from = rows[row] + column;
  const int64_t left = rows[rows.rows] - from;
  if (left >= kDoubles) [[likely]]
    return load<Doubles>(from);
  double last[kDoubles] = {};
  std::copy_n(from, left, last);
  return load<Doubles>(last);
}

CONFORMAL_KERNEL void covariance(Matrix rows, const int32_t* chosen, int64_t k, std::vector<double>& scratch,
                                 double* out) {
  constexpr int64_t kBatch = 64, kHeight = 4;  // A batch of centred rows stays in the first-level cache.
  const int64_t m = rows.columns, width = (m + 7) / 8 * 8;
  scratch.resize((1 + kBatch + width) * width + 8);
  double* const mean = scratch.data() + (-reinterpret_cast<uintptr_t>(scratch.data()) % 64) / sizeof(double);
  double *const centred = mean + width, *const sums = centred + kBatch * width;
  std::fill_n(sums, width * width, 0.0);
  for (int64_t column = 0; column < m; column += kDoubles) {
    Doubles sum{};
    for (int64_t at = 0; at < k; ++at) sum += load_columns(rows, chosen[at], column);
    store(mean + column, sum / static_cast<double>(k));
  }
  for (int64_t start = 0; start < k; start += kBatch) {
    const int64_t size = std::min(kBatch, k - start);
    for (int64_t column = 0; column < m; column += kDoubles) {
      const Doubles centre = load<Doubles>(mean + column);
      for (int64_t at = 0; at < size; ++at) {
        store(centred + at * width + column, load_columns(rows, chosen[start + at], column) - centre);
      }
    }
    for (int64_t top = 0; top < m; top += kHeight) {
      for (int64_t column = 0; column < std::min(m, top + kHeight); column += kDoubles) {
        double* const block = sums + top * width + column;
        Doubles sum[kHeight];
        for (int row = 0; row < kHeight; ++row) sum[row] = load<Doubles>(block + row * width);
        for (const double* at = centred; at < centred + size * width; at += width) {
          const Doubles values = load<Doubles>(at + column);
          for (int row = 0; row < kHeight; ++row) sum[row] += at[top + row] * values;
        }
        for (int row = 0; row < kHeight; ++row) store(block + row * width, sum[row]);
      }
    }
  }
  const double divisor = std::max<int64_t>(k - 1, 1);
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t column = 0; column <= row; ++column) out[row * m + column] = sums[row * width + column] / divisor;
  }
}

constexpr Kernels kKernels{kName, sift, nullptr, bracket, covariance};
