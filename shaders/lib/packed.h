// Reads weights that are packed in MLX's layout. A row is one little-endian stream of codes, and
// each group of adjacent codes shares a scale.
#pragma once

#include "lib/widen.h"

namespace packed {

// A weight is scale * code + bias, or else a small float times a scale: in E8M0 for mode 1, or E4M3.
CONSTANT int AFFINE = 0;
CONSTANT int NVFP4 = 2;

template <int MODE_, int BITS_, int GROUP_, typename Scale_>
struct Format {
  CONSTANT int MODE = MODE_;
  CONSTANT int BITS = BITS_;
  CONSTANT int GROUP = GROUP_;
  using Scale = Scale_;
};

// The last `columns` of each of `rows` rows, which are `stride` weights long. The pointers are at
// the start of the first row. Only affine weights read `biases`.
template <typename F>
struct Weights {
  device const uint* data;
  device const typename F::Scale* scales;
  device const typename F::Scale* biases;
  int stride;
  int rows;
  int columns;
};

// The part of a matrix from (row, column) on.
template <typename F>
METAL_FUNC Weights<F> window(Weights<F> w, long row, int column) {
  long groups = row * (w.stride / F::GROUP);
  return {w.data + groups * (F::GROUP * F::BITS / 32),
          w.scales + groups,
          w.biases + groups,
          w.stride,
          w.rows - int(row),
          w.columns - column};
}

// N adjacent codes of one group, where N is 8, 16 or 32.
template <typename F, int N>
struct Run {
  uint words[(N * F::BITS + 31) / 32];
  float scale;
  float bias;
};

// E2M1 and E4M3 are halves with fewer bits, once their smaller exponent bias is made up for.
template <int BITS>
METAL_FUNC float small_float(uint code) {
  uint sign = code >> (BITS - 1), size = code & ((1u << (BITS - 1)) - 1);
  float value = widen(as_type<half>(ushort(sign << 15 | size << (BITS == 4 ? 9 : 7))));
  if (BITS == 4) return value * 16384.0f;
  return size == 0x7fu ? NAN : value * 256.0f;
}

template <typename F>
METAL_FUNC float scale_of(uchar byte) {
  if (F::MODE == NVFP4) return small_float<8>(byte);
  return byte == 0xff ? NAN : as_type<float>(uint(byte) << 23);
}

template <typename F, typename Float>
METAL_FUNC float scale_of(Float stored) {
  return widen(stored);
}

// In as few accesses as the run's alignment allows.
template <typename Unit, typename F, int N>
METAL_FUNC void load_codes(thread Run<F, N>& run, device const uint* data, uint index) {
  constexpr int COUNT = N * F::BITS / 8 / sizeof(Unit), IN_WORD = 4 / sizeof(Unit);
  constexpr int TOGETHER = COUNT & -COUNT;
  using Line = Pack<Unit, TOGETHER>;
  device const Line* lines = reinterpret_cast<device const Line*>(data) + index * (COUNT / TOGETHER);
  REPEAT(i, (N * F::BITS + 31) / 32) run.words[i] = 0;
  REPEAT(part, COUNT / TOGETHER) {
    Line line = lines[part];
    REPEAT(j, TOGETHER) {
      int i = part * TOGETHER + j;
      run.words[i / IN_WORD] |= uint(line.element[j]) << (i % IN_WORD * (32 / IN_WORD));
    }
  }
}

// Runs are numbered along the first row and on into the next.
template <typename F, int N>
METAL_FUNC void load(thread Run<F, N>& run, Weights<F> w, uint index) {
  using Narrow = conditional_t<N * F::BITS % 16 == 0, ushort, uchar>;
  load_codes<conditional_t<N * F::BITS % 32 == 0, uint, Narrow>>(run, w.data, index);
  run.scale = scale_of<F>(w.scales[index / (F::GROUP / N)]);
  run.bias = F::MODE == AFFINE ? scale_of<F>(w.biases[index / (F::GROUP / N)]) : 0.0f;
}

// `count` codes from the `first` on, moved to start at bit `to`. The other bits are arbitrary.
template <typename F, int N>
METAL_FUNC uint moved(thread const Run<F, N>& run, int first, int count, int to) {
  constexpr int LAST = (N * F::BITS - 1) / 32;
  int word = first * F::BITS / 32, bit = first * F::BITS % 32;
  uint low = bit >= to ? run.words[word] >> (bit - to) : run.words[word] << (to - bit);
  if (bit + count * F::BITS <= 32) return low;
  return low | run.words[word < LAST ? word + 1 : LAST] << (32 - bit + to);
}

// Weight i of the run, but for its scale and bias.
template <typename F, int N>
METAL_FUNC float element(thread const Run<F, N>& run, int i) {
  uint code = moved(run, i, 1, 0) & ((1u << F::BITS) - 1);
  // Converting an integer is slow, and one in the fraction of 2^23 is a float already.
  if (F::MODE == AFFINE) return as_type<float>(code | 0x4b000000u) - 8388608.0f;
  return small_float<F::BITS == 4 ? 4 : 8>(code);
}

// The eight weights from (row, column) on, where `column` is a multiple of eight.
template <typename T, typename F>
METAL_FUNC Pack<T, 8> unpack(Weights<F> w, int row, int column) {
  Run<F, 8> run;
  load(run, window(w, row, 0), uint(w.stride - w.columns + column) / 8);
  Pack<T, 8> values;
  REPEAT(i, 8) {
    float scaled = element(run, i) * run.scale;
    values.element[i] = cast_to<T>(F::MODE == AFFINE ? scaled + run.bias : scaled);
  }
  return values;
}

// Adds a lane's share of x times the first COLUMNS rows of `w` to sums[row * COLUMNS + column].
// Lanes take runs of N in turn. `x.load` gives floats from a row of x, which is stored as T.
//
// No affine code is converted. It is masked into the fraction of 1.0, where it is worth
// code * 2^-place, and x is multiplied by 2^place once for all the columns. The codes of a cluster
// share one shift, at the price of some low bits of the sum, which only a 16-bit T can spare.
template <typename T, int ROWS, int COLUMNS, int N, typename F, typename Rows>
METAL_FUNC void dot(thread Sums<ROWS * COLUMNS>& sums, Rows x, Weights<F> w, uint lane) {
  constexpr int CLUSTER = sizeof(T) == 2 ? 12 / F::BITS : 1;
  constexpr bool IS_AFFINE = F::MODE == AFFINE;
  uint count = uint(w.stride / N);
  for (uint k = lane; k < count; k += LANES) {
    Run<F, N> runs[COLUMNS];
    // Columns past the end repeat the last, which keeps branches out of the loop.
    REPEAT(c, COLUMNS) load(runs[c], w, uint(min(c, w.rows - 1)) * count + k);
    Sums<ROWS * COLUMNS> dots = {};
    Sums<ROWS> totals = {}, ones = {};
    REPEAT(part, N / 8) {
      Pack<float, 8> xs[ROWS];
      REPEAT(row, ROWS) x.load(xs[row], row, int(k) * N + 8 * part);
      REPEAT(i, 8) {
        int first = i / CLUSTER * CLUSTER, size = first + CLUSTER < 8 ? CLUSTER : 8 - first;
        int place = (size - (i - first)) * F::BITS;
        REPEAT(row, IS_AFFINE ? ROWS : 0) {
          totals.element[row] += xs[row].element[i];
          xs[row].element[i] *= float(1 << place);
          ones.element[row] += xs[row].element[i];
        }
        REPEAT(c, COLUMNS) {
          uint bits = moved(runs[c], 8 * part + first, size, 23 - size * F::BITS);
          uint fraction = bits & ((1u << F::BITS) - 1) << (23 - place);
          float weight =
              IS_AFFINE ? as_type<float>(fraction | 0x3f800000u) : element(runs[c], 8 * part + i);
          REPEAT(row, ROWS) dots.element[row * COLUMNS + c] += xs[row].element[i] * weight;
        }
      }
    }
    EACH(i, dots) {
      sums.element[i] += runs[i % COLUMNS].scale * (dots.element[i] - ones.element[i / COLUMNS]);
      if (IS_AFFINE) sums.element[i] += runs[i % COLUMNS].bias * totals.element[i / COLUMNS];
    }
  }
}

}  // namespace packed
