// The forward pass for a few queries, as in Flash-Decoding (Dao et al. 2023). It is bound by
// reading the KV cache, so keys and values go straight into registers, and no matrix unit is used.
//
// A subgroup of lanes lies across the head, and holds ROWS query rows and their O. In each step it
// loads KEYS keys and values. Subgroups take different keys, each with an online softmax of its
// own, and are merged at the end. With several `splits`, attention_combine then merges the
// threadgroups.
//
// Constants: T, Bias, Out and Sink (types); QK_DIM and VO_DIM; PACK, the elements in one load;
// Word, which is uint unless a pack is smaller; SUBGROUP, ROWS and KEYS, powers of two with
// ROWS * KEYS <= SUBGROUP <= 32; and SIMDGROUPS.
#include "attention/mask_rules.h"
#include "attention/rows.h"
#include "attention/softmax.h"
#include "lib/widen.h"

using namespace attention;

CONSTANT int SUBGROUPS = LANES / SUBGROUP;
CONSTANT int SCORES = ROWS * KEYS;
CONSTANT int QK_PACKS = ceil_div(QK_DIM, SUBGROUP * PACK);
CONSTANT int VO_PACKS = ceil_div(VO_DIM, SUBGROUP * PACK);

struct DecodeOptions {
  int splits;
  // How many of a threadgroup's simdgroups take different query rows, and so the same keys.
  int row_groups;
  bool has_bias;
  bool has_mask;
};

// A pack as it is stored. Compilers would unpack 16-bit elements at once, and so wait for the load.
using Words = Pack<Word, PACK * sizeof(T) / sizeof(Word)>;

METAL_FUNC float element_of(thread const Words& words, int i) {
  if (sizeof(T) == 4) return as_type<float>(uint(words.element[i]));
  uint word = words.element[i / 2];
  if (is_same_v<T, half>) return float(as_type<half>(ushort(i % 2 ? word >> 16 : word)));
  return as_type<float>(i % 2 ? word & 0xffff0000u : word << 16);
}

// A member's packs of one head. Columns past the head's end are zero.
template <int DIM, int PACKS>
METAL_FUNC void load_head(thread Words* packs, device const T* head, int member) {
  REPEAT(i, PACKS) {
    int column = (i * SUBGROUP + member) * PACK;
    Words pack = {};
    if ((i + 1) * SUBGROUP * PACK <= DIM || column < DIM) {
      pack = *reinterpret_cast<device const Words*>(head + column);
    }
    packs[i] = pack;
  }
}

// One KV head of a sequence, as a lane reads it.
template <int DIM, int PACKS>
struct HeadReader {
  device const T* array;
  long first_head;
  int heads;
  int end;

  // A subgroup's KEYS tokens, of the simdgroup's from `first` on. Those past the end repeat the
  // last, so that all the loads are in flight together.
  METAL_FUNC void load(thread Words* packs, int first, int subgroup, int member) const {
    if (first >= end) return;
    device const T* tokens = array + (first_head + long(first) * heads) * DIM;
    REPEAT(k, KEYS) {
      int token = min(subgroup * KEYS + k, end - 1 - first);
      load_head<DIM, PACKS>(packs + k * PACKS, tokens + token * heads * DIM, member);
    }
  }
};

// Sums each of the partial scores over a subgroup, and gives a lane only number `lane % SCORES`.
// Each exchange halves what a lane holds, so this takes about one shuffle per score.
METAL_FUNC float reduce_scatter(thread Pack<float, SCORES>& S, uint lane) {
  REPEAT(step, 5) {
    int held = SCORES >> (step + 1);
    bool is_upper = (int(lane) & held) != 0;
    REPEAT(i, SCORES / 2) {
      if (i >= held) continue;
      float lower = S.element[i], upper = S.element[i + held];
      float sent = is_upper ? lower : upper, kept = is_upper ? upper : lower;
      S.element[i] = kept + simd_shuffle_xor(sent, ushort(held));
    }
  }
  float sum = S.element[0];
  REPEAT(step, 5) {
    if ((SCORES << step) < SUBGROUP) sum += simd_shuffle_xor(sum, ushort(SCORES << step));
  }
  return sum;
}

[[kernel, max_total_threads_per_threadgroup(BOUND(SIMDGROUPS * LANES))]] void attention_decode(
    device const T* query,
    device const T* key,
    device const T* value,
    device const Bias* bias,
    device const bool* mask,
    device const int* query_seq_lengths,
    device const int* key_value_seq_lengths,
    device const int* query_offset,
    device const Sink* sinks,
    device Out* out,
    device attention::SoftmaxStats* stats,
    device float* residual,
    constant attention::Params& params,
    constant attention::MaskRules& rules,
    constant attention::OptionalBuffers& has,
    constant DecodeOptions& options,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]],
    uint simdgroup [[simdgroup_index_in_threadgroup]]) {
  threadgroup SoftmaxStats subgroup_stats[SIMDGROUPS * SUBGROUPS][ROWS];
  threadgroup Pack<float, PACK> subgroup_O[SIMDGROUPS * SUBGROUPS][VO_PACKS * SUBGROUP];
  uint lane = tid % LANES, index = first_group + group;
  int subgroup = int(lane / SUBGROUP), member = int(lane % SUBGROUP);

  // Threadgroups that read the same keys, or the same lines of the cache, run side by side.
  int gqa_factor = params.heads / params.kv_heads, block_rows = options.row_groups * ROWS;
  int block = pop_coordinate(index, ceil_div(params.queries * gqa_factor, block_rows));
  int kv_head = pop_coordinate(index, params.kv_heads);
  int split = pop_coordinate(index, options.splits), batch = int(index);
  Rows rows = {batch,      params.queries,     params.heads, kv_head * gqa_factor,
               gqa_factor, block * block_rows, nullptr};
  int key_groups = SIMDGROUPS / options.row_groups;
  int key_group = int(simdgroup) % key_groups, first_row = int(simdgroup) / key_groups * ROWS;

  // In each step, a lane finishes the score of one query row and one key. Row r's first is `leader`
  // plus r * KEYS.
  int own = member / KEYS % ROWS, own_key = subgroup * KEYS + member % KEYS,
      leader = subgroup * SUBGROUP;
  int token = token_of(rows, first_row + own), head = head_of(rows, first_row + own);
  int own_row = token * params.heads + head;
  long batch_rows = long(batch) * params.queries * params.heads;

  Pack<float, PACK> Q[ROWS][QK_PACKS], O[ROWS][VO_PACKS];
  REPEAT(r, ROWS) {
    long row = batch_rows + simd_shuffle(own_row, ushort(r * KEYS));
    Words stored[QK_PACKS];
    load_head<QK_DIM, QK_PACKS>(stored, query + row * QK_DIM, member);
    REPEAT(i, QK_PACKS) REPEAT(c, PACK) Q[r][i].element[c] = element_of(stored[i], c);
    REPEAT(i, VO_PACKS) fill(O[r][i], 0.0f);
  }

  Extent extent = extent_of(rules, query_seq_lengths, key_value_seq_lengths, query_offset, batch);
  Span visible = visible_keys(rules, {0, params.keys}, token + extent.offset);
  visible = intersect(visible, extent.keys);
  if (!contains(extent.queries, token) || !in_bounds(rows, first_row + own)) visible = Span{0, 0};

  // The splits divide only the visible keys, so a cache costs as much as its filled part does.
  int end = uniform_max(visible.end);
  int start = uniform_min(is_empty(visible) ? end : visible.start);
  int step = key_groups * SUBGROUPS * KEYS;
  int slice = ceil_div(end - start, options.splits * step) * step;
  start += split * slice;
  end = min(end, start + slice);

  long first_head = long(batch) * params.keys * params.kv_heads + kv_head;
  HeadReader<QK_DIM, QK_PACKS> keys = {key, first_head, params.kv_heads, end};
  HeadReader<VO_DIM, VO_PACKS> values = {value, first_head, params.kv_heads, end};
  start += key_group * SUBGROUPS * KEYS;

  // K and V are each loaded for the next step as soon as this step has used them.
  Words K[KEYS * QK_PACKS] = {}, V[KEYS * VO_PACKS] = {};
  keys.load(K, start, subgroup, member);
  values.load(V, start, subgroup, member);
  float m = -FLT_MAX, l = 0.0f;
  for (int j = start; j < end; j += step) {
    Pack<float, SCORES> S = {};  // S = Q K^T
    REPEAT(k, KEYS) REPEAT(i, QK_PACKS) REPEAT(c, PACK) {
      float x = element_of(K[k * QK_PACKS + i], c);
      REPEAT(r, ROWS) S.element[r * KEYS + k] = fma(Q[r][i].element[c], x, S.element[r * KEYS + k]);
    }
    keys.load(K, j + step, subgroup, member);
    float score = reduce_scatter(S, lane) * params.scale;
    if (params.softcap != 0.0f) score = params.softcap * precise::tanh(score / params.softcap);
    Position position = {batch, head, token, j + own_key};
    bool sees = position.key < end && contains(visible, position.key);
    if (sees && options.has_mask) sees = mask[offset_of(params.mask, position)];
    if (sees && options.has_bias) {
      float added = widen(bias[offset_of(params.bias, position)]);
      sees = added != -INFINITY;
      score += added;
    }
    if (!sees) score = -INFINITY;

    // The lanes of one row share m, and each counts its own keys in l.
    if (simd_any(score - m > RESCALE_THRESHOLD)) {
      float m_new = max(m, score);
      REPEAT(i, 5) if ((1 << i) < KEYS) m_new = max(m_new, simd_shuffle_xor(m_new, ushort(1 << i)));
      float alpha = exp_or_zero(m - m_new);
      m = m_new;
      l *= alpha;
      REPEAT(r, ROWS) {
        float factor = simd_shuffle(alpha, ushort(leader + r * KEYS));
        REPEAT(i, VO_PACKS) REPEAT(c, PACK) O[r][i].element[c] *= factor;
      }
    }
    float p = exp_or_zero(score - m);
    l += p;

    REPEAT(k, KEYS) {  // O += P V
      float P[ROWS];
      REPEAT(r, ROWS) P[r] = simd_shuffle(p, ushort(leader + r * KEYS + k));
      REPEAT(i, VO_PACKS) REPEAT(c, PACK) {
        float x = element_of(V[k * VO_PACKS + i], c);
        REPEAT(r, ROWS) O[r][i].element[c] = fma(P[r], x, O[r][i].element[c]);
      }
    }
    values.load(V, j + step, subgroup, member);
  }

  // Merges the subgroups that hold the same rows, adds the sink, and writes lse and O / l.
  int own_subgroup = int(simdgroup) * SUBGROUPS + subgroup;
  int first_subgroup = (int(simdgroup) - key_group) * SUBGROUPS,
      end_subgroup = first_subgroup + key_groups * SUBGROUPS;
  bool is_writer = member < SCORES && member % KEYS == 0;
  REPEAT(i, 5) if ((1 << i) < KEYS) l += simd_shuffle_xor(l, ushort(1 << i));
  if (is_writer) subgroup_stats[own_subgroup][own] = SoftmaxStats{m, l};
  threadgroup_barrier(mem_flags::mem_threadgroup);
  SoftmaxStats whole = empty_stats();
  for (int t = first_subgroup; t < end_subgroup; ++t) whole = merge(whole, subgroup_stats[t][own]);
  if (has.sinks) whole = merge(whole, {float(sinks[head]), 1.0f});
  if (is_writer && own_subgroup == first_subgroup && in_bounds(rows, first_row + own)) {
    long out_row = (batch_rows + own_row) * options.splits + split;
    if (has.stats) stats[out_row] = whole;
    if (has.residual) residual[out_row] = logsumexp(whole);
  }

  // One row at a time, since more threadgroup memory would leave room for fewer threadgroups.
  float own_weight = probability(whole, m);
  REPEAT(r, ROWS) {
    float weight = simd_shuffle(own_weight, ushort(leader + r * KEYS));
    long out_row = (batch_rows + simd_shuffle(own_row, ushort(r * KEYS))) * options.splits + split;
    if (r > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    REPEAT(i, VO_PACKS) {
      REPEAT(c, PACK) O[r][i].element[c] *= weight;
      subgroup_O[own_subgroup][i * SUBGROUP + member] = O[r][i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    int columns = in_bounds(rows, first_row + r) ? VO_DIM : 0;
    for (int c = key_group * LANES + int(lane); c < columns; c += key_groups * LANES) {
      float sum = 0.0f;
      for (int t = first_subgroup; t < end_subgroup; ++t) {
        sum += subgroup_O[t][c / PACK].element[c % PACK];
      }
      out[out_row * VO_DIM + c] = cast_to<Out>(sum);
    }
  }
}
