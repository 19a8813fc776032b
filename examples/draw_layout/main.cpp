// Draws a config's block-sparse layout, or what its `keep` shows, as an SVG picture.

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <heddle/autograd/attention.h>
#include <heddle/core/files.h>
#include <heddle/examples/support/memory.h>
#include <heddle/examples/support/program.h>
#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/factory.h>
#include <heddle/modules/fused_attention.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>

namespace {

using heddle::yaml::Node;

constexpr const char* kUsage = R"(usage: heddle-draw-layout CONFIG PICTURE.svg [length=N] [heads=N] [key.path=value ...]

Draws the layout of a BlockSparseAttention config, or of a run config's model.sparse, and prints its density.
The defaults are the run's own length and heads, a given layout's, or else 32 blocks and one head.
A fused module's config or a run's model.attention with `keep` is drawn too, by default for 128 tokens.
Each key.path=value replaces one of the config's values.
)";

struct Request {
  heddle::BlockSparseAttentionOptions options;
  int64_t heads = 1;
  int64_t queries = 0;
  int64_t keys = 0;
};

const Node* find(const Node& document, std::initializer_list<const char*> path) {
  const Node* node = &document;
  for (const char* key : path) node = node != nullptr ? node->find(key) : nullptr;
  return node != nullptr && node->kind() != Node::Kind::kNull ? node : nullptr;
}

void read_sizes(const Node& document, const Node& sizes, Request& request) {
  const auto positive = [](const Node& node) {
    if (node.as_integer() < 1 || node.as_integer() > 1 << 24) node.fail("must be in [1, 2^24]");
    return node.as_integer();
  };
  for (const Node* length : {find(document, {"data", "sequence_length"}), sizes.find("length")}) {
    if (length != nullptr) request.queries = request.keys = positive(*length);
  }
  for (const Node* heads :
       {find(document, {"model", "attention", "num_heads"}), document.find("num_heads"), sizes.find("heads")}) {
    if (heads != nullptr) request.heads = positive(*heads);
  }
}

Request read_request(const Node& document, const Node& sizes) {
  const Node* config = document.find("model") != nullptr ? find(document, {"model", "sparse"}) : &document;
  if (config == nullptr) document.fail("this run has no model.sparse and no model.attention.keep to draw");
  Request request{heddle::options_from_yaml<heddle::BlockSparseAttentionOptions>(*config)};
  // A run with model.sparse trains a causal model.
  if (config != &document || request.options.causal()) request.options.pattern().unidirectional = true;
  const auto adopt = [&](const at::Tensor& given, int64_t unit) {
    request.heads = given.dim() > 2 ? given.size(-3) : 1;
    request.queries = given.size(-2) * unit;
    request.keys = given.size(-1) * unit;
  };
  const int64_t block_size = request.options.block_size();
  const heddle::patterns::Rule& rule = request.options.pattern().rule;
  request.queries = request.keys = 32 * block_size;
  if (const auto* literal = std::get_if<heddle::patterns::Literal>(&rule)) adopt(literal->layout, block_size);
  if (const auto* tokens = std::get_if<heddle::patterns::TokenMask>(&rule)) adopt(tokens->mask, 1);

  read_sizes(document, sizes, request);
  return request;
}

// Each block of keys has its own channel of the values, so the output shows which blocks a query sees.
at::Tensor shown_by_keep(const Node& module, const Node& document, const Node& sizes) {
  constexpr int64_t kSide = 128;
  heddle::FusedAttentionWithLayerNormOptions given(1 << 10, 1);
  Node keys = module.emptied();
  if (document.find("model") != nullptr)
    given.causal(find(document, {"task"}) == nullptr || document.find("task")->as_string() == "language_modelling");
  for (const char* key : {"keep", "causal", "window_left", "window_right", "tensors"}) {
    if (const Node* value = module.find(key)) keys.set(key, *value);
  }
  heddle::yaml::read(keys, [&](heddle::yaml::Fields& fields) { describe(fields, given); });
  auto options = heddle::AttentionOptions().shared(given.shared());
  for (const auto& [name, shape] : given.tensors()) options.tensor(name, at::zeros(shape));

  Request request{.queries = kSide};
  read_sizes(document, sizes, request);
  const int64_t length = request.queries;
  TORCH_CHECK(request.heads * length * length <= 1LL << 32,
              "a keep is drawn for at most 2^32 scores; lower length or heads");
  const int64_t size = (length + kSide - 1) / kSide;
  const int64_t blocks = (length + size - 1) / size;
  heddle::programs::require_memory(8.0 * static_cast<double>(request.heads * length * blocks), "the picture",
                                   "lower length or heads");
  const at::Tensor channels = at::eye(blocks).repeat_interleave(size, 0).slice(0, 0, length);
  const at::Tensor zeros = at::zeros({1, request.heads, length, 1});
  const at::Tensor seen = heddle::attention(zeros, zeros.slice(1, 0, 1), channels, {}, options)[0] > 0;
  return at::constant_pad_nd(seen, {0, 0, 0, (blocks * size) - length}).unflatten(1, {blocks, size}).any(2);
}

at::Tensor layout_of(const Request& request) {
  const heddle::BlockPattern& pattern = request.options.pattern();
  const int64_t size = request.options.block_size();
  if (pattern.serves_any_length()) {
    const int64_t matrices = pattern.layout(request.heads, 0, 0, size).size(0);
    const int64_t side = (request.queries + size - 1) / size;
    heddle::programs::require_memory(static_cast<double>(matrices) * static_cast<double>(side * side), "the layout",
                                     matrices > 1 ? "lower length or heads" : "lower length");
  }
  return pattern.layout(request.heads, request.queries, request.keys, size);
}

// A panel cannot show more cells than this to a side. In a larger matrix a cell stands for a square of blocks, and is
// kept if any of them is.
at::Tensor cells_of(const at::Tensor& matrix) {
  constexpr int64_t kMostCells = 1024;
  const int64_t blocks = (std::max(matrix.size(0), matrix.size(1)) + kMostCells - 1) / kMostCells;
  if (blocks == 1) return matrix;
  const int64_t padding = (blocks - (matrix.size(1) % blocks)) % blocks;
  std::vector<at::Tensor> rows;
  for (const at::Tensor& band : matrix.view(at::kByte).split(blocks)) {
    rows.push_back(at::constant_pad_nd(band.amax(0), {0, padding}).view({-1, blocks}).amax(1));
  }
  return at::stack(rows).to(at::kBool);
}

std::string density_of(const at::Tensor& layout) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1)
       << 100 * layout.count_nonzero().item<double>() / static_cast<double>(layout.numel()) << "% of "
       << layout.size(-2) << " by " << layout.size(-1) << " blocks";
  return text.str();
}

// Returns an SVG path with a rectangle for each run of kept blocks in a row.
std::string outline_of(const at::Tensor& matrix) {
  std::ostringstream path;
  const auto kept = matrix.accessor<bool, 2>();
  for (int64_t row = 0; row < matrix.size(0); ++row) {
    for (int64_t column = 0; column < matrix.size(1); ++column) {
      const int64_t first = column;
      while (column < matrix.size(1) && kept[row][column]) ++column;
      if (column > first) path << 'M' << first << ' ' << row << 'H' << column << "v1H" << first << 'z';
    }
  }
  return path.str();
}

// The picture has a panel for each matrix, with queries down and keys across.
std::string picture_of(const at::Tensor& matrices) {
  constexpr int64_t kSide = 256;
  constexpr int64_t kMargin = 12;
  constexpr int64_t kCaption = 20;
  constexpr int64_t kPerLine = 4;
  const int64_t count = matrices.size(0);
  std::ostringstream svg;
  svg << "<svg xmlns='http://www.w3.org/2000/svg' font-family='sans-serif' font-size='13' width='"
      << kMargin + (std::min(count, kPerLine) * (kSide + kMargin)) << "' height='"
      << kMargin + ((count + kPerLine - 1) / kPerLine * (kSide + kCaption + kMargin))
      << "'>\n<rect width='100%' height='100%' fill='white'/>\n";
  for (int64_t i = 0; i < count; ++i) {
    const int64_t x = kMargin + (i % kPerLine * (kSide + kMargin));
    const int64_t y = kMargin + (i / kPerLine * (kSide + kCaption + kMargin));
    const at::Tensor cells = cells_of(matrices[i]);
    svg << "<svg x='" << x << "' y='" << y << "' width='" << kSide << "' height='" << kSide << "' viewBox='0 0 "
        << cells.size(1) << ' ' << cells.size(0) << "' shape-rendering='crispEdges'><path fill='#e8ecf1' d='M0 0H"
        << cells.size(1) << 'V' << cells.size(0) << "H0z'/><path fill='#1f5fa8' d='" << outline_of(cells)
        << "'/></svg>\n<text x='" << x << "' y='" << y + kSide + kCaption - 4 << "'>"
        << (count > 1 ? std::to_string(i) + ": " : "") << density_of(matrices[i]) << "</text>\n";
  }
  svg << "</svg>\n";
  return svg.str();
}

int draw(const std::string& config, const std::string& picture, const std::vector<std::string>& overrides) {
  Node document = heddle::yaml::load(config);
  Node sizes;
  for (const std::string& assignment : overrides) {
    const bool is_size = assignment.starts_with("length=") || assignment.starts_with("heads=");
    heddle::programs::apply_argument(is_size ? sizes : document, assignment);
  }
  const Node* const module = document.find("model") != nullptr ? find(document, {"model", "attention"}) : &document;
  const bool has_pattern = find(document, {"model", "sparse"}) != nullptr || find(document, {"pattern"}) != nullptr;
  const at::Tensor layout = !has_pattern && module != nullptr && find(*module, {"keep"}) != nullptr
                                ? shown_by_keep(*module, document, sizes)
                                : layout_of(read_request(document, sizes));
  heddle::write_file(picture, picture_of(layout.flatten(0, -3)));
  std::cout << picture << ": " << density_of(layout) << '\n';
  return 0;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): `report` parses only what it has just written
int main(int count, char** arguments) try {
  std::string config;
  std::string picture;
  std::vector<std::string> overrides;
  CLI::App app("", "heddle-draw-layout");
  app.add_option("config", config)->required();
  app.add_option("picture", picture)->required()->check([](const std::string& name) {
    return std::string(name.ends_with(".svg") ? "" : "must end in .svg");
  });
  app.add_option("overrides", overrides);
  return heddle::programs::run_program(app, kUsage, count, arguments, [&] { return draw(config, picture, overrides); });
} catch (const std::exception& error) {
  return heddle::programs::report("heddle-draw-layout", error);
}
