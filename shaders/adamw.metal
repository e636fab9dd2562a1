// One AdamW step for one parameter, and the global gradient norm that may clip it.
//
// Constants: G and P (the gradient's and the parameter's types), PACK, THREADS, PACKS_EACH.
#include "lib/pack.h"
#include "lib/reduce.h"

using Values = Pack<float, PACK>;

// Each threadgroup leaves the sum of the squares of its part of the gradient.
[[kernel, max_total_threads_per_threadgroup(THREADS)]] void sum_squares(
    device const G* gradient,
    device float* sums,
    constant long& count,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float partials[THREADS / LANES];
  long part = first_group + group;
  float sum = 0.0f;
  REPEAT(turn, PACKS_EACH) {
    long start = ((part * PACKS_EACH + turn) * THREADS + tid) * PACK;
    // Reading the first pack again instead of branching lets all the loads be in flight together.
    Values g;
    load_pack(g, gradient + (start < count ? start : 0));
    EACH(i, g) sum += start < count ? g.element[i] * g.element[i] : 0.0f;
  }
  sum = threadgroup_sum<THREADS>(sum, partials, tid);
  if (tid == 0) sums[part] = sum;
}

struct Settings {
  long count;
  // 1 - b1 and 1 - b2 are given, since float32 could not form them accurately.
  float b1;
  float gain1;
  float b2;
  float gain2;
  float eps;
  float weight_decay;
  float clip_norm;
};

// `schedule` holds this step's learning rate and the two bias corrections.
[[kernel, max_total_threads_per_threadgroup(THREADS)]] void adamw_step(
    device const G* gradient,
    device const P* parameter,
    device const float* schedule,
    device const float* squared_norm,
    device float* mean,
    device float* variance,
    device G* update,
    constant Settings& settings,
    constant uint& first_group,
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  long start = (long(first_group + group) * THREADS + tid) * PACK;
  if (start >= settings.count) return;

  Values g, m, v, u, p = {};
  load_pack(g, gradient + start);
  load_pack(m, mean + start);
  load_pack(v, variance + start);
  if (settings.weight_decay != 0.0f) load_pack(p, parameter + start);
  if (settings.clip_norm > 0.0f) {
    float norm = sqrt(squared_norm[0]);
    if (!(norm < settings.clip_norm))
      EACH(i, g) g.element[i] = g.element[i] / norm * settings.clip_norm;
  }
  EACH(i, g) {
    m.element[i] = settings.b1 * m.element[i] + settings.gain1 * g.element[i];
    v.element[i] = settings.b2 * v.element[i] + settings.gain2 * g.element[i] * g.element[i];
    float direction =
        m.element[i] / schedule[1] / (sqrt(v.element[i] / schedule[2]) + settings.eps);
    u.element[i] = -schedule[0] * (direction + settings.weight_decay * p.element[i]);
  }
  store_pack(mean + start, m);
  store_pack(variance + start, v);
  store_pack(update + start, u);
}
