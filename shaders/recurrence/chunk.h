// What the kernels of a chunked linear recurrence pass to one another.
//
// The chunkwise form is that of GLA (Yang et al., arXiv 2312.06635), and the arrows are those of
// Gated DeltaNet (Yang et al., arXiv 2412.06464). For a chunk that starts from the state S:
//
//   ←Q, ←K   q and k, decayed from the chunk's start to their token  (q_from_start, k_from_start)
//   →K       k, decayed from its token to the chunk's end            (k_to_end)
//   γ        the decay across the whole chunk
//   Aqk      the scores q_i·k_j for j ≤ i, each decayed from token j to token i
//
//   O = ←Q S + Aqk V_new        S' = γS + →Kᵀ V_new
//
// Each recurrence has its own V_new. A decayed q or k is a matrix of T times a float for each row.
// With a scalar gate per token, the matrix is q or k itself, so nothing is rounded. With a gate per
// channel, it is a copy that already includes the decays.
#pragma once

#include "lib/saved_fragment.h"
#include "recurrence/decay.h"
#include "recurrence/packed_vector.h"
#include "recurrence/tokens.h"

namespace recurrence {

// The state is saved for the backward pass once per group of this many chunks.
CONSTANT int GROUP_CHUNKS = 4;
CONSTANT int GROUP_TOKENS = GROUP_CHUNKS * CHUNK;

// A chunk's workspace is a float matrix of 16 columns. These are the first rows of its parts.
CONSTANT int AQK = 0;
CONSTANT int DECAY_FROM_START = 16;  // 1 with a gate per channel
CONSTANT int DECAY_TO_END = 17;      // 1 with a gate per channel
CONSTANT int Q_SCALE = 18;           // `scale`, over |q| if q is normalised; 0 for padding
CONSTANT int K_SCALE = 19;           // the same for k, without `scale`
CONSTANT int BETA = 20;              // the weight of each token's write; 0 for padding
CONSTANT int GATE = 21;              // the token's log gate, or what it adds to each channel's
CONSTANT int VALID = 22;             // 1, or 0 for padding
CONSTANT int VALID_COUNT = 23;       // the sum of that row
CONSTANT int CHUNK_DECAY = 24;       // γ: one row for all channels, or one for each key tile

METAL_FUNC int chunk_count(Head head) { return ceil_div(head.shape.length, CHUNK); }
METAL_FUNC int group_count(Head head) { return ceil_div(head.shape.length, GROUP_TOKENS); }

// The key channels are cut into tiles of 16. IS_ALIGNED says that the key width is a multiple of
// eight. The workspace ends with MATRICES 16x16 matrices, which are the recurrence's own.
template <typename Element, int KEY_TILE_COUNT, bool IS_PER_CHANNEL, bool IS_ALIGNED, int MATRICES>
struct ChunkLayout {
  using T = Element;
  using Keys = Matrix<const Element, IS_ALIGNED>;
  CONSTANT int KEY_TILES = KEY_TILE_COUNT;
  CONSTANT bool PER_CHANNEL = IS_PER_CHANNEL;
  // Only the delta rule has any.
  CONSTANT bool DELTA = MATRICES > 0;
  CONSTANT int COMMON_ROWS = CHUNK_DECAY + (PER_CHANNEL ? KEY_TILES : 1);
  CONSTANT int ROWS = COMMON_ROWS + MATRICES * CHUNK;

  METAL_FUNC static int decay_row(int tile) { return CHUNK_DECAY + (PER_CHANNEL ? tile : 0); }
  METAL_FUNC static constexpr int matrix_row(int matrix) { return COMMON_ROWS + matrix * CHUNK; }

  template <typename E>
  METAL_FUNC static Matrix<E, true> workspace_of(device E* workspaces, Head head, int chunk) {
    long index = head.index * chunk_count(head) + chunk;
    return {workspaces + index * (ROWS * CHUNK), CHUNK, ROWS, CHUNK};
  }

  // The matrix of a head's ←Q, ←K or →K.
  METAL_FUNC static Keys decayed_of(device const Element* array, Head head) {
    return PER_CHANNEL ? tokens_of<IS_ALIGNED>(array, head, head.shape.key_width)
                       : keys_of<IS_ALIGNED>(array, head);
  }
};

struct GroupIndex {
  Head head;
  int group;
};

// For a grid with one threadgroup per chunk group of HEADS heads, of which this gives the first.
// Heads vary fastest, as they do in memory.
template <int HEADS = 1>
METAL_FUNC GroupIndex group_at(Shape shape, uint index) {
  uint across = uint(shape.heads) / HEADS, groups = ceil_div(shape.length, GROUP_TOKENS);
  long row = long(index / across / groups);
  int number = int(index % across) * HEADS;
  return {{shape, row * shape.heads + number, row, number}, int(index / across % groups)};
}

// The element of a ChunkTile that has these slots among Rows and Columns.
METAL_FUNC int element_at(int row, int column) { return column / 2 * 4 + row * 2 + column % 2; }

// The order of the key channels matters to no product. So, outside the scans, a lane's four columns
// of a key tile stand for adjacent channels, which it moves in one access. This is the first.
METAL_FUNC int first_channel(uint lane) { return 2 * lane_column(lane); }

// Loads TILES tiles of a chunk's key channels. With two, a lane takes eight adjacent channels.
// Tokens that are not `valid` give zeros, since padding may hold NaN.
template <int TILES = 1, typename E, bool ALIGNED>
METAL_FUNC void load_key_tiles(thread ChunkTile* tiles, Matrix<const E, ALIGNED> source, int chunk,
                               int key_tile, thread const Rows& valid, uint lane) {
  source = window(source, chunk * CHUNK, key_tile * FRAGMENT);
  EACH(slot, valid) {
    int row = slot_row(slot, lane), channel = TILES * first_channel(lane);
    PackedVector<E, 4 * TILES> zeros = {}, packed = load_vector<4 * TILES, ALIGNED>(
        source.data + (row * source.stride + channel), elements_from(source, row, channel));
    if (valid.element[slot] == 0.0f) packed = zeros;
    REPEAT(i, 4 * TILES) tiles[i / 4].element[element_at(slot, i % 4)] = element_of(packed, i);
  }
}

template <typename E, bool ALIGNED>
METAL_FUNC void store_key_tile(Matrix<E, ALIGNED> destination, int chunk, int key_tile,
                               thread const ChunkTile& tile, uint lane) {
  destination = window(destination, chunk * CHUNK, key_tile * FRAGMENT);
  REPEAT(slot, 2) {
    int row = slot_row(slot, lane), channel = first_channel(lane);
    Pack<float, 4> values;
    EACH(i, values) values.element[i] = tile.element[element_at(slot, i)];
    store_vector<ALIGNED>(destination.data + (row * destination.stride + channel), values,
                          elements_from(destination, row, channel));
  }
}

// One tile of per-channel log gates. `resets` is FORGET where a document starts, and else zero.
template <typename E, bool ALIGNED>
METAL_FUNC void load_gates(thread ChunkTile& gates, Matrix<const E, ALIGNED> g, int chunk,
                           int key_tile, thread const Rows& valid, thread const Rows& resets,
                           uint lane) {
  load_key_tiles(&gates, g, chunk, key_tile, valid, lane);
  EACH(e, gates) {
    gates.element[e] = log2_gate(gates.element[e]) + resets.element[row_slot(gates, e)];
  }
}

// The scans save tiles for the backward pass in fragment order.

// Where a chunk's [16, V] matrix starts. It has one fragment for each value tile.
METAL_FUNC long saved_chunk_offset(Head head, int chunk, int value_tiles) {
  return (head.index * group_count(head) * GROUP_CHUNKS + chunk) * value_tiles * FRAGMENT_SIZE;
}

// Where S or dS at the start of a group is saved. For each key tile there is a [value, key]
// fragment for each value tile. dS is also saved after the last group.
METAL_FUNC long saved_state_offset(Head head, int group, bool is_gradient, int key_tiles,
                                   int value_tiles) {
  long index = head.index * (group_count(head) + (is_gradient ? 1 : 0)) + group;
  return index * key_tiles * value_tiles * FRAGMENT_SIZE;
}

template <typename T>
METAL_FUNC ChunkTile load_saved_tile(device const T* fragment_data, uint lane) {
  PackedVector<T, 8> packed = load_vector<8, true>(fragment_data + 8 * lane, 8);
  ChunkTile tile;
  EACH(e, tile) tile.element[e] = element_of(packed, e);
  return tile;
}

}  // namespace recurrence
