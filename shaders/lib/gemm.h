// The GEMM main loop, which every dense op shares: one threadgroup's tile of C = A B.
//
// A is M x K and B is K x N. The loop walks K in slices of BK. For each slice, a loader per operand
// stages its part in threadgroup memory, and each simdgroup multiplies its fragments into a float
// accumulator. The kernel then applies its own epilogue to that accumulator, and stores it.
//
// A loader is any struct with these two methods. Every thread of the threadgroup calls them.
//
//   template <typename Shared> void load(threadgroup Shared& tile, uint tid) const
//     Starts to stage the current slice, with copy_line or with plain stores, and then calls
//     commit_copies exactly once. Whatever lies outside the operand must be staged as zero. The
//     pipelined loop asks for up to STAGES slices after its last one, and does not multiply them.
//   void next()
//     Moves on by BK along K.
#pragma once

#include "lib/tile.h"

namespace gemm {

struct Extent {
  int rows;
  int columns;
};

struct Position {
  int row;
  int column;
};

// A threadgroup computes BM x BN of C, and each of its simdgroups SIMD_M x SIMD_N of that. Operands
// are rounded to T as they are staged. STAGES slices are in threadgroup memory at a time. The
// shared tile of a TRANSPOSED operand holds its transpose: BK x BM for A, and BN x BK for B.
template <typename T, int BM_, int BN_, int BK_, int SIMD_M_, int SIMD_N_, int STAGES_,
          bool SWIZZLED, bool A_TRANSPOSED_, bool B_TRANSPOSED_>
struct Config {
  CONSTANT int BM = BM_;
  CONSTANT int BN = BN_;
  CONSTANT int BK = BK_;
  CONSTANT int SIMD_M = SIMD_M_;
  CONSTANT int SIMD_N = SIMD_N_;
  CONSTANT int STAGES = STAGES_;
  CONSTANT bool A_TRANSPOSED = A_TRANSPOSED_;
  CONSTANT bool B_TRANSPOSED = B_TRANSPOSED_;
  CONSTANT int SIMDS_ACROSS = BN_ / SIMD_N_;
  CONSTANT int THREADS = BM_ / SIMD_M_ * SIMDS_ACROSS * LANES;

  using Element = T;
  using SharedA = SharedTile<T, A_TRANSPOSED_ ? BK_ : BM_, A_TRANSPOSED_ ? BM_ : BK_, SWIZZLED>;
  using SharedB = SharedTile<T, B_TRANSPOSED_ ? BN_ : BK_, B_TRANSPOSED_ ? BK_ : BN_, SWIZZLED>;
  using Accumulator = Tile<SIMD_M_, SIMD_N_>;
};

// The threadgroup memory that a kernel declares for the main loop.
template <typename C>
struct Stages {
  typename C::SharedA a[C::STAGES];
  typename C::SharedB b[C::STAGES];
};

// Loads an operand from a Matrix. K runs down the matrix's rows if K_DOWN, and else along them.
template <typename C, bool K_DOWN, typename Source>
struct MatrixLoader {
  Source rest;

  template <typename Shared>
  METAL_FUNC void load(threadgroup Shared& tile, uint tid) const {
    // A pipelined loop gains more from having no branch.
    if (C::STAGES == 1 && rest.rows >= Shared::ROWS && rest.columns >= Shared::COLUMNS) {
      stage<C::THREADS, true>(tile, rest, tid);
    } else {
      stage<C::THREADS>(tile, rest, tid);
    }
  }

  METAL_FUNC void next() { rest = window(rest, K_DOWN ? C::BK : 0, K_DOWN ? 0 : C::BK); }
};

// Which tile a threadgroup computes.

// Numbers the tiles down bands of eight rows. Threadgroups that run together then read the same few
// rows of A and columns of B, and find them in the cache. The result is in tiles.
METAL_FUNC Position swizzled_tile(uint index, Extent tiles) {
  uint band = index / (8 * uint(tiles.columns)), within = index % (8 * uint(tiles.columns));
  uint height = min(8u, uint(tiles.rows) - 8 * band);
  return {int(8 * band + within % height), int(within / height)};
}

// A launch may cover a batch of products of one size, such as the slices of a split-K.
struct BatchTile {
  int batch;
  Position origin;
};

template <typename C>
METAL_FUNC BatchTile batch_tile(uint group, Extent c) {
  Extent tiles = {ceil_div(c.rows, C::BM), ceil_div(c.columns, C::BN)};
  uint count = uint(tiles.rows * tiles.columns);
  Position tile = swizzled_tile(group % count, tiles);
  return {int(group / count), {tile.row * C::BM, tile.column * C::BN}};
}

// Split-K: when C has too few tiles to fill the GPU, several threadgroups share each tile. Each
// sums an equal range of K, and gemm/split_k.metal adds their results up in a fixed order.
struct KRange {
  int start;
  int slices;
};

template <typename C>
METAL_FUNC KRange split_k(int k, int split, int splits) {
  int all = ceil_div(k, C::BK), each = ceil_div(all, splits), first = min(split * each, all);
  return {first * C::BK, min(each, all - first)};
}

// Where the accumulator lies in C, if the threadgroup's tile starts at `origin`.

template <typename C>
METAL_FUNC Position simd_origin(Position origin, uint tid) {
  uint simdgroup = tid / LANES;
  return {origin.row + int(simdgroup / C::SIMDS_ACROSS) * C::SIMD_M,
          origin.column + int(simdgroup % C::SIMDS_ACROSS) * C::SIMD_N};
}

// The position of accumulator.element[i].
template <typename C>
METAL_FUNC Position element_position(thread const typename C::Accumulator& accumulator, int i,
                                     Position origin, uint tid) {
  Position own = simd_origin<C>(origin, tid);
  return {own.row + row_of(accumulator, i, tid % LANES),
          own.column + column_of(accumulator, i, tid % LANES)};
}

template <typename C, typename T, bool ALIGNED>
METAL_FUNC Matrix<T, ALIGNED> simd_window(Matrix<T, ALIGNED> c, Position origin, uint tid) {
  Position own = simd_origin<C>(origin, tid);
  return window(c, own.row, own.column);
}

// The main loop.

// A simdgroup's operands for 16 of K.
template <typename C>
struct Fragments {
  using T = typename C::Element;
  CONSTANT int WIDTH = strip_width<T, T>(C::SIMD_N), STRIPS = C::SIMD_N / WIDTH;
  TileA<T, C::SIMD_M, FRAGMENT> a;
  StripB<T, WIDTH, C::B_TRANSPOSED> b[STRIPS];
};

template <typename C>
METAL_FUNC void load_fragments(thread Fragments<C>& fragments, threadgroup Stages<C>& stages,
                               uint slot, int k, uint tid) {
  Position own = simd_origin<C>({0, 0}, tid);
  uint lane = tid % LANES;
  if (C::A_TRANSPOSED) {
    load_transposed(fragments.a, stages.a[slot], k, own.row, lane);
  } else {
    load(fragments.a, stages.a[slot], own.row, k, lane);
  }
  REPEAT(n, Fragments<C>::STRIPS) {
    int column = own.column + n * Fragments<C>::WIDTH;
    load(fragments.b[n], stages.b[slot], C::B_TRANSPOSED ? column : k, C::B_TRANSPOSED ? k : column,
         lane);
  }
}

template <typename C>
METAL_FUNC void multiply_fragments(thread typename C::Accumulator& c,
                                   thread const Fragments<C>& fragments) {
  REPEAT(n, Fragments<C>::STRIPS)
    REPEAT(m, C::SIMD_M / FRAGMENT) {
      int first = fragment_start(c, m, n * (Fragments<C>::WIDTH / FRAGMENT));
      mma(c.element + first, fragments.a.part[m][0], fragments.b[n]);
    }
}

template <typename C, typename LoaderA, typename LoaderB>
METAL_FUNC void stage_slice(threadgroup Stages<C>& stages, uint slot, thread LoaderA& a,
                            thread LoaderB& b, uint tid) {
  a.load(stages.a[slot], tid);
  b.load(stages.b[slot], tid);
  a.next();
  b.next();
}

// Sets `c` to this simdgroup's part of A B, over `slices` slices of K. `inside` is how much of C
// lies at or after the tile's origin. Every thread must call this, and `stages` is free again after
// the next barrier.
template <typename C, typename LoaderA, typename LoaderB>
METAL_FUNC void main_loop(thread typename C::Accumulator& c, threadgroup Stages<C>& stages,
                          LoaderA a, LoaderB b, int slices, Extent inside, uint tid) {
  constexpr int DEEP = C::BK / FRAGMENT;
  fill(c, 0.0f);
  if (C::STAGES == 1) {
    // Copy, then multiply. A simdgroup that lies past an edge of C only helps to copy.
    Position own = simd_origin<C>({0, 0}, tid);
    bool multiplies = own.row < inside.rows && own.column < inside.columns;
    for (int slice = 0; slice < slices; ++slice) {
      if (slice > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
      stage_slice(stages, 0, a, b, tid);
      await_staged();
      if (multiplies) {
        REPEAT(k, DEEP) {
          Fragments<C> fragments;
          // Needed: it keeps the compiler from hoisting these loads, which would cost registers.
          if (k > 0) simdgroup_barrier(mem_flags::mem_none);
          load_fragments(fragments, stages, 0, k * FRAGMENT, tid);
          multiply_fragments(c, fragments);
        }
      }
    }
  } else {
    // A software pipeline. A stage is emptied into registers and refilled at once, so that every
    // stage is nearly always in flight. It stages past the last slice, because a branch would keep
    // the compiler from computing addresses ahead of the loop.
    REPEAT(slot, C::STAGES) stage_slice(stages, slot, a, b, tid);
    for (int slice = 0; slice < slices; ++slice) {
      uint slot = uint(slice) % C::STAGES;
      // Each of the later stages has committed twice: once for A, and once for B.
      await_staged<2 * (C::STAGES - 1)>();
      Fragments<C> fragments[DEEP];
      REPEAT(k, DEEP) load_fragments(fragments[k], stages, slot, k * FRAGMENT, tid);
      REPEAT(k, DEEP - 1) multiply_fragments(c, fragments[k]);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      stage_slice(stages, slot, a, b, tid);
      multiply_fragments(c, fragments[DEEP - 1]);
    }
    await_copies<0>();
  }
}

// The main loop over two matrices in device memory, each stored transposed if C says so. It
// computes the tile at `origin`, over one of the `splits` ranges of a split-K.
template <typename C, typename A, typename B>
METAL_FUNC void multiply(thread typename C::Accumulator& c, threadgroup Stages<C>& stages, A a, B b,
                         Position origin, int split, int splits, uint tid) {
  KRange k = split_k<C>(C::A_TRANSPOSED ? a.rows : a.columns, split, splits);
  a = C::A_TRANSPOSED ? window(a, k.start, origin.row) : window(a, origin.row, k.start);
  b = C::B_TRANSPOSED ? window(b, origin.column, k.start) : window(b, k.start, origin.column);
  Extent inside = {C::A_TRANSPOSED ? a.columns : a.rows, C::B_TRANSPOSED ? b.rows : b.columns};
  MatrixLoader<C, C::A_TRANSPOSED, A> a_loader = {a};
  MatrixLoader<C, !C::B_TRANSPOSED, B> b_loader = {b};
  main_loop(c, stages, a_loader, b_loader, k.slices, inside, tid);
}

}  // namespace gemm
