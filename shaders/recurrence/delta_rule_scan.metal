// The sequential part of the chunked delta rule: one kernel carries the state through a head's
// chunks, and the other carries its gradient back. delta_rule.h has the formulas. Every tile here
// is their transpose (see state.h). Products whose errors would build up in the state use Precise.
//
// Constants: T and State (the types of v and the initial state); KEY_TILES, PER_CHANNEL and ALIGNED
// (see chunk.h); PACKED, PAIRED and OVERLAP (see loader.h); SIMDGROUPS; SAVES (whether to save what
// delta_rule_gradients reads); DELTA; PASS (see segments.h).
#include "recurrence/delta_rule.h"
#include "recurrence/loader.h"
#include "recurrence/segments.h"

using namespace delta_rule;

CONSTANT int THREADS = SIMDGROUPS * LANES, KEYS = KEY_TILES * FRAGMENT;

// The loader's operands. With scalar gates, ←K and →K are both k, and differ only in their scales.
CONSTANT int Q_FROM_START = 0, K_FROM_START = 1, K_TO_END = PER_CHANNEL && DELTA ? 2 : 1;

// Only the delta rule feeds the state back into itself.
using Precise = conditional_t<DELTA, Wide<T>, T>;

// Whether the next chunk's loads start before the product with the inverse, or after it. Early
// loads have longer to arrive, but with padding NVIDIA's compiler then waits for them almost at
// once. With a gate per channel, or with no inverse, late loads also measure faster.
CONSTANT bool LOADS_EARLY = DELTA && !PACKED && !PER_CHANNEL;

// A branch inside a scan's loop is slow, so the first pass has a loop for each kind of job.
CONSTANT int LOOP_COPIES = PASS == FIRST_PASS ? 2 : 1;

using Layout = DeltaLayout<T, KEY_TILES, PER_CHANNEL, ALIGNED, DELTA>;
using Loader = ChunkLoader<Layout, K_TO_END + 1, THREADS, PACKED, PAIRED, OVERLAP>;
using Prefetcher = ChunkPrefetcher<Layout, K_TO_END + 1, THREADS>;
using Stage = Loader::Stage;
using StateTile = Tile<FRAGMENT, KEYS>;

METAL_FUNC Loader make_loader(Job job, device const T* q_from_start,
                              device const T* k_from_start, device const T* k_to_end,
                              device const float* workspaces, device const T* values,
                              bool reverse) {
  Head head = job.head;
  Loader loader = {
      {Layout::decayed_of(q_from_start, head),
       Layout::decayed_of(DELTA ? k_from_start : k_to_end, head),
       Layout::decayed_of(k_to_end, head)},
      window(tokens_of<false>(values, head, head.shape.value_width), 0, job.value_tile * FRAGMENT),
      Layout::workspace_of(workspaces, head, 0),
      Layout::matrix_row(reverse ? INVERSE_M : INVERSE_N),
      reverse ? -1 : 1,
      job.chunks};
  if (job.finds_map) loader.values.columns = 0;
  loader.skip(job.first_chunk + (reverse ? job.chunks - 1 : 0));
  return loader;
}

METAL_FUNC void load_ahead(thread Loader& loader, thread Prefetcher& prefetcher,
                           thread RawTile<T>& pending, threadgroup Stage* stages, uint step,
                           uint tid) {
  loader.load_ahead(pending, stages, step, tid);
  prefetcher.next();
}

[[kernel, max_total_threads_per_threadgroup(BOUND(THREADS))]] void delta_rule_scan(
    device const T* q_from_start,
    device const T* k_from_start,
    device const T* k_to_end,
    device const float* workspaces,
    device const T* v,
    device const State* initial_state,
    device const Span* extents,
    device T* out,
    device float* final_state,
    device T* saved_v_err,
    device T* saved_states,
    device float* summaries,
    device float* maps,
    constant Shape& shape,
    constant Segments& segments,
    constant bool& has_state,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Stage stages[Loader::STAGES];
  Job job = job_at<PASS, KEYS, SIMDGROUPS>(shape, segments, false, first_group + group, simdgroup);
  if (job.finds_map && job.turn == 0) return;
  Head head = job.head;
  int value_tile = job.value_tile;
  Loader loader = make_loader(job, q_from_start, k_from_start, k_to_end, workspaces, v, false);
  Matrix<T, false> out_rows = window(tokens_of<false>(out, head, shape.value_width),
                                     job.first_chunk * CHUNK, value_tile * FRAGMENT);

  StateTile state = {};
  start_state<PASS, PAIRED>(state, job, segments, initial_state, has_state, summaries, lane);
  // A row of only padding returns its state bit for bit, which adding zeros would not do.
  bool is_empty = PACKED && extents[head.row].end == 0;
  if (is_empty && job.turn == 0) store_state<PAIRED>(final_state, head, value_tile, state, lane);

  Prefetcher prefetcher;
  prefetcher.start(loader, tid);
  RawTile<T> pending = {};
  if (job.chunks > 0) loader.load_ahead(pending, stages, 0, tid);
  REPEAT(copy, LOOP_COPIES) {
    bool is_final = copy == 0;
    if (LOOP_COPIES > 1 && is_final != job.is_final) continue;
    for (int step = 0; step < job.chunks; ++step) {
      int chunk = job.first_chunk + step;
      if (SAVES && is_final && chunk % GROUP_CHUNKS == 0) {
        save_state(saved_states, head, chunk / GROUP_CHUNKS, false, value_tile, state, lane);
      }
      ChunkTile values, o, v_err = {};
      loader.await_chunk(values, pending, stages, step, tid);
      threadgroup Stage& staged = stages[uint(step) % Loader::STAGES];
      TokenScales scales = token_scales<Layout>(staged.workspace, lane);
      if (PACKED) mask_columns(values, scales.valid);

      // V_new = β N (V - ←K S). It comes first, since the next chunk waits for it and not for O.
      if (DELTA) {
        ChunkTile predicted;
        read_state<T>(predicted, state, loader.operand(staged, K_FROM_START, tid),
                      scales.k_from_start, lane);
        FragmentB<Wide<T>> inverse;
        load_transposed(inverse, staged.matrix, 0, 0, lane);
        if (LOADS_EARLY) load_ahead(loader, prefetcher, pending, stages, step + 1, tid);
        sub(values, predicted);
        mix_tokens<Wide<T>>(v_err, values, inverse);
      } else {
        v_err = values;
      }
      ChunkTile v_new = v_err;
      if (DELTA) mul_column(v_new, scales.beta);
      if (!LOADS_EARLY && DELTA) load_ahead(loader, prefetcher, pending, stages, step + 1, tid);

      // The inter-chunk part of the output: O = ←Q S
      if (is_final) {
        read_state<T>(o, state, loader.operand(staged, Q_FROM_START, tid), scales.q_from_start,
                      lane);
      }

      if (!DELTA) load_ahead(loader, prefetcher, pending, stages, step + 1, tid);

      // S' = γS + →Kᵀ V_new
      decay_state<Layout>(state, staged.workspace, lane);
      update_state<Precise>(state, v_new, loader.operand(staged, K_TO_END, tid), scales.k_to_end,
                            lane);
      if (!is_final) continue;
      if (SAVES) save_chunk(saved_v_err, head, chunk, value_tile, v_err, lane);

      // The intra-chunk part: O += Aqk V_new
      FragmentB<Precise> a_qk;
      load_transposed(a_qk, staged.workspace, AQK, 0, lane);
      mix_tokens<Precise>(o, v_new, a_qk);
      if (PACKED) mask_columns(o, scales.valid);
      store_values<PAIRED>(out_rows, o.element, lane);
      out_rows = window(out_rows, CHUNK, 0);
    }
  }
  await_copies<0>();
  if (PASS == FIRST_PASS) store_summary<PAIRED>(summaries, maps, job, segments, state, lane);
  if (!job.is_last_turn) return;
  if (SAVES) pad_last_group(saved_v_err, head, value_tile, lane);
  if (!is_empty) store_state<PAIRED>(final_state, head, value_tile, state, lane);
}

[[kernel, max_total_threads_per_threadgroup(BOUND(THREADS))]] void delta_rule_reverse_scan(
    device const T* q_from_start,
    device const T* k_from_start,
    device const T* k_to_end,
    device const float* workspaces,
    device const T* d_out,
    device const float* d_final_state,
    device T* d_v,
    device State* d_initial_state,
    device T* saved_d_out,
    device T* saved_d_v_beta,
    device T* saved_d_states,
    device float* summaries,
    device float* maps,
    constant Shape& shape,
    constant Segments& segments,
    constant bool& has_state,
    constant bool& needs_v,
    constant bool& needs_state,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Stage stages[Loader::STAGES];
  Job job = job_at<PASS, KEYS, SIMDGROUPS>(shape, segments, true, first_group + group, simdgroup);
  if (job.finds_map && job.turn == 0) return;
  Head head = job.head;
  int value_tile = job.value_tile, last_chunk = job.first_chunk + job.chunks - 1;
  Loader loader = make_loader(job, q_from_start, k_from_start, k_to_end, workspaces, d_out, true);
  Matrix<T, false> d_v_rows = window(tokens_of<false>(d_v, head, shape.value_width),
                                     last_chunk * CHUNK, value_tile * FRAGMENT);

  StateTile d_state = {};
  start_state<PASS, PAIRED>(d_state, job, segments, d_final_state, has_state, summaries, lane);
  if (SAVES && job.turn == 0) {
    save_state(saved_d_states, head, group_count(head), true, value_tile, d_state, lane);
    pad_last_group(saved_d_out, head, value_tile, lane);
    if (DELTA) pad_last_group(saved_d_v_beta, head, value_tile, lane);
  }

  Prefetcher prefetcher;
  prefetcher.start(loader, tid);
  RawTile<T> pending = {};
  if (job.chunks > 0) loader.load_ahead(pending, stages, 0, tid);
  REPEAT(copy, LOOP_COPIES) {
    bool is_final = copy == 0;
    if (LOOP_COPIES > 1 && is_final != job.is_final) continue;
    for (int step = 0; step < job.chunks; ++step) {
      int chunk = last_chunk - step;
      ChunkTile d_o, d_v_new, d_v_beta = {};
      loader.await_chunk(d_o, pending, stages, step, tid);
      threadgroup Stage& staged = stages[uint(step) % Loader::STAGES];
      TokenScales scales = token_scales<Layout>(staged.workspace, lane);
      if (PACKED) mask_columns(d_o, scales.valid);

      // dV_new = →K dS' + Aqkᵀ dO
      read_state<Precise>(d_v_new, d_state, loader.operand(staged, K_TO_END, tid), scales.k_to_end,
                          lane);
      if (LOADS_EARLY) load_ahead(loader, prefetcher, pending, stages, step + 1, tid);
      FragmentB<Precise> a_qk, inverse;
      load(a_qk, staged.workspace, AQK, 0, lane);
      if (DELTA) load(inverse, staged.matrix, 0, 0, lane);
      mix_tokens<T>(d_v_new, d_o, a_qk);

      // dV = β Mᵀ dV_new
      ChunkTile d_values = d_v_new;
      if (DELTA) {
        mix_tokens<Precise>(d_v_beta, d_v_new, inverse);
        d_values = d_v_beta;
        mul_column(d_values, scales.beta);
      }
      if (!LOADS_EARLY) load_ahead(loader, prefetcher, pending, stages, step + 1, tid);

      // dS = γdS' + ←Qᵀ dO - ←Kᵀ dV
      decay_state<Layout>(d_state, staged.workspace, lane);
      update_state<T>(d_state, d_o, loader.operand(staged, Q_FROM_START, tid), scales.q_from_start,
                      lane);
      if (DELTA) {
        scale(scales.k_from_start, -1.0f);
        update_state<Precise>(d_state, d_values, loader.operand(staged, K_FROM_START, tid),
                              scales.k_from_start, lane);
      }

      if (PACKED) mask_columns(d_values, scales.valid);
      if (is_final && needs_v) store_values<PAIRED>(d_v_rows, d_values.element, lane);
      d_v_rows = window(d_v_rows, -CHUNK, 0);
      if (SAVES && is_final) {
        save_chunk(saved_d_out, head, chunk, value_tile, d_o, lane);
        if (DELTA) save_chunk(saved_d_v_beta, head, chunk, value_tile, d_v_beta, lane);
        if (chunk % GROUP_CHUNKS == 0) {
          save_state(saved_d_states, head, chunk / GROUP_CHUNKS, true, value_tile, d_state, lane);
        }
      }
    }
  }
  await_copies<0>();
  if (PASS == FIRST_PASS) store_summary<PAIRED>(summaries, maps, job, segments, d_state, lane);
  if (needs_state && job.is_last_turn)
    store_state<PAIRED>(d_initial_state, head, value_tile, d_state, lane);
}
