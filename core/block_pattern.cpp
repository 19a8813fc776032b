// What each rule draws.

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>
#include <heddle/core/attention/blocks.h>
#include <heddle/core/block_pattern.h>

#include <algorithm>
#include <set>

namespace heddle::patterns {
namespace {

// What a layout is asked for.
struct Request {
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t block_size;
  bool unidirectional = false;
  bool per_head = false;
  uint64_t seed = 0;

  [[nodiscard]] int64_t rows() const { return count_blocks(queries, block_size); }
  [[nodiscard]] int64_t columns() const { return count_blocks(keys, block_size); }
};

// SplitMix64 (Steele et al., 2014). The standard library's distributions differ from one implementation to the next.
uint64_t mix(uint64_t state) {
  state += 0x9E3779B97F4A7C15U;
  state = (state ^ (state >> 30U)) * 0xBF58476D1CE4E5B9U;
  state = (state ^ (state >> 27U)) * 0x94D049BB133111EBU;
  return state ^ (state >> 31U);
}

// One head's layout. Whatever is drawn outside it, or above the diagonal of a unidirectional one, is cut off.
struct Canvas {
  const Request& request;
  int64_t head;
  bool* blocks;
  int64_t rows = request.rows();
  int64_t columns = request.columns();

  void box(int64_t top, int64_t bottom, int64_t left, int64_t right) const {
    left = std::clamp<int64_t>(left, 0, columns);
    right = std::clamp(right, left, columns);
    for (int64_t row = std::max<int64_t>(top, 0); row < std::min(bottom, rows); ++row) {
      const int64_t end = request.unidirectional ? std::clamp(row + 1, left, right) : right;
      std::fill(blocks + (row * columns) + left, blocks + (row * columns) + end, true);
    }
  }

  void window(int64_t width) const {
    for (int64_t row = 0; row < rows; ++row) box(row, row + 1, row - (width / 2), row + (width / 2) + 1);
  }

  void disjoint_windows(const std::vector<int64_t>& sizes) const {
    int64_t start = 0;
    for (size_t i = 0; start < rows; ++i) {
      const int64_t end = start + sizes[std::min(i, sizes.size() - 1)];
      box(start, end, start, end);
      start = end;
    }
  }

  void global(int64_t begin, int64_t end, bool horizontal) const {
    box(0, rows, begin, end);
    if (horizontal) box(begin, end, 0, columns);
  }

  void globals(const std::vector<int64_t>& begins, const std::vector<int64_t>& ends, bool horizontal) const {
    for (size_t i = 0; i < begins.size(); ++i) global(begins[i], ends.empty() ? begins[i] + 1 : ends[i], horizontal);
  }

  // Keeps that many distinct blocks in each row, by Floyd's sampling.
  void random(int64_t count) const {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t choices = request.unidirectional ? std::min(row + 1, columns) : columns;
      uint64_t state = mix(mix(request.seed) + (request.per_head ? head : 0)) + row;
      std::set<int64_t> chosen;
      for (int64_t last = std::max<int64_t>(choices - count, 0); last < choices; ++last) {
        state = mix(state);
        if (!chosen.insert(static_cast<int64_t>(state % (last + 1))).second) chosen.insert(last);
      }
      for (const int64_t column : chosen) box(row, row + 1, column, column + 1);
    }
  }
};

void draw(const Dense& /*rule*/, const Canvas& canvas) { canvas.box(0, canvas.rows, 0, canvas.columns); }

void draw(const SlidingWindow& rule, const Canvas& canvas) { canvas.window(rule.num_sliding_window_blocks); }

void draw(const Strided& rule, const Canvas& canvas) {
  canvas.window(rule.num_sliding_window_blocks);
  for (int64_t row = 0; row < canvas.rows; ++row) {
    for (int64_t column = (row + canvas.head) % rule.stride; column < canvas.columns; column += rule.stride) {
      canvas.box(row, row + 1, column, column + 1);
    }
  }
}

void draw(const Fixed& rule, const Canvas& canvas) {
  canvas.disjoint_windows({rule.num_local_blocks});
  const int64_t turn = canvas.head % rule.num_different_global_patterns;
  const int64_t offset = rule.num_local_blocks - ((turn + 1) * rule.num_global_blocks);
  for (int64_t window = 0; window < canvas.columns; window += rule.num_local_blocks) {
    int64_t begin = window + offset;
    // A short last window still has global blocks, unless that would make a row depend on how many follow it.
    if (!canvas.request.unidirectional) begin = std::min(begin, canvas.columns - rule.num_global_blocks);
    canvas.global(begin, begin + rule.num_global_blocks, rule.horizontal_global_attention);
  }
}

void draw(const Variable& rule, const Canvas& canvas) {
  canvas.disjoint_windows(rule.local_window_blocks);
  canvas.globals(rule.global_block_indices, rule.global_block_end_indices, rule.horizontal_global_attention);
  canvas.random(rule.num_random_blocks);
}

void draw(const BigBird& rule, const Canvas& canvas) {
  canvas.window(rule.num_sliding_window_blocks);
  canvas.global(0, rule.num_global_blocks, /*horizontal=*/true);
  canvas.random(rule.num_random_blocks);
}

void draw(const Longformer& rule, const Canvas& canvas) {
  canvas.window(rule.num_sliding_window_blocks);
  canvas.globals(rule.global_block_indices, rule.global_block_end_indices, /*horizontal=*/true);
}

void draw(const Neighborhood& rule, const Canvas& canvas) {
  const Request& request = canvas.request;
  // A unidirectional row has the same blocks, however many of its tokens the sequence holds.
  const int64_t tokens = request.unidirectional ? canvas.rows * request.block_size : request.queries;
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t row = token / request.block_size;
    const int64_t x = token % rule.width;
    const int64_t y = token / rule.width;
    for (int64_t line = std::max<int64_t>(y - rule.radius, 0); line <= y + rule.radius; ++line) {
      const int64_t first = (line * rule.width) + std::max<int64_t>(x - rule.radius, 0);
      const int64_t last = (line * rule.width) + std::min(x + rule.radius, rule.width - 1);
      if (first >= request.keys) break;
      canvas.box(row, row + 1, first / request.block_size, (last / request.block_size) + 1);
    }
  }
}

// Each `add` puts a rule's blocks into `layout`, which starts undefined. A long sequence's layout takes gigabytes, so
// the rules of a union draw on the same one.
template <typename Drawn>
void add(const Drawn& rule, const Request& request, at::Tensor& layout) {
  bool heads_differ = request.per_head;
  if constexpr (std::is_same_v<Drawn, Fixed>) heads_differ = rule.num_different_global_patterns > 1;
  const int64_t heads = heads_differ ? request.heads : 1;
  if (!layout.defined()) layout = at::zeros({heads, request.rows(), request.columns()}, at::kBool);
  std::vector<int64_t> sizes = layout.sizes().vec();
  if (heads_differ) sizes.end()[-3] = heads;
  layout = layout.expand(sizes).contiguous();
  const at::Tensor matrices = layout.flatten(0, -3);
  for (int64_t i = 0; i < matrices.size(0); ++i) draw(rule, {request, i % heads, matrices[i].data_ptr<bool>()});
}

void add_given(const at::Tensor& blocks, const Request& request, at::Tensor& layout) {
  if (request.unidirectional) blocks.tril_();
  layout = layout.defined() ? layout | blocks : blocks;
}

at::Tensor checked(const char* name, const at::Tensor& given, const Request& request, int64_t rows, int64_t columns) {
  const int64_t heads = given.dim() > 2 ? given.size(-3) : 1;
  TORCH_CHECK_VALUE(given.size(-2) == rows && given.size(-1) == columns && (heads == 1 || heads == request.heads),
                    "BlockPattern: ", name, " is ", given.sizes(), ", but ", request.queries, " queries and ",
                    request.keys, " keys in blocks of ", request.block_size, " need [", request.heads, " or 1, ", rows,
                    ", ", columns, "]");
  return (given.dim() == 2 ? given.unsqueeze(0) : given).ne(0).cpu();
}

void add(const TokenMask& rule, const Request& request, at::Tensor& layout) {
  const at::Tensor mask = checked("mask", rule.mask, request, request.queries, request.keys);
  add_given(blocks_with_any(mask, request.block_size), request, layout);
}

void add(const Literal& rule, const Request& request, at::Tensor& layout) {
  add_given(checked("layout", rule.layout, request, request.rows(), request.columns()), request, layout);
}

void add(const TopK& /*rule*/, const Request& /*request*/, at::Tensor& /*layout*/) {
  C10_THROW_ERROR(ValueError, "BlockPattern: top_k chooses its blocks from Q and K, so sizes alone give no layout");
}

void add(const BlockPattern& pattern, Request request, at::Tensor& layout);

void add(const Union& rule, const Request& request, at::Tensor& layout) {
  for (const BlockPattern& member : rule.patterns) add(member, request, layout);
}

void add(const BlockPattern& pattern, Request request, at::Tensor& layout) {
  request.unidirectional |= pattern.unidirectional;
  request.per_head |= pattern.different_layout_per_head;
  request.seed += static_cast<uint64_t>(pattern.seed);
  std::visit([&](const auto& rule) { add(rule, request, layout); }, pattern.rule);
}

}  // namespace
}  // namespace heddle::patterns

at::Tensor heddle::BlockPattern::layout(int64_t heads, int64_t queries, int64_t keys, int64_t block_size) const {
  TORCH_CHECK_VALUE(is_block_size(block_size), "BlockPattern: block_size must be ", kBlockSizes, ", but is ",
                    block_size);
  TORCH_CHECK_VALUE(std::min({heads, queries, keys}) >= 0, "BlockPattern: sizes must not be negative, but are ", heads,
                    " heads, ", queries, " queries and ", keys, " keys");
  BlockPattern copy = *this;
  const yaml::Description description = [&](yaml::Fields& fields) { describe(fields, copy); };
  try {
    yaml::read(yaml::write(description), description);
  } catch (const yaml::Error& error) {
    C10_THROW_ERROR(ValueError, c10::str("BlockPattern: ", error.what()));
  }
  at::Tensor blocks;
  patterns::add(*this, {heads, queries, keys, block_size}, blocks);
  return blocks;
}

bool heddle::BlockPattern::serves_any_length() const {
  if (const auto* members = std::get_if<patterns::Union>(&rule)) {
    return std::ranges::all_of(members->patterns, &BlockPattern::serves_any_length);
  }
  return !std::holds_alternative<patterns::Literal>(rule) && !std::holds_alternative<patterns::TokenMask>(rule);
}

bool heddle::BlockPattern::depends_on_input() const {
  if (const auto* members = std::get_if<patterns::Union>(&rule)) {
    return std::ranges::any_of(members->patterns, &BlockPattern::depends_on_input);
  }
  return std::holds_alternative<patterns::TopK>(rule);
}
