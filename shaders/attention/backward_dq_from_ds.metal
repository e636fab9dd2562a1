// dQ = scale * dS K, from the dS that attention_backward_dkv has materialised. This takes one
// matrix product per block, where attention_backward_dq takes three. A threadgroup computes a block
// of dQ for one head.
//
// Constants: the parameters of Config.
#include "attention/loader.h"
#include "attention/materialized_ds.h"
#include "attention/register_tile.h"

using namespace attention;
using C = Config<T, Bias, QK_DIM, VO_DIM, QK_COLUMNS, VO_COLUMNS, ROWS, SIMDGROUPS, BC, STAGES,
                 SWIZZLED, REGISTER_COLUMNS, ACCUMULATORS, HAS_PADDING, HAS_BIAS, HAS_MASK,
                 HAS_GROUPS, HAS_SOFTCAP, HAS_DROPOUT, SCALE_FIRST>;
using SharedK = SharedTile<T, BC, QK_COLUMNS, SWIZZLED>;

[[kernel, max_total_threads_per_threadgroup(BOUND(C::THREADS))]] void attention_backward_dq_from_ds(
    device const T* key,
    device const Span* query_spans,
    device const Span* key_spans,
    device const T* saved_dS,
    device T* d_query,
    constant attention::Params& params,
    constant attention::HeadSlice& slice,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]],
    uint simdgroup [[simdgroup_index_in_threadgroup]]) {
  threadgroup SharedK stages[STAGES];
  uint lane = tid % LANES, index = first_group + group;
  int gqa_factor = params.heads / params.kv_heads;
  int first_column = pop_coordinate(index, C::QK_PARTS) * QK_COLUMNS;
  int head_in_group = pop_coordinate(index, gqa_factor);
  int bh = slice.first_bh + pop_coordinate(index, slice.bh_count);
  int batch = bh / params.kv_heads, kv_head = bh % params.kv_heads;
  int head = kv_head * gqa_factor + head_in_group;
  // The last block of queries runs first, because it has the most work under a causal mask.
  int i = ceil_div(params.queries, C::BR) - 1 - int(index);
  Rows rows = {batch, params.queries, params.heads, head, 1, i * C::BR, query_spans};
  ColumnRange range = finish_range(partial_range<C::BR>(rows, lane));
  rows.first += int(simdgroup) * ROWS;
  Span visible[ROWS / FRAGMENT];
  REPEAT(r, ROWS / FRAGMENT) {
    Rows strip = rows;
    strip.first += r * FRAGMENT;
    visible[r] = finish_range(partial_range<FRAGMENT>(strip, lane)).any;
  }

  long first_token = long(batch) * params.keys;
  Matrix<const T, QK_DIM % 8 == 0> keys = {key + (first_token * params.kv_heads + kv_head) * QK_DIM,
                                           params.kv_heads * QK_DIM, range.any.end, QK_DIM};
  saved_dS += head_offset(params, slice, batch, head);
  int start = range.any.start / BC * BC;
  if (STAGES == 2 && start < keys.rows) {
    stage<C::THREADS>(stages[uint(start) / BC % STAGES], window(keys, start, first_column), tid);
  }
  TileA<T, ROWS, BC> next_dS;
  load_dS(next_dS, saved_dS, rows.first, start, visible, params, slice, lane);

  Tile<ROWS, QK_COLUMNS> dQ = {};
  for (int j = start; j < keys.rows; j += BC) {
    threadgroup SharedK& K = stages[uint(j) / BC % STAGES];
    if (STAGES == 1) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      stage<C::THREADS>(K, window(keys, j, first_column), tid);
    }
    await_staged();
    if (STAGES == 2 && j + BC < keys.rows) {
      stage<C::THREADS>(stages[(uint(j) / BC + 1) % STAGES], window(keys, j + BC, first_column),
                        tid);
    }
    if (HAS_PADDING && !has_all(range.all, j, BC)) {
      zero_padding<C::THREADS>(K, key_spans + first_token, j, keys.rows, tid);
      // Needed: other threads read the rows that were cleared.
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    TileA<T, ROWS, BC> dS = next_dS;
    load_dS(next_dS, saved_dS, rows.first, j + BC, visible, params, slice, lane);
    bool any_visible = false;
    REPEAT(r, ROWS / FRAGMENT) any_visible = any_visible || has_any(visible[r], j, BC);
    if (any_visible) mma(dQ, dS, K, 0, 0, lane);  // dQ += dS K
  }
  store_gradient<QK_DIM>(d_query, rows, first_column, dQ, params.scale, lane);
}
