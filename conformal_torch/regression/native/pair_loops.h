// `Kernels::sift_pairs`. kernels.h includes this after kernel_loops.h, for the instruction sets that multiply a pair of
// 16-bit integers in the time of one float.

CONFORMAL_KERNEL void sift_pair_block(const float* points, int32_t first, int64_t words, const float* queries,
                                      Shortlist* lists, Lookahead ahead) {
  Integers left[kRows], right[kRows];
  CONFORMAL_UNROLL_ROWS
  for (int row = 0; row < kRows; ++row) left[row] = right[row] = Integers{};
  for (int64_t word = 1; word < words; ++word) {
    const float* const at = points + (1 + word) * kTile;
    const Integers left_points = load<Integers>(at), right_points = load<Integers>(at + kFloats);
    ahead.fetch(word);
    CONFORMAL_UNROLL_ROWS
    for (int row = 0; row < kRows; ++row) {
      const Integers query = Integers{} + load<int32_t>(queries + word * kGroup + row);
      left[row] = plus_pair_products(left[row], query, left_points);
      right[row] = plus_pair_products(right[row], query, right_points);
    }
  }
  CONFORMAL_UNROLL_ROWS
  for (int row = 0; row < kRows; ++row) {
    const Floats left_sums = __builtin_convertvector(left[row], Floats) * load<Floats>(points + kTile);
    const Floats right_sums = __builtin_convertvector(right[row], Floats) * load<Floats>(points + kTile + kFloats);
    shortlist(minus_product(load<Floats>(points), queries[row], left_sums),
              minus_product(load<Floats>(points + kFloats), queries[row], right_sums), first, lists[row]);
  }
}

CONFORMAL_KERNEL void sift_pairs(const float* tiles, int64_t count, int32_t first, int64_t words, const float* group,
                                 Shortlist* lists, Lookahead ahead) {
  for (int64_t tile = 0; tile < count; ++tile, tiles += (1 + words) * kTile, first += kTile) {
    for (int row = 0; row < kGroup; row += kRows) {
      for (int lane = 0; lane < kTile; lane += 2 * kFloats) {
        sift_pair_block(tiles + lane, first + lane, words, group + row, lists + row, ahead);
      }
    }
    ahead.start += words * ahead.step;
  }
}
