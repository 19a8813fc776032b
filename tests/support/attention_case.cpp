#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

Tensor with_channel(const Tensor& tensor, double value) { return torch::constant_pad_nd(tensor, {0, 1}, value); }

double scale_of(const AttentionOptions& options, const Tensor& query) {
  return options.scale().value_or(1 / std::sqrt(std::max(static_cast<double>(query.size(-1)), 1.0)));
}

bool must_be_refused(const AttentionCase& call) {
  const Target& target = call.target;
  const Tensor& query = call.query;
  const bool has_extras = call.options.softcap() != 0 || call.with_lse || call.options.sinks().defined();
  if (target.is_flash()) {
    return std::max(query.size(3), call.value.size(3)) > (call.layout.defined() ? 256 : target.widest_head());
  }
  if (target.backend.starts_with("sdpa")) {
    return has_extras || query.numel() * call.value.numel() == 0 ||
           (query.is_cuda() && std::max(query.size(0), query.size(1)) >= 65536);
  }
  if (target.backend == "tiled") {
    return query.size(3) * call.value.size(3) == 0 || (call.mask.defined() && call.mask.requires_grad());
  }
  return has_extras && target.backend == "materialized";
}

}  // namespace

AttentionCase::AttentionCase(const Target& where, Shape shape) : target(where) {
  const auto either = [](int64_t size, int64_t otherwise) { return size >= 0 ? size : otherwise; };
  const auto heads = [&](int64_t count, int64_t length, int64_t width) {
    return where.randn({shape.batch, length, count, width}).transpose(1, 2).requires_grad_();
  };
  query = heads(shape.heads, shape.queries, shape.head_dim);
  key = heads(either(shape.key_heads, shape.heads), either(shape.keys, shape.queries), shape.head_dim);
  value = heads(key.size(1), key.size(2), either(shape.value_dim, shape.head_dim));
  options.enable_gqa(true);
}

void AttentionCase::put_channels_first() {
  is_spatial = true;
  for (Tensor* input : {&query, &key, &value}) *input = target.randn(input->mT().sizes()).mT().requires_grad_();
}

Tensor AttentionCase::with_layout(const Tensor& given) const {
  if (!layout.defined()) return given;
  const Tensor expanded = layout.ne(0).repeat_interleave(block_size, -2).repeat_interleave(block_size, -1);
  Tensor kept = expanded.slice(-2, 0, query.size(2)).slice(-1, 0, key.size(2));
  if (!given.defined()) return kept;
  return given.is_floating_point() ? torch::where(kept, given, -INFINITY) : kept & given;
}

TensorFunction AttentionCase::on(const std::string& backend, bool as_plain_attention) const {
  return [this, backend, as_plain_attention](const Tensors& in) -> Tensors {
    AttentionOptions all = AttentionOptions(options).backend(backend).sinks(in[4]);
    Tensor queries = in[0];
    Tensor keys = in[1];
    if (logit_offset != 0) {
      constexpr double kQueryChannel = 128;
      all.scale(scale_of(options, queries));
      keys = with_channel(keys, logit_offset / kQueryChannel / scale_of(options, queries));
      queries = with_channel(queries, kQueryChannel);
    }
    if (layout.defined() && !as_plain_attention) {
      const auto sparse = BlockSparseAttentionFuncOptions().shared(all.shared());
      return {block_sparse_attention(queries, keys, in[2], layout, block_size, in[3], sparse)};
    }
    if (is_spatial && !as_plain_attention) {
      const auto map = [](const Tensor& heads) { return heads.mT().flatten(1, 2).unsqueeze(2); };
      const auto spatial = SpatialAttentionFuncOptions().shared(all.shared());
      const Tensor output = spatial_attention(map(queries), map(keys), map(in[2]), queries.size(1), in[3], spatial);
      return {output.squeeze(2).unflatten(1, {queries.size(1), -1}).mT()};
    }
    if (!with_lse) return {attention(queries, keys, in[2], with_layout(in[3]), all)};
    const auto [output, lse] = attention_with_lse(queries, keys, in[2], in[3], all);
    return {output, lse};
  };
}

Evaluation AttentionCase::check() const {
  const TensorFunction formula = [this](const Tensors& in) {
    const Tensor dropout_mask = options.dropout_p() > 0
                                    ? next_dropout_mask({query.size(0), query.size(1), query.size(2), key.size(2)},
                                                        options.dropout_p(), query.device())
                                    : Tensor();
    Tensors outputs = attention_formula(in[0], in[1], in[2], with_layout(in[3]), AttentionOptions(options).sinks(in[4]),
                                        dropout_mask, logit_offset);
    outputs.resize(with_lse ? 2 : 1);
    return outputs;
  };
  // `reference` is the oracle of the others, and the formula is its own.
  Evaluation exact = evaluate(target.backend == "reference" ? formula : on("reference", /*as_plain_attention=*/true),
                              in_float64(inputs()), incoming);

  if (must_be_refused(*this)) {
    EXPECT_FAILS("cannot run this call", run());
    return exact;
  }
  Evaluation actual = run();
  expect_accurate(actual, evaluate(formula, inputs(), incoming), exact, target.type);
  return actual;
}

Tensors attention_formula(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                          const AttentionOptions& options, const Tensor& dropout_mask, double logit_offset) {
  const auto repeated = [&](const Tensor& tensor) {
    return tensor.size(1) == query.size(1) ? tensor : tensor.repeat_interleave(query.size(1) / tensor.size(1), 1);
  };
  const torch::ScalarType wide = torch::promote_types(query.scalar_type(), torch::kFloat);
  Tensor scores = query.matmul(repeated(key).mT()).to(wide) * scale_of(options, query) + logit_offset;
  if (options.softcap() != 0) scores = (scores / options.softcap()).tanh() * options.softcap();

  const Tensor columns = torch::arange(key.size(2), query.device());
  const Tensor lengths = options.key_lengths().defined()
                             ? options.key_lengths().clamp(0, key.size(2)).view({-1, 1, 1, 1})
                             : columns.new_full({}, key.size(2));
  Tensor ahead = columns - torch::arange(query.size(2), query.device()).unsqueeze(1);
  if (options.bottom_right()) ahead = ahead - (lengths - query.size(2));
  Tensor visible = (columns < lengths).expand_as(scores);
  if (options.is_causal()) visible = visible & (ahead <= 0);
  if (options.window_right() >= 0) visible = visible & (ahead <= options.window_right());
  if (options.window_left() >= 0) visible = visible & (-ahead <= options.window_left());
  if (options.alibi_slopes().defined()) {
    scores = scores - options.alibi_slopes().to(wide).view({-1, 1, 1}) * ahead.abs();
  }
  if (mask.defined() && mask.is_floating_point()) {
    visible = visible & (mask > torch::full({}, -INFINITY, mask.scalar_type()).nan_to_num());
    scores = scores + mask.to(wide);
  } else if (mask.defined()) {
    visible = visible & mask;
  }

  // A row that would be empty attends to the sink's column alone.
  const Tensor is_empty = options.sinks().defined() ? visible.new_zeros({}) : ~visible.any(-1, /*keepdim=*/true);
  const Tensor sink = options.sinks().defined() ? options.sinks().to(wide).view({-1, 1, 1})
                                                : torch::where(is_empty, 0, -INFINITY).to(wide);
  const Tensor logits = torch::cat(
      {scores.masked_fill(~visible, -INFINITY), sink.expand({scores.size(0), scores.size(1), scores.size(2), 1})}, -1);
  Tensor weights = logits.softmax(-1).narrow(-1, 0, key.size(2)).to(query.scalar_type());
  if (dropout_mask.defined())
    weights = weights * dropout_mask * (options.dropout_p() < 1 ? 1 / (1 - options.dropout_p()) : 0);
  return {weights.matmul(repeated(value)),
          logits.logsumexp(-1, /*keepdim=*/true).masked_fill(is_empty, -INFINITY).squeeze(-1)};
}

Tensor next_dropout_mask(at::IntArrayRef sizes, double dropout_p, torch::Device device) {
  return std::get<2>(softmax_dropout(torch::zeros(sizes, device), {}, dropout_p));
}

std::vector<Target> every_backend() {
  using torch::kBFloat16, torch::kCPU, torch::kCUDA, torch::kDouble, torch::kFloat, torch::kHalf;
  // LibTorch's CPU kernel misses the accuracy rule in float32 by itself, so what we hand it is checked in float64.
  return {{kCPU, kDouble, "reference"}, {kCPU, kDouble, "chunked"},      {kCPU, kFloat, "chunked"},
          {kCPU, kHalf, "chunked"},     {kCPU, kDouble, "materialized"}, {kCPU, kBFloat16, "materialized"},
          {kCPU, kDouble, "sdpa"},      {kCUDA, kBFloat16, "flash"},     {kCUDA, kHalf, "flash"},
          {kCUDA, kFloat, "chunked"},   {kCUDA, kHalf, "materialized"},  {kCUDA, kFloat, "materialized"},
          {kCUDA, kBFloat16, "sdpa"},   {kCUDA, kFloat, "flash"},        {kCUDA, kBFloat16, "flash_sm80"},
          {kCUDA, kHalf, "flash_sm80"}, {kCPU, kFloat, "tiled"},         {kCPU, kBFloat16, "tiled"}};
}

}  // namespace heddle::testing
