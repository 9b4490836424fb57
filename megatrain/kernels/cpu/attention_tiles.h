// Causal attention over packed segments: which tiles of keys each tile of queries sees, and on which thread.
//
// Scores exist one 64 x 64 tile at a time, transposed: a row for each key and a vector lane for each query,
// so the softmax never reduces across lanes. The kernels that include this do the arithmetic.
#include <algorithm>
#include <cstdint>
#include <vector>

namespace {

using Index = int64_t;

constexpr int TILE = 64, MAX_HEAD = 256;
constexpr float LOG2_E = 1.44269504f, HIDDEN = -1e30f;

struct Segment {
  Index start, end, prefix_start, prefix_end;
};

template <typename Number>
struct Problem {
  Index tokens, heads, key_heads, head_size, window, segment_count, threads;
  float scale;
  const Segment* segments;
  const Number *query, *key, *value;  // tokens x heads x head_size, as are the output and its gradient
  Number* output;
  float* log_sums;  // heads x tokens: the base-2 logarithm of each softmax's denominator
  const Number* grad_output;
  Number* grad_query;
  float *grad_key, *grad_value;  // for each query head, so that no two threads add to one place
};

// Up to TILE consecutive tokens of one segment.
struct Tile {
  Index token, position;
  int count;
};

template <typename T>
T* aligned(T* pointer) { return (T*)(((uintptr_t)pointer + 63) & ~(uintptr_t)63); }

// One head of a family: a segment, and those after it that have it as their prefix.
template <typename Number, typename KeyTile>
class Tiling {
 public:
  Tiling(const Problem<Number>& problem, bool backward) : p(problem), size(problem.head_size), backward(backward) {}

  void run(const Segment* first, const Segment* last, Index query_head) {
    head = query_head;
    tiles.clear();
    for (const Segment* s = first; s < last; s++)
      for (Index token = s->start; token < s->end; token += TILE)
        tiles.push_back({{token, token - s->start + s->prefix_end - s->prefix_start, (int)std::min<Index>(TILE, s->end - token)}});
    load_keys();
    if (backward) key_gradients.assign(tiles.size() * 2 * TILE * size + 16, 0);
    const KeyTile *own = tiles.data(), *prefix_end = own + tile_count(*first);
    for (const Segment* segment = first; segment < last; own += tile_count(*segment), segment++)
      for (const KeyTile* queries = own; queries < own + tile_count(*segment); queries++) {
        seen.clear();
        if (segment != first) see(tiles.data(), prefix_end, *queries);
        see(own, queries + 1, *queries);
        backward ? differentiate(*queries) : attend(*queries);
      }
    if (backward) store_key_gradients();
  }

 protected:
  virtual void load_keys() = 0;
  virtual void attend(const KeyTile& queries) = 0;
  virtual void differentiate(const KeyTile& queries) = 0;

  Index offset_of(Index token) const { return (token * p.heads + head) * size; }

  Index key_offset_of(Index token) const { return (token * p.key_heads + head / (p.heads / p.key_heads)) * size; }

  // The tile's keys', and after them its values'.
  float* gradients_of(const KeyTile& tile) { return aligned(key_gradients.data()) + (&tile - tiles.data()) * 2 * TILE * size; }

  bool is_whole(const Tile& queries, const Tile& keys) const {
    bool in_window = !p.window || queries.position + TILE - keys.position <= p.window;
    return keys.count == TILE && keys.position + TILE <= queries.position && in_window;
  }

  const Problem<Number>& p;
  const int size;
  const bool backward;
  Index head = 0;
  std::vector<KeyTile> tiles;
  std::vector<const KeyTile*> seen;

 private:
  static Index tile_count(const Segment& segment) { return (segment.end - segment.start + TILE - 1) / TILE; }

  void see(const KeyTile* first, const KeyTile* last, const KeyTile& queries) {
    for (const KeyTile* tile = first; tile < last; tile++)
      if (!p.window || queries.position - (tile->position + tile->count - 1) < p.window) seen.push_back(tile);
  }

  void store_key_gradients() {
    for (const KeyTile& tile : tiles)
      for (int row = 0; row < tile.count; row++) {
        const float* grad_key = gradients_of(tile) + row * size;
        for (int d = 0; d < size; d++) p.grad_key[offset_of(tile.token + row) + d] = grad_key[d] * p.scale;
        std::copy_n(grad_key + TILE * size, size, p.grad_value + offset_of(tile.token + row));
      }
  }

  std::vector<float> key_gradients;
};

template <typename Worker, typename Number>
void run_all_heads(const Problem<Number>* problem, bool backward) {
  std::vector<const Segment*> families;
  const Segment* end = problem->segments + problem->segment_count;
  for (const Segment* segment = problem->segments; segment < end; segment++)
    if (segment->prefix_end == segment->prefix_start) families.push_back(segment);
  const Index tasks = families.size() * problem->heads;
  families.push_back(end);
#pragma omp parallel num_threads(problem->threads)
  {
    Worker worker(*problem, backward);
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < tasks; task++)
      worker.run(families[task / problem->heads], families[task / problem->heads + 1], task % problem->heads);
  }
}

}  // namespace
