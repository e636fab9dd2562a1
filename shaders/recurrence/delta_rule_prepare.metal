// The part of the chunked delta rule that does not depend on the state: the decays, the scores Aqk
// and Akk, and the inverses of the UT transform. One simdgroup fills one chunk's workspace.
// delta_rule.h has the formulas.
//
// Constants: T, Gate and Beta (the types of q, g and beta); KEY_TILES, PER_CHANNEL and ALIGNED (see
// chunk.h); DELTA; HEADS (how many value heads of one key head a simdgroup takes, to share q·k).
#include "recurrence/delta_rule.h"

using namespace delta_rule;

using Layout = DeltaLayout<T, KEY_TILES, PER_CHANNEL, ALIGNED, DELTA>;
using Keys = Layout::Keys;
using Workspace = Matrix<float, true>;
using SharedScores = SharedTile<float, CHUNK, CHUNK>;

// Akk and Aqk before they are scaled and masked, and this lane's part of each |q|² and |k|².
struct Scores {
  ChunkTile kk, qk;
  Rows q_squares, k_squares;
};

// kk += k kᵀ and qk += q kᵀ
METAL_FUNC void add_scores(thread ChunkTile& kk, thread ChunkTile& qk, thread const ChunkTile& q,
                           thread const ChunkTile& k, uint lane) {
  FragmentA<T> queries, keys;
  FragmentB<T> keys_transposed;
  to_a(queries, q.element);
  to_a(keys, k.element);
  to_b_transposed(keys_transposed, k.element, lane);
  if (DELTA) mma(kk.element, keys, keys_transposed);
  mma(qk.element, queries, keys_transposed);
}

METAL_FUNC void store_row(Workspace workspace, int row, thread const Rows& values, uint lane) {
  if (lane_column(lane) != 0) return;
  EACH(slot, values) workspace.data[row * CHUNK + slot_row(slot, lane)] = values.element[slot];
}

// The value of token 8 * slot + row.
METAL_FUNC float of_token(thread const Rows& values, int slot, int row) {
  return simd_shuffle(values.element[slot], lane_of(row, 0));
}

METAL_FUNC void undecayed_scores(thread Scores& scores, Keys q, Keys k, int chunk,
                                 thread const Rows& valid, uint lane) {
  REPEAT(pair, ceil_div(KEY_TILES, 2)) {
    ChunkTile queries[2], keys[2];
    load_key_tiles<2>(queries, q, chunk, 2 * pair, valid, lane);
    load_key_tiles<2>(keys, k, chunk, 2 * pair, valid, lane);
    REPEAT(i, 2) {
      partial_row_dot(scores.q_squares, queries[i], queries[i]);
      partial_row_dot(scores.k_squares, keys[i], keys[i]);
      add_scores(scores.kk, scores.qk, queries[i], keys[i], lane);
    }
  }
}

// Gated DeltaNet: Aqk = Q Kᵀ ∘ Γ and Akk = K Kᵀ ∘ Γ. The scans apply the decays of q and k.
METAL_FUNC void apply_scalar_gates(thread Scores& scores, Workspace workspace,
                                   thread const Rows& gates, uint lane) {
  ChunkTile gamma = decay_mask(gates, lane);
  mul(scores.kk, gamma);
  mul(scores.qk, gamma);

  SegmentSums<Rows> decays = segment_sums(gates, lane);
  fast_exp2(decays.prefix);
  fast_exp2(decays.suffix);
  // The chunk's decay needs the precise function, since its error compounds from chunk to chunk.
  EACH(slot, gates) decays.total.element[slot] = exp2(decays.total.element[slot]);
  store_row(workspace, DECAY_FROM_START, decays.prefix, lane);
  store_row(workspace, DECAY_TO_END, decays.suffix, lane);
  store_row(workspace, CHUNK_DECAY, decays.total, lane);
}

struct Decayed {
  Matrix<T, ALIGNED> q_from_start, k_from_start, k_to_end;
};

METAL_FUNC void store_decayed(Matrix<T, ALIGNED> destination, int chunk, int key_tile,
                              thread const ChunkTile& x, thread const ChunkTile& logs, uint lane) {
  ChunkTile decayed;
  EACH(e, decayed) decayed.element[e] = x.element[e] * fast::exp2(logs.element[e]);
  store_key_tile(destination, chunk, key_tile, decayed, lane);
}

// KDA: the decays go into q and k before they are multiplied, with one product for each level.
METAL_FUNC void channel_gate_scores(thread Scores& scores, Workspace workspace, Decayed out, Keys q,
                                    Keys k, Matrix<const Gate, ALIGNED> g, int chunk,
                                    thread const Rows& valid, thread const Rows& resets,
                                    uint lane) {
  ChunkTile kk_levels[LEVELS] = {}, qk_levels[LEVELS] = {};
  Rows diagonal = {};
  for (int key_tile = 0; key_tile < KEY_TILES; ++key_tile) {
    ChunkTile queries, keys, gates;
    load_key_tiles(&queries, q, chunk, key_tile, valid, lane);
    load_key_tiles(&keys, k, chunk, key_tile, valid, lane);
    load_gates(gates, g, chunk, key_tile, valid, resets, lane);
    partial_row_dot(scores.q_squares, queries, queries);
    partial_row_dot(scores.k_squares, keys, keys);
    partial_row_dot(diagonal, queries, keys);

    SegmentSums<ChunkTile> sums = {gates, {}, gates};
    REPEAT(level, LEVELS) {
      ChunkTile decays, level_q = queries, level_k = keys;
      decay_to_boundary(decays, sums, level, lane);
      mul(level_q, decays);
      mul(level_k, decays);
      add_scores(kk_levels[level], qk_levels[level], level_q, level_k, lane);
      merge_blocks(sums, level, lane);
    }
    store_decayed(out.q_from_start, chunk, key_tile, queries, sums.prefix, lane);
    if (DELTA) store_decayed(out.k_from_start, chunk, key_tile, keys, sums.prefix, lane);
    store_decayed(out.k_to_end, chunk, key_tile, keys, sums.suffix, lane);

    // Every row holds the totals, so each of the first four rows stores one of a lane's columns.
    int slot = lane_row(lane);
    float total = 0.0f;
    EACH(e, gates) total = column_slot(gates, e) == slot ? sums.total.element[e] : total;
    if (slot >= 4) continue;
    workspace.data[Layout::decay_row(key_tile) * CHUNK + first_channel(lane) + slot] = exp2(total);
  }

  finish_row_sum(diagonal);
  EACH(e, scores.kk) {
    scores.qk.element[e] = diagonal.element[row_slot(scores.qk, e)];
    int i = row_of(scores.kk, e, lane), j = column_of(scores.kk, e, lane);
    REPEAT(level, LEVELS) {
      if (!level_has_pair(level, i, j)) continue;
      scores.kk.element[e] = kk_levels[level].element[e];
      scores.qk.element[e] = qk_levels[level].element[e];
    }
  }
  Rows ones = {{1.0f, 1.0f}};
  store_row(workspace, DECAY_FROM_START, ones, lane);
  store_row(workspace, DECAY_TO_END, ones, lane);
}

// Each token's `scale`, divided by its length if it is normalised. A zero vector gets zero, since
// its huge factor could overflow a float16 operand.
METAL_FUNC Rows scales_for(thread const Rows& squares, thread const Rows& valid, float scale,
                           bool l2norm) {
  Rows scales;
  EACH(slot, scales) {
    float sum = sum_across_row(squares.element[slot]);
    float inverse_length = sum == 0.0f ? 0.0f : rsqrt(sum + L2NORM_EPSILON);
    scales.element[slot] = scale * (l2norm ? inverse_length : valid.element[slot]);
  }
  return scales;
}

// The UT transform's triangular inverses, by forward substitution. Each of the first 16 lanes
// solves for one column of N, and each of the others for one column of M. A power series would be
// faster, but its terms explode when keys repeat.
METAL_FUNC void ut_transform(Workspace workspace, threadgroup SharedScores& a_kk,
                             thread const Rows& betas, bool needs_m, uint lane) {
  bool is_m = lane >= CHUNK;
  int column = lane % CHUNK;
  constexpr int N_ROW = Layout::matrix_row(INVERSE_N), M_ROW = Layout::matrix_row(INVERSE_M);
  device float* out = workspace.data + (is_m ? M_ROW : N_ROW) * CHUNK + column;
  float solved[CHUNK];
  REPEAT(i, CHUNK) {
    float beta = of_token(betas, i / 8, i % 8);
    float sum = 0.0f;
    REPEAT(j, CHUNK) {
      if (j < i) sum += *at(a_kk, i, j) * solved[j];
    }
    float entry = (i == column ? 1.0f : 0.0f) - (is_m ? beta * sum : sum);
    solved[i] = is_m ? entry : beta * entry;
    if (needs_m || !is_m) out[i * CHUNK] = entry;
  }
}

// Scales and masks the scores, and stores them with the rest of the workspace.
METAL_FUNC void finish(Workspace workspace, threadgroup SharedScores& a_kk, Scores scores,
                       Rows valid, Rows gates, Rows betas, float scale, bool l2norm,
                       bool for_backward, uint lane) {
  // Scaling the scores, instead of q and k, keeps those from being rounded again.
  Rows q_scales = scales_for(scores.q_squares, valid, scale, DELTA && l2norm);
  Rows k_scales = scales_for(scores.k_squares, valid, 1.0f, DELTA && l2norm);
  Columns column_scales;
  EACH(slot, column_scales) {
    column_scales.element[slot] = of_token(k_scales, slot / 2, slot_column(slot, lane) % 8);
  }
  mul_row(scores.qk, q_scales);
  mul_row(scores.kk, k_scales);
  EACH(e, scores.kk) {
    int i = row_of(scores.kk, e, lane), j = column_of(scores.kk, e, lane);
    float k_scale = column_scales.element[column_slot(scores.kk, e)];
    scores.qk.element[e] = j <= i ? scores.qk.element[e] * k_scale : 0.0f;
    scores.kk.element[e] = j < i ? scores.kk.element[e] * k_scale : 0.0f;
  }

  Rows valid_count;
  fill(valid_count, sum_down_column(valid.element[0] + valid.element[1]));
  store_row(workspace, Q_SCALE, q_scales, lane);
  store_row(workspace, K_SCALE, k_scales, lane);
  store_row(workspace, BETA, DELTA ? betas : valid, lane);
  store_row(workspace, GATE, gates, lane);
  store_row(workspace, VALID, valid, lane);
  store_row(workspace, VALID_COUNT, valid_count, lane);
  store(window(workspace, AQK, 0), scores.qk, lane);
  if (!DELTA) return;
  if (for_backward && !PER_CHANNEL) {
    store(window(workspace, Layout::matrix_row(AKK), 0), scores.kk, lane);
  }

  store(a_kk, 0, 0, scores.kk, lane);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  ut_transform(workspace, a_kk, betas, for_backward, lane);
}

[[kernel, max_total_threads_per_threadgroup(BOUND(GROUP_CHUNKS * LANES))]] void delta_rule_prepare(
    device const T* q,
    device const T* k,
    device const Gate* g,
    device const Beta* beta,
    device const Span* documents,
    device const Span* extents,
    device float* workspaces,
    device T* q_from_start,
    device T* k_from_start,
    device T* k_to_end,
    constant Shape& shape,
    constant float& scale,
    constant bool& packed,
    constant bool& l2norm,
    constant bool& for_backward,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup SharedScores a_kk[GROUP_CHUNKS];
  GroupIndex index = group_at<HEADS>(shape, first_group + group);
  Head head = index.head;
  int chunk = index.group * GROUP_CHUNKS + simdgroup;
  if (chunk >= chunk_count(head)) return;

  Rows valid, gates[HEADS], betas[HEADS];
  EACH(slot, valid) {
    int t = chunk * CHUNK + slot_row(slot, lane);
    Token token = token_at(head, t, packed, documents, extents);
    valid.element[slot] = token.valid ? 1.0f : 0.0f;
    REPEAT(h, HEADS) {
      float gate = token.valid && !PER_CHANNEL ? float(g[scalar_index(head, t) + h]) : 0.0f;
      gates[h].element[slot] = token.resets ? FORGET : log2_gate(gate);
      betas[h].element[slot] = DELTA && token.valid ? float(beta[scalar_index(head, t) + h]) : 0.0f;
    }
  }

  Keys queries = keys_of<ALIGNED>(q, head), keys = keys_of<ALIGNED>(k, head);
  Scores shared = {};
  if (!PER_CHANNEL) undecayed_scores(shared, queries, keys, chunk, valid, lane);
  REPEAT(h, HEADS) {
    Workspace workspace = Layout::workspace_of(workspaces, head, chunk);
    Scores scores = shared;
    if (PER_CHANNEL) {
      Decayed out = {tokens_of<ALIGNED>(q_from_start, head, shape.key_width),
                     tokens_of<ALIGNED>(k_from_start, head, shape.key_width),
                     tokens_of<ALIGNED>(k_to_end, head, shape.key_width)};
      channel_gate_scores(scores, workspace, out, queries, keys,
                          tokens_of<ALIGNED>(g, head, shape.key_width), chunk, valid, gates[h],
                          lane);
    } else {
      apply_scalar_gates(scores, workspace, gates[h], lane);
    }
    if (DELTA && h > 0) simdgroup_barrier(mem_flags::mem_threadgroup);
    finish(workspace, a_kk[simdgroup], scores, valid, gates[h], betas[h], scale, l2norm,
           for_backward, lane);
    ++head.index;
    ++head.number;
  }
}
