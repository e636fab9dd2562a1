// Chains the segments' maps of segments.h: each turn's B becomes M S + B, where S is the result of the
// turn before. A threadgroup owns a few value channels of a head, and a thread one key channel.
//
// Constants: KEYS (the key width, rounded up to whole fragments), COLUMNS, THREADS.
#include "lib/pack.h"

[[kernel, max_total_threads_per_threadgroup(BOUND(THREADS))]] void join_segments(
    device float* summaries,
    device const float* maps,
    constant int& key_width,
    constant int& value_width,
    constant int& turns,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Pack<float, COLUMNS> state[THREADS];
  uint strips = uint(ceil_div(value_width, COLUMNS));
  long head = long((first_group + group) / strips);
  int first = int((first_group + group) % strips) * COLUMNS;
  bool has_row = int(tid) < key_width;
  for (int turn = 0; turn < turns; ++turn) {
    long row = (head * turns + turn) * key_width + long(tid);
    device float* own = summaries + row * value_width + first;
    Pack<float, COLUMNS> sums;
    EACH(c, sums) sums.element[c] = has_row && first + c < value_width ? own[c] : 0.0f;
    if (turn > 0 && has_row) {
      for (int key = 0; key < KEYS; key += 16) {
        Pack<float, 16> factors;
        load_pack(factors, maps + row * KEYS + key);
        EACH(k, factors) {
          Pack<float, COLUMNS> before = state[key + k];
          EACH(c, sums) sums.element[c] = fma(factors.element[k], before.element[c], sums.element[c]);
        }
      }
      EACH(c, sums) if (first + c < value_width) own[c] = sums.element[c];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    state[tid] = sums;
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
