// Brings a head's chunks to a scan, one after another, forward or in reverse.
#pragma once

#include "recurrence/state.h"

namespace recurrence {

// For each chunk, threadgroup memory gets OPERANDS matrices of [16, K], the common rows of the
// workspace, and one of its own matrices, if it has any. The simdgroup's tile of values goes to
// registers.
//
// PACKED says that there may be padding, and PAIRED that the value width is even. OVERLAP asks for
// double buffering, which is used if two stages fit.
template <typename Layout, int OPERANDS, int THREADS, bool PACKED, bool PAIRED, bool OVERLAP>
struct ChunkLoader {
  using T = typename Layout::T;
  CONSTANT int KEYS = Layout::KEY_TILES * FRAGMENT;
  CONSTANT int THREADGROUP_BYTES = 32768;

  using SharedOperand = SharedTile<T, CHUNK, KEYS, Layout::PER_CHANNEL && KEYS % 64 == 0>;
  using SharedWorkspace = SharedTile<float, Layout::COMMON_ROWS, CHUNK>;
  using SharedMatrix = SharedTile<float, CHUNK, CHUNK>;

  // Wide float32 operands do not fit together, so they are loaded in turn into one tile.
  CONSTANT bool ONE_AT_A_TIME = OPERANDS * sizeof(SharedOperand) + sizeof(SharedWorkspace) +
                                    sizeof(SharedMatrix) > THREADGROUP_BYTES;

  struct Stage {
    SharedOperand operands[ONE_AT_A_TIME ? 1 : OPERANDS];
    SharedWorkspace workspace;
    SharedMatrix matrix;
  };

  CONSTANT int STAGES = OVERLAP && !ONE_AT_A_TIME && 2 * sizeof(Stage) <= THREADGROUP_BYTES ? 2 : 1;

  // These start at the chunk that is being copied, or will be copied next.
  typename Layout::Keys operands[3];
  Matrix<const T, false> values;
  Matrix<const float, true> workspace;
  int matrix_row;
  // 1 or -1, and the number of chunks that are left in that direction.
  int direction;
  int remaining;

  METAL_FUNC void skip(int chunks) {
    REPEAT(p, OPERANDS) operands[p] = window(operands[p], chunks * CHUNK, 0);
    values = window(values, chunks * CHUNK, 0);
    workspace.data += long(chunks) * (Layout::ROWS * CHUNK);
  }

  // Past the end this stays on the last chunk. Copying it again needs no branch, so the compiler
  // can schedule the copies between the products.
  METAL_FUNC void next() {
    --remaining;
    skip(remaining > 0 ? direction : 0);
  }

  // Starts to copy a chunk, and returns its values.
  METAL_FUNC RawTile<T> start_copy(threadgroup Stage& to, uint tid) {
    REPEAT(p, ONE_AT_A_TIME ? 0 : OPERANDS) stage<THREADS>(to.operands[p], operands[p], tid);
    stage<THREADS>(to.workspace, workspace, tid);
    if (Layout::DELTA) stage<THREADS>(to.matrix, window(workspace, matrix_row, 0), tid);
    RawTile<T> raw = load_values<PAIRED>(values, tid % LANES);
    if (STAGES == 2) next();
    return raw;
  }

  // Padding may hold NaN, which a scale of zero would not remove.
  METAL_FUNC static void zero_padding(threadgroup Stage& staged, uint tid) {
    if (!PACKED || Layout::PER_CHANNEL) return;
    if (*at(staged.workspace, VALID_COUNT, 0) == float(CHUNK)) return;
    int row = tid % CHUNK;
    if (*at(staged.workspace, VALID, row) == 0.0f) {
      for (int column = tid / CHUNK; column < KEYS; column += THREADS / CHUNK) {
        REPEAT(p, ONE_AT_A_TIME ? 1 : OPERANDS) *at(staged.operands[p], row, column) = T(0.0f);
      }
    }
    // Needed: other threads read the rows that were cleared.
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // With two stages, starts to copy the chunk of a later step. Its values arrive in `pending`.
  METAL_FUNC void load_ahead(thread RawTile<T>& pending, threadgroup Stage* stages, uint step,
                             uint tid) {
    if (STAGES == 2) pending = start_copy(stages[step % STAGES], tid);
  }

  // Makes a step's chunk readable in `stages[step % STAGES]`, and puts its values in `tile`.
  METAL_FUNC void await_chunk(thread ChunkTile& tile, thread RawTile<T>& pending,
                              threadgroup Stage* stages, uint step, uint tid) {
    if (STAGES == 1 && step > 0) {
      next();
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    if (STAGES == 1) pending = start_copy(stages[0], tid);
    await_staged();
    if (!ONE_AT_A_TIME) zero_padding(stages[step % STAGES], tid);
    unpack(tile.element, pending);
  }

  // One of the current chunk's operands, which stays readable until the next call.
  METAL_FUNC threadgroup SharedOperand& operand(threadgroup Stage& staged, int index, uint tid) {
    if (!ONE_AT_A_TIME) return staged.operands[index];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    stage<THREADS>(staged.operands[0], operands[index], tid);
    await_staged();
    zero_padding(staged, tid);
    return staged.operands[0];
  }
};

// Prefetches into the cache the chunks that a ChunkLoader is about to reach. It has no effect where
// `prefetch` does nothing, as on Apple's GPUs.
template <typename Layout, int OPERANDS, int THREADS>
struct ChunkPrefetcher {
  CONSTANT int CHUNKS_AHEAD = 3;
  CONSTANT int LINE_BYTES = 128;
  CONSTANT int LINE_ELEMENTS = LINE_BYTES / sizeof(typename Layout::T);

  // A chunk's cache lines are divided among the threads in this order: the operands', one for each
  // token's values, the workspace's common rows, and its matrix. Two rows of the workspace make a
  // line, and either part may start in the middle of one.
  CONSTANT int ROW_LINES = ceil_div(Layout::KEY_TILES * FRAGMENT, LINE_ELEMENTS);
  CONSTANT int OPERAND_LINES = OPERANDS * CHUNK * ROW_LINES;
  CONSTANT int COMMON_LINES = Layout::COMMON_ROWS / 2 + 1;
  CONSTANT int WORKSPACE_LINES = COMMON_LINES + (Layout::DELTA ? CHUNK / 2 + 1 : 0);
  CONSTANT int COUNT = ceil_div(OPERAND_LINES + CHUNK + WORKSPACE_LINES, THREADS);

  // The lines that this thread prefetches next, and the bytes from each to the next chunk's.
  device const char* line[COUNT];
  int step[COUNT];

  template <typename E, bool ALIGNED>
  METAL_FUNC void point(int n, Matrix<const E, ALIGNED> matrix, int row, int column, int rows) {
    line[n] = reinterpret_cast<device const char*>(window(matrix, row, column).data);
    step[n] = rows * matrix.stride * int(sizeof(E));
  }

  template <typename Loader>
  METAL_FUNC void start(Loader loader, uint tid) {
    loader.skip(CHUNKS_AHEAD * loader.direction);
    REPEAT(n, COUNT) {
      // Each line is first taken to be in the workspace, and is set again if it comes earlier.
      int index = n * THREADS + int(tid), in_workspace = index - OPERAND_LINES - CHUNK;
      int row = 2 * min(in_workspace, WORKSPACE_LINES - 1);
      if (in_workspace >= COMMON_LINES) row += loader.matrix_row - 2 * COMMON_LINES - 1;
      point(n, loader.workspace, row, 0, Layout::ROWS);
      if (in_workspace < 0) point(n, loader.values, index % CHUNK, 0, CHUNK);
      if (index < OPERAND_LINES) {
        // Indexing the operands by a variable would move the loader out of registers.
        typename Layout::Keys operand = loader.operands[0];
        REPEAT(p, OPERANDS) {
          long distance = loader.operands[p].data - loader.operands[0].data;
          operand.data += index / (CHUNK * ROW_LINES) == p ? distance : 0;
        }
        point(n, operand, index % CHUNK, index / CHUNK % ROW_LINES * LINE_ELEMENTS, CHUNK);
      }
      step[n] *= loader.direction;
    }
  }

  // A prefetch past the end of an array does no harm, and a branch would cost more than it saves.
  METAL_FUNC void next() {
    REPEAT(n, COUNT) {
      prefetch(line[n]);
      line[n] += step[n];
    }
  }
};

}  // namespace recurrence
