// Brings a call to the form that the kernels take, and launches them.

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <heddle/backends/flash.h>
#include <heddle/backends/kernels_cuda.h>
#include <heddle/cuda/attention/launch.h>

#include <limits>

namespace heddle::backends::flash {

namespace kernels = cuda::attention;

namespace {

kernels::Layout layout_of(const at::Tensor& blocks, int64_t block_size, const at::Tensor& lists) {
  if (!blocks.defined()) return {};
  kernels::Layout layout{.blocks = heads_view(blocks), .block_size = static_cast<int>(block_size)};
  const auto placed = [&](int held, int streamed, int64_t offset) {
    auto direction = kernels::BlockLists::shaped(held, streamed, layout.block_size);
    direction.words = address_of<int>(lists) + offset;
    direction.batch_stride = lists.size(0) == 1 ? 0 : lists.stride(0);
    direction.head_stride = lists.size(1) == 1 ? 0 : lists.stride(1);
    return direction;
  };
  layout.by_query = placed(layout.blocks.rows, layout.blocks.columns, 0);
  layout.by_key = placed(layout.blocks.columns, layout.blocks.rows, layout.by_query.matrix_words());
  return layout;
}

}  // namespace

void list_blocks(const at::Tensor& layout, int64_t block_size, const at::Tensor& lists) {
  if (layout.numel() > 0) kernels::list_blocks(layout_of(layout, block_size, lists), LaunchScope(layout).stream());
}

void summarize_mask(const at::Tensor& mask, const at::Tensor& summary) {
  if (summary.numel() == 0) return;
  kernels::summarize_mask(heads_view(mask), element_type(mask), address_of<kernels::MaskTile>(summary),
                          LaunchScope(mask).stream());
}

#ifdef HEDDLE_WITH_HOPPER
namespace {

// 16 bytes of 16-bit values.
constexpr int64_t kAlignment = 8;

// Whether rows are dense and start at multiples of `elements`.
bool has_aligned_rows(const at::Tensor& tensor, int64_t elements) {
  bool aligned = tensor.stride(3) == 1 &&
                 reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % (elements * tensor.element_size()) == 0;
  for (int axis = 0; axis < 3; ++axis) {
    aligned = aligned && (tensor.size(axis) == 1 || (tensor.stride(axis) > 0 && tensor.stride(axis) % elements == 0));
  }
  return aligned;
}

bool is_aligned(const at::Tensor& tensor) {
  return tensor.size(3) > 0 && tensor.size(3) % kAlignment == 0 && has_aligned_rows(tensor, kAlignment);
}

at::Tensor empty_aligned(const at::Tensor& like) {
  const int64_t width = std::max(cuda::ceil_div(like.size(3), kAlignment) * kAlignment, kAlignment);
  return like.new_empty({like.size(0), like.size(1), like.size(2), width});
}

// The tensor itself if the kernels can read it, and otherwise a copy padded with zeros.
at::Tensor readable(const at::Tensor& tensor) {
  if (is_aligned(tensor)) return tensor;
  at::Tensor copy = empty_aligned(tensor);
  if (copy.size(3) != tensor.size(3)) copy.zero_();
  copy.narrow(3, 0, tensor.size(3)).copy_(tensor);
  return copy;
}

// Where a kernel writes a result: its destination if it can, and otherwise scratch space.
class Target {
 public:
  Target() = default;

  // An undefined `destination` is a result, shaped as `like`, that nobody wants. With `splits` the kernel writes that
  // many float32 parts. Packed calls leave the rows that no sequence owns as they were, so those start at zero.
  Target(const AttentionCall& call, at::Tensor destination, const at::Tensor& like, int splits = 1)
      : destination_(std::move(destination)), splits_(splits) {
    if (splits > 1) {
      written_ = like.new_empty({splits * like.size(0), like.size(1), like.size(2), like.size(3)}, at::kFloat);
    } else {
      written_ = destination_.defined() && is_aligned(destination_) ? destination_ : empty_aligned(like);
    }
    if (call.is_packed()) written_.zero_();
  }

  [[nodiscard]] cuda::HeadsView view() const { return heads_view(written_); }

  void finish() const {
    if (!destination_.defined() || destination_.is_same(written_)) return;
    const at::Tensor sum = splits_ > 1 ? written_.unflatten(0, {splits_, -1}).sum(0) : written_;
    destination_.copy_(sum.narrow(3, 0, destination_.size(3)));
  }

 private:
  at::Tensor destination_;
  at::Tensor written_;
  int splits_ = 1;
};

at::Tensor readable_bias(const AttentionCall& call) {
  if (!call.mask.defined() || !call.mask.is_floating_point()) return {};
  const at::Tensor bias = call.mask.scalar_type() == call.query.scalar_type() ? call.mask : call.mask.to(at::kFloat);
  return std::max(bias.stride(2), bias.stride(3)) > kernels::kMaxBiasStride ? bias.contiguous() : bias;
}

kernels::Geometry geometry_of(const AttentionCall& call) {
  const auto count = [](int64_t size) { return static_cast<int>(size); };
  const auto window = [&](int64_t size) {
    return size == Band::kUnbounded || size >= kernels::kUnbounded ? kernels::kUnbounded : count(size);
  };
  return {
      .sequences = count(call.is_packed() ? call.query_starts.numel() - 1 : call.query.size(0)),
      .heads = count(call.query.size(1)),
      .heads_per_key_head = count(call.query.size(1) / call.key.size(1)),
      .max_queries = count(call.is_packed() ? call.max_query_length : call.query.size(2)),
      .max_keys = count(call.is_packed() ? call.max_key_length : call.key.size(2)),
      .query_rows = count(call.query.size(2)),
      .key_rows = count(call.key.size(2)),
      .key_lengths = address_of<int>(call.key_lengths),
      .query_starts = address_of<int>(call.query_starts),
      .key_starts = address_of<int>(call.key_starts),
      .window_left = window(call.band.left),
      .window_right = window(call.band.right),
      .bottom_right = call.band.bottom_right,
  };
}

kernels::MaskSummary summary_of(const AttentionCall& call) {
  if (!call.mask.defined()) return {};
  const at::Tensor& summary = call.mask_summary;
  const auto stride = [&](int axis) { return summary.size(axis) == 1 ? 0 : summary.stride(axis) / summary.size(4); };
  return {.tiles = address_of<kernels::MaskTile>(summary),
          .batch_stride = stride(0),
          .head_stride = stride(1),
          .query_tiles = static_cast<int>(summary.size(2)),
          .key_tiles = static_cast<int>(summary.size(3))};
}

// What both passes read. It keeps the copies alive until the launch.
struct Operands {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
  at::Tensor work_counter;
  kernels::ForwardParams params;

  Operands(const AttentionCall& call, const AttentionResult& result)
      : query(readable(call.query)),
        key(readable(call.key)),
        value(readable(call.value)),
        bias(readable_bias(call)),
        work_counter(query.new_empty({1}, at::kInt)),
        params{
            .type = element_type(query),
            .geometry = geometry_of(call),
            .layout = layout_of(call.layout, call.block_size, call.block_lists),
            .scores = {.scale = static_cast<float>(call.scale),
                       .softcap = static_cast<float>(call.softcap),
                       .alibi_slopes = address_of<float>(call.alibi_slopes),
                       .bias = heads_view(bias),
                       .bias_is_float32 = bias.defined() && bias.scalar_type() == at::kFloat,
                       .bias_has_pairs =
                           bias.defined() && bias.scalar_type() != at::kFloat && has_aligned_rows(bias, 2),
                       .mask = summary_of(call)},
            .dropout = {.seed = address_of<int64_t>(call.dropout_seed),
                        .threshold = cuda::dropout::Threshold::for_rate(call.dropout_p),
                        .keep_scale = static_cast<float>(cuda::dropout::keep_scale(call.dropout_p))},
            .sinks = address_of<float>(call.sinks),
            .query = heads_view(query),
            .key = heads_view(key),
            .value = heads_view(value),
            .row_max = heads_view(result.row_stats[0].unsqueeze(3)),
            .row_log_sum = heads_view(result.row_stats[1].unsqueeze(3)),
            .work_counter = address_of<int>(work_counter),
        } {}
};

// The kernel leaves a tile's height unsummed where the mask broadcasts over the queries.
at::Tensor bias_gradient_target(const at::Tensor& destination, const at::Tensor& bias) {
  if (bias.size(2) > 1 && destination.scalar_type() == bias.scalar_type()) return destination;
  const int64_t rows = bias.size(2) == 1 ? kernels::kMaskTile : bias.size(2);
  return bias.new_empty({bias.size(0), bias.size(1), rows, bias.size(3)}, at::kFloat);
}

}  // namespace

void forward(const AttentionCall& call, const AttentionResult& result) {
  const LaunchScope scope(call.query);
  Operands operands(call, result);
  const Target output(call, result.output, result.output);
  if (call.is_packed()) result.row_stats.fill_(-std::numeric_limits<float>::infinity());
  operands.params.output = output.view();
  kernels::forward(operands.params, scope.stream());
  output.finish();
}

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients) {
  const LaunchScope scope(call.query);
  const Operands operands(call, result);
  const bool needs_keys = gradients.key.defined() || gradients.value.defined();
  const kernels::BackwardPlan plan = kernels::plan_backward(operands.params, gradients.query.defined(), needs_keys,
                                                            at::globalContext().deterministicAlgorithms());

  const at::Tensor output = readable(result.output);
  const at::Tensor grad_output = readable(gradients.output);
  const at::Tensor row_terms = output.new_empty({plan.term_floats}, at::kFloat);
  const at::Tensor query_sums = output.new_empty({plan.sum_floats}, at::kFloat);
  const Target grad_query = gradients.query.defined() ? Target(call, gradients.query, operands.query) : Target();
  const Target grad_key = needs_keys ? Target(call, gradients.key, operands.key, plan.splits) : Target();
  const Target grad_value = needs_keys ? Target(call, gradients.value, operands.value, plan.splits) : Target();
  const at::Tensor grad_bias =
      gradients.mask.defined() ? bias_gradient_target(gradients.mask, operands.bias) : at::Tensor();

  kernels::BackwardParams params{operands.params};
  params.plan = plan;
  params.output = heads_view(output);
  params.grad_output = heads_view(grad_output);
  if (gradients.lse.defined()) params.grad_lse = heads_view(gradients.lse.unsqueeze(3));
  params.grad_query = grad_query.view();
  params.grad_key = grad_key.view();
  params.grad_value = grad_value.view();
  params.grad_bias = heads_view(grad_bias);
  params.grad_bias_is_float32 = grad_bias.defined() && grad_bias.scalar_type() == at::kFloat;
  params.row_terms = address_of<float>(row_terms);
  params.query_sums = address_of<float>(query_sums);
  kernels::backward(params, scope.stream());

  for (const Target* target : {&grad_query, &grad_key, &grad_value}) target->finish();
  if (grad_bias.defined()) gradients.mask.copy_(at::sum_to(grad_bias, gradients.mask.sizes()));
}
#endif

}  // namespace heddle::backends::flash
