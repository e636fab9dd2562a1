// Draws a token by the Gumbel-max trick (Maddison et al., arXiv:1411.0030): the argmax of the
// scores plus noise, among those that top-k, top-p (Holtzman et al., arXiv:1904.09751) and min-p
// (Nguyen et al., arXiv:2407.01082) keep. Nothing is sorted. A histogram decides all tokens but
// those in the bins where the cuts fall. A radix select decides those, if one of them can win.
//
// In the first three kernels a threadgroup owns a slice of a row, and in the last a whole row.
//
// Constants: T (a type), THREADS, TOKENS (for each thread of a slice), PENALISES, HAS_STREAM,
// HAS_POSITION.
#include "lib/math.h"
#include "lib/reduce.h"
#include "sampling/row.h"

using namespace sampling;

struct Shape {
  int vocabulary;
  int slices;
};

// Of a slice's logits: the maximum m, and the sum d of exp(logit - m). NaN or +inf makes d NaN.
struct Softmax {
  float m;
  float d;
};

// What the histogram knows of the tokens that are missing from the list of undecided ones.
struct Decided {
  // Those that precede top-k's cut, and top-p's.
  Tally before_k;
  Tally before_p;
  // The whole row's mass, if there is no top-k.
  ulong mass;
};

METAL_FUNC int token_at(int slice, int i, uint tid) {
  return (slice * TOKENS + i) * THREADS + int(tid);
}

// Finds each slice's best score and its softmax. A row's first slice also prepares the row.
[[kernel, max_total_threads_per_threadgroup(BOUND(THREADS))]] void sample_maxima(
    device const T* logits,
    device const bool* seen,
    device const uint* keys,
    device const int* stream,
    device const int* position,
    device const float* temperature,
    device const int* top_k,
    device const float* top_p,
    device const float* min_p,
    device const float* repetition_penalty,
    device Settings* all_settings,
    device Winner* maxima,
    device Softmax* softmaxes,
    device atomic_uint* histograms,
    device uint* undecided_counts,
    constant Shape& shape,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Winner best_partials[THREADS / LANES];
  threadgroup Winner top_partials[THREADS / LANES];
  threadgroup float sum_partials[THREADS / LANES];
  uint part = first_group + group;
  long row = part / uint(shape.slices), start = row * shape.vocabulary;
  int slice = int(part % uint(shape.slices));
  float penalty = PENALISES ? repetition_penalty[row] : 1.0f;

  float values[TOKENS];
  REPEAT(i, TOKENS) {
    int token = token_at(slice, i, tid);
    values[i] = token < shape.vocabulary ? float(logits[start + token]) : -INFINITY;
  }
  Winner best = no_winner(), top = {-FLT_MAX, 0};
  REPEAT(i, TOKENS) {
    int token = token_at(slice, i, tid);
    best = better(Winner{score_of(values[i], penalty, seen, start + token), token}, best);
    top = better(Winner{values[i], 0}, top);
  }
  best = threadgroup_winner<THREADS>(best, best_partials, tid);
  float m = threadgroup_winner<THREADS>(top, top_partials, tid).value, d = 0.0f;
  REPEAT(i, TOKENS) d += values[i] < INFINITY ? exp_minus_abs(values[i] - m) : NAN;
  d = threadgroup_sum<THREADS>(d, sum_partials, tid);
  if (tid == 0) {
    maxima[part] = best;
    softmaxes[part] = Softmax{m, d};
  }
  if (slice != 0) return;

  float heat = temperature[row], least = min_p[row];
  int k = top_k[row];
  Settings settings;
  settings.top_p = top_p[row];
  settings.has_top_k = k > 0 && k < shape.vocabulary;
  settings.top_k = settings.has_top_k ? uint(k) : ~0u;
  settings.is_valid = heat >= 0.0f && k >= 0 && settings.top_p >= 0.0f && settings.top_p <= 1.0f &&
                      least >= 0.0f && least <= 1.0f && penalty > 0.0f && penalty < INFINITY;
  settings.draws = settings.is_valid && heat >= FLT_MIN;
  settings.truncates = settings.draws && (settings.has_top_k || settings.top_p < 1.0f);
  if (settings.truncates) clear_bins<THREADS>(histograms + row * HISTOGRAM_WORDS, tid);
  if (tid != 0) return;
  settings.key = ulong(keys[2 * row]) | ulong(keys[2 * row + 1]) << 32;
  if (HAS_STREAM) settings.key = scalar::threefry(settings.key, 0u, uint(stream[row]));
  if (HAS_POSITION) settings.key = scalar::threefry(settings.key, 0u, uint(position[row]));
  settings.inverse_temperature = settings.draws ? 1.0f / heat : 0.0f;
  settings.allowed_gap = least > 0.0f ? max(-log(least), 0.0f) : INFINITY;
  settings.penalty = penalty;
  all_settings[row] = settings;
  undecided_counts[row] = 0;
}

// The gaps of a thread's tokens. Past the row's end they are infinite.
METAL_FUNC void load_gaps(thread float* gaps, device const T* logits, device const bool* seen,
                          device const Winner* maxima, Settings settings, Shape shape, long row,
                          int slice, uint tid) {
  long start = row * shape.vocabulary;
  REPEAT(i, TOKENS) {
    int token = token_at(slice, i, tid);
    gaps[i] = token < shape.vocabulary ? float(logits[start + token]) : -INFINITY;
  }
  float best = row_winner(maxima + row * shape.slices, shape.slices, tid).value;
  REPEAT(i, TOKENS) {
    float score = score_of(gaps[i], settings.penalty, seen, start + token_at(slice, i, tid));
    gaps[i] = gap_of(score, best, settings);
  }
}

// Adds a slice to its row's histogram, whose bins are equal ranges of the gap.
[[kernel, max_total_threads_per_threadgroup(BOUND(THREADS))]] void sample_histogram(
    device const T* logits,
    device const bool* seen,
    device const Settings* all_settings,
    device const Winner* maxima,
    device atomic_uint* histograms,
    constant Shape& shape,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint words[HISTOGRAM_WORDS];
  uint part = first_group + group;
  long row = part / uint(shape.slices);
  Settings settings = all_settings[row];
  if (!settings.truncates) return;

  float gaps[TOKENS];
  load_gaps(gaps, logits, seen, maxima, settings, shape, row, int(part % uint(shape.slices)), tid);
  clear_bins<THREADS>(&words[0], tid);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  REPEAT(i, TOKENS) {
    int bin = bin_of(gaps[i]);
    if (bin < BINS) add_to_bin(&words[0], bin, tally_of(gaps[i]));
  }
  // Needed: the bins are read when complete, which atomics alone do not ensure.
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int bin = int(tid); bin < BINS; bin += THREADS) {
    Tally tally = load_bin(&words[0], bin);
    if (tally.count != 0) add_to_bin(histograms + row * HISTOGRAM_WORDS, bin, tally);
  }
}

// Draws among a slice's tokens that are surely kept, and apart from them among those that may be.
// It lists the undecided ones, in no fixed order.
[[kernel, max_total_threads_per_threadgroup(BOUND(THREADS))]] void sample_draw(
    device const T* logits,
    device const bool* seen,
    device const Settings* all_settings,
    device const Winner* maxima,
    device atomic_uint* histograms,
    device Winner* sure_winners,
    device Winner* unsure_winners,
    device Decided* all_decided,
    device int* undecided,
    device atomic_uint* undecided_counts,
    constant Shape& shape,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Tally tallies[THREADS / LANES];
  threadgroup Cut cuts[3];
  threadgroup Winner sure_partials[THREADS / LANES];
  threadgroup Winner unsure_partials[THREADS / LANES];
  uint part = first_group + group;
  long row = part / uint(shape.slices);
  int slice = int(part % uint(shape.slices));
  Settings settings = all_settings[row];
  if (!settings.draws) return;

  float gaps[TOKENS];
  load_gaps(gaps, logits, seen, maxima, settings, shape, row, slice, tid);
  // Bins before `first` are kept, and those after `last` are not.
  int first = BINS, last = BINS - 1;
  if (settings.truncates) {
    Tally none = {0, 0};
    Scan<THREADS> scan = scan_bins<THREADS>(histograms + row * HISTOGRAM_WORDS, tallies, tid);
    Cut k = find_cut<THREADS>(scan, none, Tally{~ulong(0), settings.top_k}, &cuts[0], tid);
    // Top-p takes a share of the top k's mass, of which only bounds are known so far.
    Cut low = find_cut<THREADS>(scan, none, goal_of(settings, k.before.mass), &cuts[1], tid);
    Cut high = find_cut<THREADS>(scan, none, goal_of(settings, k.through.mass), &cuts[2], tid);
    first = int(low.bin);
    last = int(high.bin);
    if (slice == 0 && tid == 0) {
      Tally before_k = low.before;
      if (last < k.bin) before_k = joined(before_k, without(k.before, high.through));
      all_decided[row] = Decided{before_k, low.before, k.through.mass};
    }

    uint listed = 0;
    REPEAT(i, TOKENS) {
      int bin = bin_of(gaps[i]);
      if ((bin >= first && bin <= last) || bin == k.bin) listed |= 1u << i;
    }
    uint count = popcount(listed), total = simd_sum(count), place = 0;
    if (tid % LANES == 0 && total != 0) {
      place = atomic_fetch_add_explicit(undecided_counts + row, total, memory_order_relaxed);
    }
    place = simd_broadcast_first(place) + simd_prefix_exclusive_sum(count);
    REPEAT(i, TOKENS) {
      if (listed >> i & 1u) undecided[row * shape.vocabulary + place++] = token_at(slice, i, tid);
    }
  }

  Winner sure = no_winner(), unsure = no_winner();
  REPEAT(i, TOKENS) {
    int bin = bin_of(gaps[i]);
    if (bin <= last) {
      Winner own = drawn(gaps[i], token_at(slice, i, tid), settings);
      if (bin < first) sure = better(own, sure);
      if (bin >= first) unsure = better(own, unsure);
    }
  }
  sure = threadgroup_winner<THREADS>(sure, sure_partials, tid);
  unsure = threadgroup_winner<THREADS>(unsure, unsure_partials, tid);
  if (tid != 0) return;
  sure_winners[part] = sure;
  unsure_winners[part] = unsure;
}

// Joins the slices. If an undecided token has drawn best, it finds the exact cuts in their list.
[[kernel, max_total_threads_per_threadgroup(BOUND(THREADS))]] void sample_choose(
    device const T* logits,
    device const bool* seen,
    device const Settings* all_settings,
    device const Winner* maxima,
    device const Softmax* softmaxes,
    device const Winner* sure_winners,
    device const Winner* unsure_winners,
    device const Decided* all_decided,
    device const int* undecided,
    device const uint* undecided_counts,
    device int* tokens,
    device float* log_probs,
    constant Shape& shape,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint words[HISTOGRAM_WORDS];
  threadgroup Tally tallies[THREADS / LANES];
  threadgroup Cut shared_cut[1];
  threadgroup Winner partials[THREADS / LANES];
  long row = first_group + group, start = row * shape.vocabulary, parts = row * shape.slices;
  Settings settings = all_settings[row];

  float m = -FLT_MAX, d = 0.0f;
  for (int i = int(tid % LANES); i < shape.slices; i += LANES) m = max(m, softmaxes[parts + i].m);
  m = simd_max(m);
  for (int i = int(tid % LANES); i < shape.slices; i += LANES) {
    d += softmaxes[parts + i].d * exp_minus_abs(softmaxes[parts + i].m - m);
  }
  d = simd_sum(d);
  bool is_sound = settings.is_valid && d > 0.0f;

  Winner winner = row_winner(maxima + parts, shape.slices, tid), rival = no_winner();
  float best = winner.value;
  if (settings.draws) {
    winner = row_winner(sure_winners + parts, shape.slices, tid);
    rival = row_winner(unsure_winners + parts, shape.slices, tid);
  }
  if (is_sound && beats(rival, winner)) {
    int count = int(undecided_counts[row]), shift = 0;
    Decided decided = all_decided[row];
    // The kept tokens are those whose keys, without their last `shift` bits, are at most this.
    ulong prefix = 0;
    // The first search finds top-k's cut and the mass before it, and the second top-p's.
    int searches = settings.top_p < 1.0f ? 2 : 1;
    for (int search = settings.has_top_k ? 0 : 1; search < searches; ++search) {
      Tally base = decided.before_k, goal = {~ulong(0), settings.top_k};
      if (search == 1) {
        base = decided.before_p;
        goal = goal_of(settings, decided.mass);
      }
      prefix = 0;
      for (shift = 60 - DIGIT_BITS;; shift -= DIGIT_BITS) {
        clear_bins<THREADS>(&words[0], tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (int i = int(tid); i < count; i += THREADS) {
          int token = undecided[start + i];
          long at = start + token;
          float score = score_of(float(logits[at]), settings.penalty, seen, at);
          ulong digits = rank_key(score, token) >> shift;
          if (digits >> DIGIT_BITS != prefix) continue;
          add_to_bin(&words[0], int(digits % BINS), tally_of(gap_of(score, best, settings)));
        }
        // Needed: the bins are read when complete, which atomics alone do not ensure.
        threadgroup_barrier(mem_flags::mem_threadgroup);
        Scan<THREADS> scan = scan_bins<THREADS>(&words[0], tallies, tid);
        Cut cut = find_cut<THREADS>(scan, base, goal, &shared_cut[0], tid);
        prefix = prefix << DIGIT_BITS | ulong(cut.bin);
        base = cut.before;
        decided.mass = cut.through.mass;
        if (shift == 0 || cut.through.count - cut.before.count <= 1) break;
      }
    }
    for (int i = int(tid); i < count; i += THREADS) {
      int token = undecided[start + i];
      float score = score_of(float(logits[start + token]), settings.penalty, seen, start + token);
      if (rank_key(score, token) >> shift > prefix) continue;
      winner = better(drawn(gap_of(score, best, settings), token, settings), winner);
    }
    winner = threadgroup_winner<THREADS>(winner, partials, tid);
  }
  if (tid != 0) return;
  is_sound = is_sound && winner.token < shape.vocabulary;
  tokens[row] = is_sound ? winner.token : -1;
  log_probs[row] = is_sound ? (float(logits[start + winner.token]) - m) - log(d) : NAN;
}
