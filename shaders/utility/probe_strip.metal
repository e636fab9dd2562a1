// Tries one form of the product that GEMMs and attention use, before any op relies on it.
//
// Constants: T (a type), TRANSPOSED.
#include "lib/tile.h"

// product = a b, or a times b's transpose, for a of 16x32 and b of 32x32.
[[kernel, max_total_threads_per_threadgroup(BOUND(LANES))]] void probe_strip(
    device const T* a,
    device const T* b,
    device float* product,
    constant uint& first_group,
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup SharedTile<T, 32, 32> staged;
  stage<LANES>(staged, Matrix<const T, true>{b, 32, 32, 32}, lane);
  // Needed: each lane reads what others staged.
  await_staged();
  Tile<16, 32> values, sums = {};
  load(values, Matrix<const T, true>{a, 32, 16, 32}, lane);
  TileA<T, 16, 32> left;
  to_a(left, values);
  mma<TRANSPOSED>(sums, left, staged, 0, 0, lane);
  store(Matrix<float, true>{product, 32, 16, 32}, sums, lane);
}
