// Finds each token's document from segment ids. A threadgroup owns a row, and a thread a stretch.
//
// Constants: THREADS.
#include "lib/common.h"
#include "lib/span.h"

// Of some tokens: the last start and first end of a run of ids, and where the real ones lie.
struct Marks {
  int last_start;
  int first_end;
  int first_token;
  int token_end;
};

[[kernel, max_total_threads_per_threadgroup(THREADS)]] void find_documents(
    device const int* segment_ids, device Span* documents, device Span* extents,
    constant int& length, constant uint& first_group, uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Marks by_simdgroup[THREADS / LANES];
  long row = first_group + group;
  device const int* ids = segment_ids + row * length;
  documents += row * length;
  int stretch = ceil_div(length, THREADS);
  int begin = min(int(tid) * stretch, length), end = min(begin + stretch, length);

  int last_start = 0, first_end = length, first_token = length, token_end = 0;
  for (int t = begin; t < end; ++t) {
    if (t > 0 && ids[t] != ids[t - 1]) {
      last_start = t;
      first_end = min(first_end, t);
    }
    if (ids[t] >= 0) {
      first_token = min(first_token, t);
      token_end = t + 1;
    }
  }
  uint lane = tid % LANES, simdgroup = tid / LANES;
  Marks marks = {simd_max(last_start), simd_min(first_end), simd_min(first_token),
                 simd_max(token_end)};
  if (lane == 0) by_simdgroup[simdgroup] = marks;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // The runs that reach into this stretch: first from other lanes, then from other simdgroups.
  int run_start = 0, run_end = length;
  UNROLL for (uint bit = 1; bit < LANES; bit *= 2) {
    int other_start = simd_shuffle_xor(last_start, ushort(bit));
    int other_end = simd_shuffle_xor(first_end, ushort(bit));
    if ((lane & bit) != 0) run_start = max(run_start, other_start);
    if ((lane & bit) == 0) run_end = min(run_end, other_end);
    last_start = max(last_start, other_start);
    first_end = min(first_end, other_end);
  }
  for (uint other = 0; other < THREADS / LANES; ++other) {
    if (other < simdgroup) run_start = max(run_start, by_simdgroup[other].last_start);
    if (other > simdgroup) run_end = min(run_end, by_simdgroup[other].first_end);
    first_token = min(first_token, by_simdgroup[other].first_token);
    token_end = max(token_end, by_simdgroup[other].token_end);
  }
  if (tid == 0) {
    extents[row].start = min(first_token, token_end);
    extents[row].end = token_end;
  }
  for (int t = begin; t < end; ++t) {
    if (t > 0 && ids[t] != ids[t - 1]) run_start = t;
    documents[t].start = ids[t] < 0 ? t : run_start;
  }
  for (int t = end - 1; t >= begin; --t) {
    documents[t].end = ids[t] < 0 ? t : run_end;
    if (t > 0 && ids[t] != ids[t - 1]) run_end = t;
  }
}
