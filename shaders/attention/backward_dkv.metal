// dV = P^T dO and dK = scale * dS^T Q: Algorithm 2 of FlashAttention-2 (arXiv:2307.08691). A
// threadgroup keeps a block of K and V in registers. For each query head of its KV head, it visits
// the blocks of Q and dO that see those keys. So its tiles hold the transposes of S, P and dS, and
// lse and delta apply by column.
//
// With several `splits` this is split-K over the queries, and a second kernel sums the slices.
//
// Constants: NEEDS_DK, NEEDS_DV; SAVES_P, READS_P and SAVES_DS (see materialized_ds.h); and the
// parameters of Config.
#include "attention/backward.h"
#include "attention/materialized_ds.h"

using namespace attention;
using C = Config<T, Bias, QK_DIM, VO_DIM, QK_COLUMNS, VO_COLUMNS, ROWS, SIMDGROUPS, BC, STAGES,
                 SWIZZLED, REGISTER_COLUMNS, ACCUMULATORS, HAS_PADDING, HAS_BIAS, HAS_MASK,
                 HAS_GROUPS, HAS_SOFTCAP, HAS_DROPOUT, SCALE_FIRST>;

METAL_FUNC void load_columns(thread ColumnValues<BC>& values, device const float* source,
                             uint lane) {
  REPEAT(p, BC / 8) {
    Pack<float, 2> pair;
    load_pack(pair, source + slot_column(2 * p, lane));
    EACH(i, pair) values.element[2 * p + i] = pair.element[i];
  }
}

// `split_row` is the row of `partials` at which this split-K slice starts, or -1 without split-K.
template <int DIM, int COLUMNS>
METAL_FUNC void store_split(device T* whole, device float* partials, long split_row, Rows rows,
                            int part, thread const Tile<ROWS, COLUMNS>& tile, float factor,
                            uint lane) {
  if (split_row < 0) {
    store_gradient<DIM>(whole, rows, part * COLUMNS, tile, factor, lane);
  } else {
    store_gradient<DIM>(partials + split_row * DIM, rows, part * COLUMNS, tile, factor, lane);
  }
}

[[kernel, max_total_threads_per_threadgroup(BOUND(C::THREADS))]] void attention_backward_dkv(
    device const T* query,
    device const T* key,
    device const T* value,
    device const Bias* bias,
    device const bool* mask,
    device const int* query_group_ids,
    device const int* group_ids,
    device const Span* query_spans,
    device const Span* key_spans,
    device const T* d_out,
    device const float* m,
    device const float* lse,
    device const float* delta,
    device T* d_key,
    device T* d_value,
    device float* partial_d_key,
    device float* partial_d_value,
    device T* saved_dS,
    constant attention::Params& params,
    constant attention::HeadSlice& slice,
    constant int& splits,
    constant uint& first_group,
    device const uint* dropout_key,
    constant attention::DropoutParams& dropout_params,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]],
    uint simdgroup [[simdgroup_index_in_threadgroup]]) {
  threadgroup SharedBlock<C> stages[STAGES];
  uint lane = tid % LANES, index = first_group + group;
  // A launch that computes both gradients has only one part.
  int part = pop_coordinate(index, NEEDS_DK ? int(C::QK_PARTS) : int(C::VO_PARTS));
  int split = pop_coordinate(index, splits);
  int bh = slice.first_bh + pop_coordinate(index, slice.bh_count);
  int batch = bh / params.kv_heads, kv_head = bh % params.kv_heads;
  // The first block of keys runs first, because it has the most work under a causal mask.
  Rows keys = {batch, params.keys, params.kv_heads, kv_head, 1, int(index) * C::BR, key_spans};

  RowBlock<C> K;
  RegisterTile<C, VO_DIM> V;
  K.load(key, keys, {bias, mask, query_group_ids, group_ids}, simdgroup, lane);
  BlockLoader<C> loader;
  loader.set_range(K.threadgroup_range, split, splits);
  if (NEEDS_DK) V.load(value, K.rows, lane);
  Span visible[(ROWS + FRAGMENT - 1) / FRAGMENT];
  REPEAT(r, READS_P ? ceil_div(ROWS, FRAGMENT) : 0) {
    visible[r] = finish_range(partial_range<FRAGMENT>(strip_of(K.rows, r * FRAGMENT), lane)).any;
  }
  Dropout<C> dropout;
  dropout.load(dropout_key, dropout_params);

  Tile<ROWS, QK_COLUMNS> dK = {};
  Tile<ROWS, VO_COLUMNS> dV = {};
  int gqa_factor = params.heads / params.kv_heads;
  for (int head = kv_head * gqa_factor; head < (kv_head + 1) * gqa_factor; ++head) {
    Rows queries = {batch, params.queries, params.heads, head, 1, 0, query_spans};
    device T* saved =
        saved_dS + (SAVES_P || SAVES_DS ? head_offset(params, slice, batch, head) : 0);
    loader.begin(stages, query, d_out, queries, tid);
    for (int i = loader.range.start; i < loader.range.end; i += BC) {
      long offset = lse_index(params, batch, head, i);
      ColumnValues<BC> m_i = {}, lse_i, delta_i;
      // P starts as S^T = K Q^T, unless it is read.
      C::Scores P, dS, d_softcap;
      if (READS_P) load_P(P, saved, i, K.rows.first, visible, params, slice, lane);
      // P is needed at once, and has left the cache since it was saved.
      if (READS_P)
        prefetch(saved + fragment_offset(params, slice, i + 3 * BC, K.rows.first) + 8 * lane);
      if (HAS_BIAS) load_columns(m_i, m + offset, lane);
      if (!READS_P) load_columns(lse_i, lse + offset, lane);
      threadgroup SharedBlock<C>* q_do = loader.load(stages, i, tid);

      if (READS_P) {
        if (!has_any(K.range.any, i, BC)) continue;
      } else {
        if (!compute_scores<true>(P, d_softcap, K, q_do->qk, i, params, lane, head)) continue;
        if (HAS_BIAS) sub_column(P, m_i);
        map_column(P, lse_i, ShiftedExp<C>{deferred_scale<C>(params)});  // P = exp(S - lse)
      }
      if (SAVES_P) save_scores<false>(saved, P, i, K.rows.first, params, slice, lane);
      KeepMask<C> kept = {};
      if (HAS_DROPOUT) kept = dropout.draw(K.rows, i, lane, true, head);
      // The product for dV hides the latency of this load.
      if (NEEDS_DK) load_columns(delta_i, delta + offset, lane);
      // dS needs all of P. Even an unchanged copy would alter how registers are allocated.
      if (NEEDS_DV && HAS_DROPOUT) {
        C::Scores P_kept = P;
        drop(P_kept, kept, 1.0f);
        matmul_add(dV, P_kept, q_do->vo, part * VO_COLUMNS, lane);
      } else if (NEEDS_DV) {
        matmul_add(dV, P, q_do->vo, part * VO_COLUMNS, lane);  // dV += P^T dO
      }
      if (!NEEDS_DK) continue;

      matmul_transposed(dS, V, q_do->vo, lane);  // dP^T = V dO^T
      if (HAS_DROPOUT) drop(dS, kept, dropout.scale());
      sub_column(dS, delta_i);
      mul(dS, P);  // dS = P * (dP - delta)
      if (HAS_SOFTCAP) mul(dS, d_softcap);
      if (SAVES_DS && !has_all(K.range.all, i, BC)) {
        // Keys that are padding may hold NaN, which must not reach dQ.
        EACH(e, dS) if (P.element[e] == 0.0f) dS.element[e] = 0.0f;
      }
      if (SAVES_DS && part == 0) save_scores<true>(saved, dS, i, K.rows.first, params, slice, lane);
      matmul_add(dK, dS, q_do->qk, part * QK_COLUMNS, lane);  // dK += dS^T Q
    }
  }
  long row = splits == 1 ? -1 : long(split) * params.batch * params.keys * params.kv_heads;
  if (NEEDS_DK) {
    store_split<QK_DIM>(d_key, partial_d_key, row, K.rows, part, dK, params.scale, lane);
  }
  if (NEEDS_DV) {
    store_split<VO_DIM>(d_value, partial_d_value, row, K.rows, part, dV, dropout.scale(), lane);
  }
}
