// Splits a long row into segments that are scanned at the same time.
//
// A segment maps its first state to its last as S' = M S + B. A first pass finds B by scanning from
// zero, and M by scanning from the identity with no values. `join_segments` chains those maps, and a
// second pass then scans each segment from its true state. The state's gradient goes the same way,
// from the last segment to the first. Segments are counted in turns, in the order of the scan. The
// first turn's state is known, so the first pass finishes that turn.
#pragma once

#include "recurrence/state.h"

namespace recurrence {

struct Segments {
  int count;
  // In each but the row's last. A multiple of GROUP_CHUNKS.
  int chunks;
};

CONSTANT int WHOLE_ROW = 0, FIRST_PASS = 1, SECOND_PASS = 2;

// What one simdgroup scans.
struct Job {
  Head head;
  int value_tile;
  int first_chunk;
  int chunks;
  int turn;
  bool is_last_turn;
  // Whether its tile is one of M.
  bool finds_map;
  // Whether its state is the true one, so that it writes results.
  bool is_final;
};

template <int PASS, int KEYS, int SIMDGROUPS>
METAL_FUNC Job job_at(Shape shape, Segments segments, bool reverse, uint group, uint simdgroup) {
  uint value_groups = ceil_div(shape.value_width, SIMDGROUPS * FRAGMENT);
  uint groups = value_groups + (PASS == FIRST_PASS ? ceil_div(KEYS, SIMDGROUPS * FRAGMENT) : 0);
  uint turns = PASS == WHOLE_ROW ? 1 : segments.count - 1;
  Head head = head_at(shape, group / groups / turns);
  int turn = int(group / groups % turns) + (PASS == SECOND_PASS ? 1 : 0);
  bool finds_map = PASS == FIRST_PASS && group % groups >= value_groups;
  int tile = int((group % groups - (finds_map ? value_groups : 0)) * SIMDGROUPS + simdgroup);
  if (PASS == WHOLE_ROW) return {head, tile, 0, chunk_count(head), 0, true, false, true};
  int first = (reverse ? segments.count - 1 - turn : turn) * segments.chunks;
  int chunks = min(segments.chunks, chunk_count(head) - first);
  bool is_final = PASS == SECOND_PASS || turn == 0;
  return {head, tile, first, chunks, turn, turn == segments.count - 1, finds_map, is_final};
}

// Stands for a turn's B, which is [K, V], or for its M, which is [K, KEYS], among those of all heads.
METAL_FUNC Head summary_of(Head head, Segments segments, int turn, int width) {
  head.index = head.index * (segments.count - 1) + turn;
  head.shape.value_width = width;
  return head;
}

// The first turn starts from `given`, so its B is already the second turn's state.
template <int PASS, bool PAIRED, int KEYS, typename E>
METAL_FUNC void start_state(thread Tile<FRAGMENT, KEYS>& state, Job job, Segments segments,
                            device const E* given, bool has_state, device const float* summaries,
                            uint lane) {
  if (job.finds_map) {
    EACH(e, state) {
      int channel = job.value_tile * FRAGMENT + 2 * lane_row(lane) + row_slot(state, e);
      state.element[e] = channel == column_of(state, e, lane) ? 1.0f : 0.0f;
    }
  } else if (job.turn == 0) {
    if (has_state) load_state<PAIRED>(state, given, job.head, job.value_tile, lane);
  } else if (PASS == SECOND_PASS) {
    Head before = summary_of(job.head, segments, job.turn - 1, job.head.shape.value_width);
    load_state<PAIRED>(state, summaries, before, job.value_tile, lane);
  }
}

template <bool PAIRED, int KEYS>
METAL_FUNC void store_summary(device float* summaries, device float* maps, Job job,
                              Segments segments, thread const Tile<FRAGMENT, KEYS>& state,
                              uint lane) {
  int width = job.finds_map ? KEYS : job.head.shape.value_width;
  store_state<PAIRED>(job.finds_map ? maps : summaries,
                      summary_of(job.head, segments, job.turn, width), job.value_tile, state, lane);
}

}  // namespace recurrence
