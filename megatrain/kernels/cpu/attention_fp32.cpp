// Attention in fp32, for CPUs with AVX2 or AVX-512. native_attention.py builds it.
#include "attention_tiles.h"

namespace {

// A strip of ROWS x WIDEST vectors is summed in half of the registers.
#ifdef __AVX512F__
constexpr int LANES = 16, WIDEST = 4;
#else
constexpr int LANES = 8, WIDEST = 2;
#endif
constexpr int ROWS = 4;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Integers = int __attribute__((vector_size(4 * LANES)));

inline Floats& at(float* place) { return *(Floats*)place; }

// Of one head, zero-padded.
struct KeyTile : Tile {
  float *keys, *values;
};

template <int VECTORS>
inline void multiply_strip(float* c, const float* a, Index a_row, Index a_step, float* b, Index width, int rows,
                           int steps, bool add) {
  for (int row = 0; row < rows; row += ROWS) {
    Floats sums[ROWS][VECTORS] = {};
    for (int step = 0; step < steps; step++)
#pragma GCC unroll 4
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) sums[r][v] += a[(row + r) * a_row + step * a_step] * at(b + step * width + v * LANES);
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) {
        Floats& out = at(c + (row + r) * width + v * LANES);
        out = add ? out + sums[r][v] : sums[r][v];
      }
  }
}

// c (+)= a b. Rows round up to ROWS and columns to LANES; `b` and `c` are `width` wide.
void multiply(float* c, const float* a, Index a_row, Index a_step, float* b, Index width, int rows, int columns,
              int steps, bool add) {
  int column = 0;
  for (; columns - column > (WIDEST - 1) * LANES; column += WIDEST * LANES)
    multiply_strip<WIDEST>(c + column, a, a_row, a_step, b + column, width, rows, steps, add);
  for (; columns - column > LANES; column += 2 * LANES)
    multiply_strip<2>(c + column, a, a_row, a_step, b + column, width, rows, steps, add);
  if (column < columns) multiply_strip<1>(c + column, a, a_row, a_step, b + column, width, rows, steps, add);
}

// Zero far below 1, since subnormal numbers are slow. A NaN survives.
inline Floats power_of_two(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f;  // Added to x, it leaves the nearest integer in the lowest bits.
  Floats shifted = x + ROUNDER, f = x - (shifted - ROUNDER), series = f * 1.52527338e-5f + 1.54035304e-4f;
  for (float term : {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 2.40226507e-1f, 6.93147181e-1f, 1.0f})
    series = series * f + term;
  return x < -64 ? 0 : series * (Floats)(((Integers)shifted + 127) << 23);
}

class Worker : public Tiling<float, KeyTile> {
 public:
  using Tiling::Tiling;

 private:
  void load_keys() override {
    packed.resize(tiles.size() * 2 * TILE * size + 16);
    float* next = aligned(packed.data());
    for (KeyTile& tile : tiles) {
      tile.keys = next, tile.values = next + TILE * size, next += 2 * TILE * size;
      copy_rows(tile.keys, p.key + key_offset_of(tile.token), p.key_heads * size, tile.count);
      copy_rows(tile.values, p.value + key_offset_of(tile.token), p.key_heads * size, tile.count);
    }
  }

  void copy_rows(float* out, const float* rows, Index stride, int count) const {
    for (int row = 0; row < count; row++) std::copy_n(rows + row * stride, size, out + row * size);
    std::fill(out + count * size, out + TILE * size, 0);
  }

  void load_both_ways(const float* tensor, const Tile& queries, float* rows, float* columns, float factor) const {
    copy_rows(rows, tensor + offset_of(queries.token), p.heads * size, queries.count);
    for (int d = 0; d < size; d++)
      for (int row = 0; row < TILE; row++) columns[d * TILE + row] = rows[row * size + d] * factor;
  }

  void store_totals(float* out, const Tile& queries, const float* factors) const {
    for (int row = 0; row < queries.count; row++)
      for (int d = 0; d < size; d++) out[offset_of(queries.token + row) + d] = totals[d * TILE + row] * factors[row];
  }

  void score(const Tile& queries, const KeyTile& keys) {
    multiply(scores, keys.keys, size, 1, query_columns, TILE, keys.count, queries.count, size, false);
    if (is_whole(queries, keys)) return;
    for (int row = 0; row < keys.count; row++) {
      Index first = keys.position + row - queries.position;
      float* line = scores + row * TILE;
      std::fill(line, line + std::clamp<Index>(first, 0, TILE), HIDDEN);
      if (p.window) std::fill(line + std::clamp<Index>(first + p.window, 0, TILE), line + TILE, HIDDEN);
    }
  }

  void attend(const KeyTile& queries) override {
    alignas(64) float maxima[TILE], sums[TILE] = {};
    std::fill_n(maxima, TILE, HIDDEN / 2);
    std::fill_n(totals, TILE * size, 0);
    load_both_ways(p.query, queries, query_rows, query_columns, p.scale * LOG2_E);
    for (const KeyTile* keys : seen) {
      score(queries, *keys);
      for (int column = 0; column < queries.count; column += LANES)
        update_softmax(column, keys->count, at(maxima + column), at(sums + column));
      multiply(totals, keys->values, 1, size, scores, TILE, size, queries.count, keys->count, true);
    }
    for (int row = 0; row < queries.count; row++) {
      p.log_sums[head * p.tokens + queries.token + row] = maxima[row] + __builtin_log2f(sums[row]);
      sums[row] = 1 / sums[row];
    }
    store_totals(p.output, queries, sums);
  }

  void update_softmax(int column, int keys, Floats& maximum, Floats& sum) {
    Floats highest = maximum, added = {};
    for (int row = 0; row < keys; row++) {
      Floats next = at(scores + row * TILE + column);
      highest = next > highest ? next : highest;
    }
    for (int row = 0; row < keys; row++) {
      Floats& weight = at(scores + row * TILE + column);
      added += weight = power_of_two(weight - highest);
    }
    Floats factor = power_of_two(maximum - highest);
    for (int d = 0; d < size; d++) at(totals + d * TILE + column) *= factor;
    maximum = highest, sum = sum * factor + added;
  }

  void differentiate(const KeyTile& queries) override {
    alignas(64) float log_sums[TILE], means[TILE] = {}, factors[TILE];
    std::fill_n(log_sums, TILE, -HIDDEN);
    std::copy_n(p.log_sums + head * p.tokens + queries.token, queries.count, log_sums);
    std::fill_n(factors, TILE, p.scale);
    load_both_ways(p.output, queries, grad_rows, totals, 1);
    load_both_ways(p.grad_output, queries, grad_rows, grad_columns, 1);
    load_both_ways(p.query, queries, query_rows, query_columns, p.scale * LOG2_E);
    for (int d = 0; d < size; d++)
      for (int row = 0; row < TILE; row++) means[row] += totals[d * TILE + row] * grad_columns[d * TILE + row];
    std::fill_n(totals, TILE * size, 0);
    for (const KeyTile* keys : seen) {
      score(queries, *keys);
      multiply(grad_scores, keys->values, size, 1, grad_columns, TILE, keys->count, queries.count, size, false);
      for (int row = 0; row < keys->count; row++)
        for (int column = 0; column < queries.count; column += LANES) {
          Floats &weight = at(scores + row * TILE + column), &grad = at(grad_scores + row * TILE + column);
          weight = power_of_two(weight - at(log_sums + column));
          grad = weight * (grad - at(means + column));
        }
      float *grad_keys = gradients_of(*keys), *grad_values = grad_keys + TILE * size;
      multiply(grad_values, scores, TILE, 1, grad_rows, size, keys->count, size, queries.count, true);
      multiply(grad_keys, grad_scores, TILE, 1, query_rows, size, keys->count, size, queries.count, true);
      multiply(totals, keys->keys, 1, size, grad_scores, TILE, size, queries.count, keys->count, true);
    }
    store_totals(p.grad_query, queries, factors);
  }

  std::vector<float> packed;
  alignas(64) float scores[TILE * TILE] = {}, grad_scores[TILE * TILE] = {};
  alignas(64) float query_rows[TILE * MAX_HEAD], grad_rows[TILE * MAX_HEAD];
  // These have a column for each query.
  alignas(64) float query_columns[TILE * MAX_HEAD], grad_columns[TILE * MAX_HEAD], totals[TILE * MAX_HEAD];
};

}  // namespace

extern "C" void attention(const Problem<float>* problem, bool backward) { run_all_heads<Worker>(problem, backward); }
