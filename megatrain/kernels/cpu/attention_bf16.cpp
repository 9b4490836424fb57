// Attention in bf16, for CPUs with AVX-512 BF16. native_attention.py builds it.
//
// The dot-product instruction takes its operands as pairs of neighbours along the summed axis, held in one
// 32-bit word.
#include <immintrin.h>

#include "attention_tiles.h"

namespace {

using Half = uint16_t;
using Pair = uint32_t;

constexpr int LANES = 16, ROWS = 4;

// Of one head, zero-padded.
struct KeyTile : Tile {
  Pair *keys, *values, *paired;  // `paired` has neighbouring tokens interleaved: values forward, keys backward
};

template <int VECTORS>
inline void multiply_strip(float* c, Index c_row, const Pair* a, Index a_row, Index a_step, const Pair* b,
                           Index b_step, int rows, int steps, bool add) {
  for (int row = 0; row < rows; row += ROWS) {
    __m512 sums[ROWS][VECTORS];
    for (int r = 0; r < ROWS; r++)
      for (int v = 0; v < VECTORS; v++)
        sums[r][v] = add ? _mm512_loadu_ps(c + (row + r) * c_row + v * LANES) : _mm512_setzero_ps();
    for (int step = 0; step < steps; step++) {
      __m512i right[VECTORS];
      for (int v = 0; v < VECTORS; v++) right[v] = _mm512_loadu_si512(b + step * b_step + v * LANES);
      for (int r = 0; r < ROWS; r++) {
        __m512i left = _mm512_set1_epi32(a[(row + r) * a_row + step * a_step]);
        for (int v = 0; v < VECTORS; v++)
          sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)right[v], (__m512bh)left);
      }
    }
    for (int r = 0; r < ROWS; r++)
      for (int v = 0; v < VECTORS; v++) _mm512_storeu_ps(c + (row + r) * c_row + v * LANES, sums[r][v]);
  }
}

// c (+)= a b, over `steps` pairs. Rows round up to ROWS and columns to LANES; `b` and `c` are `width` wide.
void multiply(float* c, const Pair* a, Index a_row, Index a_step, const Pair* b, Index width, int rows,
              int columns, int steps, bool add) {
  constexpr decltype(&multiply_strip<1>) strips[] = {multiply_strip<1>, multiply_strip<2>, multiply_strip<3>,
                                                     multiply_strip<4>};
  for (int column = 0; column < columns; column += TILE) {
    int vectors = (std::min(TILE, columns - column) + LANES - 1) / LANES;
    strips[vectors - 1](c + column, width, a, a_row, a_step, b + column, width, rows, steps, add);
  }
}

inline __m512 power_of_two(__mmask16 visible, __m512 x) {
  x = _mm512_max_ps(_mm512_set1_ps(-120), x);  // In this order a NaN survives.
  __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), f = x - whole;
  __m512 series = (((f * 0.00961813f + 0.05550411f) * f + 0.24022651f) * f + 0.69314718f) * f + 1.0f;
  return _mm512_maskz_scalef_ps(visible, series, whole);
}

inline __m256i to_halves(__m512 x) { return (__m256i)_mm512_cvtneps_pbh(x); }

inline __m512i interleave(__m256i even, __m256i odd) {
  return _mm512_cvtepu16_epi32(even) | _mm512_slli_epi32(_mm512_cvtepu16_epi32(odd), 16);
}

inline __m512 to_floats(const Half* x) {
  return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)x)), 16);
}

void copy_rows(Pair* out, const Half* rows, Index stride, int count, int size) {
  for (int row = 0; row < count; row++) std::copy_n((const Pair*)(rows + row * stride), size / 2, out + row * size / 2);
  std::fill(out + count * size / 2, out + TILE * size / 2, 0);
}

void interleave_rows(Pair* out, const Pair* rows, int size) {
  for (int row = 0; row < TILE; row += 2)
    for (int d = 0; d < size; d += LANES) {
      auto at = [&](int r) { return _mm256_loadu_si256((const __m256i*)(rows + (r * size + d) / 2)); };
      _mm512_storeu_si512(out + row / 2 * size + d, interleave(at(row), at(row + 1)));
    }
}

void transpose_rows(Pair* out, const Pair* rows, int size) {
  for (int row = 0; row < TILE; row++)
    for (int d = 0; d < size / 2; d++) out[d * TILE + row] = rows[row * size / 2 + d];
}

class Worker : public Tiling<Half, KeyTile> {
 public:
  using Tiling::Tiling;

 private:
  void load_keys() override {
    Index words = TILE * size / 2;
    packed.resize(tiles.size() * 3 * words + LANES);
    Pair* next = aligned(packed.data());
    for (KeyTile& tile : tiles) {
      tile.keys = next, tile.values = next + words, tile.paired = next + 2 * words, next += 3 * words;
      Index offset = key_offset_of(tile.token);
      copy_rows(tile.keys, p.key + offset, p.key_heads * size, tile.count, size);
      copy_rows(tile.values, p.value + offset, p.key_heads * size, tile.count, size);
      interleave_rows(tile.paired, backward ? tile.keys : tile.values, size);
    }
  }

  // Which of the 16 queries from `column` on see the key in `row`.
  __mmask16 visible(const KeyTile& queries, int column, const KeyTile& keys, int row) const {
    Index first = keys.position + row - queries.position - column;
    auto from = [](Index lane) { return 0xFFFFu << std::clamp<Index>(lane, 0, LANES); };
    return row < keys.count ? from(first) & (p.window ? ~from(first + p.window) : ~0u) : 0;
  }

  void store_rows(Half* out, const KeyTile& queries, const float* factors) {
    for (int row = 0; row < queries.count; row++)
      for (int d = 0; d < size; d += LANES)
        _mm256_storeu_si256((__m256i*)(out + offset_of(queries.token + row) + d),
                            to_halves(_mm512_load_ps(totals + row * size + d) * factors[row]));
  }

  void attend(const KeyTile& queries) override {
    alignas(64) float maxima[TILE], sums[TILE] = {}, factors[TILE];
    std::fill_n(maxima, TILE, HIDDEN);
    std::fill_n(totals, TILE * size, 0);
    copy_rows(rows, p.query + offset_of(queries.token), p.heads * size, queries.count, size);
    transpose_rows(query_columns, rows, size);
    for (const KeyTile* keys : seen) {
      multiply(scores, keys->keys, size / 2, 1, query_columns, TILE, keys->count, queries.count, size / 2, false);
      for (int column = 0; column < queries.count; column += LANES)
        update_softmax(queries, column, *keys, maxima + column, sums + column, factors + column);
      for (int row = 0; row < queries.count; row++)
        if (factors[row] != 1)
          for (int d = 0; d < size; d += LANES) *(__m512*)(totals + row * size + d) *= factors[row];
      multiply(totals, paired_weights, 1, TILE, keys->paired, size, queries.count, size, (keys->count + 1) / 2, true);
    }
    for (int row = 0; row < queries.count; row++) {
      factors[row] = 1 / sums[row];
      p.log_sums[head * p.tokens + queries.token + row] = maxima[row] + __builtin_log2f(sums[row]);
    }
    store_rows(p.output, queries, factors);
  }

  void update_softmax(const KeyTile& queries, int column, const KeyTile& keys, float* maxima, float* sums, float* factors) {
    const float scale = p.scale * LOG2_E;
    const bool whole = is_whole(queries, keys);
    auto mask = [&](int row) -> __mmask16 { return whole ? 0xFFFF : visible(queries, column, keys, row); };
    auto score = [&](int row) { return _mm512_load_ps(scores + row * TILE + column) * scale; };
    __m512 before = _mm512_load_ps(maxima), even = before, odd = before, sum = _mm512_setzero_ps();
    for (int row = 0; row < keys.count; row += 2) {
      even = _mm512_mask_max_ps(even, mask(row), even, score(row));
      odd = _mm512_mask_max_ps(odd, mask(row + 1), odd, score(row + 1));
    }
    __m512 maximum = _mm512_max_ps(even, odd), factor = power_of_two(0xFFFF, before - maximum);
    for (int row = 0; row < keys.count; row += 2) {
      even = power_of_two(mask(row), score(row) - maximum);
      odd = power_of_two(mask(row + 1), score(row + 1) - maximum);
      sum += even + odd;
      _mm512_store_si512(paired_weights + row / 2 * TILE + column, interleave(to_halves(even), to_halves(odd)));
    }
    _mm512_store_ps(maxima, maximum);
    _mm512_store_ps(sums, _mm512_load_ps(sums) * factor + sum);
    _mm512_store_ps(factors, factor);
  }

  void differentiate(const KeyTile& queries) override {
    // Lanes past the last query have zero gradients, and an infinite denominator keeps their weights finite.
    alignas(64) float log_sums[TILE], means[TILE] = {}, factors[TILE];
    std::fill_n(log_sums, TILE, -HIDDEN);
    std::fill_n(factors, TILE, p.scale);
    for (int row = 0; row < queries.count; row++) {
      __m512 sum = _mm512_setzero_ps();
      for (Index at = offset_of(queries.token + row), end = at + size; at < end; at += LANES)
        sum += to_floats(p.output + at) * to_floats(p.grad_output + at);
      means[row] = _mm512_reduce_add_ps(sum);
      log_sums[row] = p.log_sums[head * p.tokens + queries.token + row];
    }
    load_both_ways(p.query, queries, query_columns, paired_queries);
    load_both_ways(p.grad_output, queries, grad_columns, paired_grads);
    std::fill_n(totals, TILE * size, 0);
    const int query_pairs = (queries.count + 1) / 2;
    for (const KeyTile* keys : seen) {
      multiply(scores, keys->keys, size / 2, 1, query_columns, TILE, keys->count, queries.count, size / 2, false);
      multiply(grad_weights, keys->values, size / 2, 1, grad_columns, TILE, keys->count, queries.count, size / 2, false);
      for (int column = 0; column < queries.count; column += LANES)
        differentiate_softmax(queries, column, *keys, _mm512_load_ps(log_sums + column), _mm512_load_ps(means + column));
      float *grad_keys = gradients_of(*keys), *grad_values = grad_keys + TILE * size;
      multiply(grad_values, weights, TILE / 2, 1, paired_grads, size, keys->count, size, query_pairs, true);
      multiply(grad_keys, grad_scores, TILE / 2, 1, paired_queries, size, keys->count, size, query_pairs, true);
      multiply(totals, paired_weights, 1, TILE, keys->paired, size, queries.count, size, (keys->count + 1) / 2, true);
    }
    store_rows(p.grad_query, queries, factors);
  }

  void load_both_ways(const Half* tensor, const KeyTile& queries, Pair* columns, Pair* paired) {
    copy_rows(rows, tensor + offset_of(queries.token), p.heads * size, queries.count, size);
    transpose_rows(columns, rows, size);
    interleave_rows(paired, rows, size);
  }

  void differentiate_softmax(const KeyTile& queries, int column, const KeyTile& keys, __m512 log_sum, __m512 mean) {
    const float scale = p.scale * LOG2_E;
    const bool whole = is_whole(queries, keys);
    auto one_row = [&](int row) {
      int at = row * TILE + column;
      __mmask16 mask = whole ? 0xFFFF : visible(queries, column, keys, row);
      __m512 weight = power_of_two(mask, _mm512_load_ps(scores + at) * scale - log_sum);
      __m256i grad = to_halves(weight * (_mm512_load_ps(grad_weights + at) - mean));
      _mm256_store_si256((__m256i*)(weights + at / 2), to_halves(weight));
      _mm256_store_si256((__m256i*)(grad_scores + at / 2), grad);
      return grad;
    };
    for (int row = 0; row < keys.count; row += 2)
      _mm512_store_si512(paired_weights + row / 2 * TILE + column, interleave(one_row(row), one_row(row + 1)));
  }

  std::vector<Pair> packed;
  alignas(64) float scores[TILE * TILE] = {}, grad_weights[TILE * TILE] = {}, totals[TILE * MAX_HEAD];
  alignas(64) Pair weights[TILE * TILE / 2] = {}, grad_scores[TILE * TILE / 2] = {}, paired_weights[TILE * TILE / 2] = {};
  alignas(64) Pair rows[TILE * MAX_HEAD / 2], query_columns[TILE * MAX_HEAD / 2], grad_columns[TILE * MAX_HEAD / 2];
  alignas(64) Pair paired_queries[TILE * MAX_HEAD / 2], paired_grads[TILE * MAX_HEAD / 2];
};

}  // namespace

extern "C" void attention(const Problem<Half>* problem, bool backward) { run_all_heads<Worker>(problem, backward); }
