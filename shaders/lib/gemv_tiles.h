// A GEMV of several rows, on the matrix units. The weights go straight into registers.
//
// A product depends on the order of neither K nor the columns. So at each step a lane takes a block
// of weights that it can load in whole lines, whichever way they lie, and x is read to match.
#pragma once

#include "lib/gemv.h"
#include "lib/tile.h"

namespace strips {

// A simdgroup takes this much of K at a step.
CONSTANT int STEP = 64;

// Eight of K by a quarter of the strip's columns.
template <int STRIP>
struct Block {
  float element[8][STRIP / 4];
};

// Which eighth of the step, and which quarter of the strip, a lane's block is.
METAL_FUNC uint block_row(uint tid) { return uint(lane_row(tid % LANES)); }
METAL_FUNC uint block_column(uint tid) { return uint(lane_column(tid % LANES)) / 2; }

// Adds the step that starts at `k`. Only the first ROWS rows of `sums` mean anything.
template <typename T, int ROWS, int HEIGHT, int STRIP, typename X>
METAL_FUNC void multiply(thread Tile<HEIGHT, STRIP>& sums, X x, thread const Block<STRIP>& weights,
                         int k, uint tid) {
  uint lane = tid % LANES;
  Pack<float, 8> xs[2];
  REPEAT(i, 2) x.load(xs[i], min(lane_row(lane), ROWS - 1), k + 8 * (lane_column(lane) + i));
  REPEAT(part, STEP / FRAGMENT) {
    Tile<HEIGHT, FRAGMENT> rows = {};
    REPEAT(slot, 4)
      rows.element[element_at(rows, 0, slot)] = xs[slot % 2].element[2 * part + slot / 2];
    TileA<T, HEIGHT, FRAGMENT> a;
    to_a(a, rows);
    REPEAT(n, STRIP / FRAGMENT) {
      Tile<FRAGMENT, FRAGMENT> own;
      EACH(e, own) {
        own.element[e] = weights.element[2 * part + row_slot(own, e)][4 * n + column_slot(own, e)];
      }
      FragmentB<T> b;
      to_b(b, own.element, lane);
      mma(sums.element + fragment_start(sums, 0, n), a.part[0][0], b);
    }
  }
}

// Each simdgroup is a layer.
template <int ROWS, int HEIGHT, int STRIP>
METAL_FUNC void share_tile(threadgroup float* layers, thread const Tile<HEIGHT, STRIP>& sums,
                           uint tid) {
  uint row = block_row(tid);
  if (row >= uint(ROWS)) return;
  threadgroup float* own =
      layers + (tid / LANES * ROWS + row) * STRIP + block_column(tid) * (STRIP / 4);
  REPEAT(slot, STRIP / 4) own[slot] = sums.element[element_at(sums, 0, slot)];
}

}  // namespace strips
