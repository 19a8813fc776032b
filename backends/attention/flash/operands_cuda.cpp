#include <ATen/Context.h>
#include <heddle/backends/attention/flash/operands_cuda.h>
#include <heddle/backends/attention/geometry.h>
#include <heddle/backends/runtime/kernels_cuda.h>

namespace heddle::backends::flash {

namespace kernels = cuda::attention;

namespace {

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

at::Tensor readable_bias(const AttentionCall& call) {
  if (!call.mask.defined() || !call.mask.is_floating_point()) return {};
  const at::Tensor bias = call.mask.scalar_type() == call.query.scalar_type() ? call.mask : call.mask.to(at::kFloat);
  return std::max(bias.stride(2), bias.stride(3)) > kernels::kMaxBiasStride ? bias.contiguous() : bias;
}

// Returns a view of `stats[which].unsqueeze(3)`, without the microseconds that two operators cost.
cuda::HeadsView row_stat(const at::Tensor& stats, int64_t which) {
  const cuda::HeadsView all = heads_view(stats);
  return {.data = address_of<float>(stats) + (which * all.batch_stride),
          .batch = all.heads,
          .heads = all.rows,
          .rows = all.columns,
          .columns = 1,
          .batch_stride = all.head_stride,
          .head_stride = all.row_stride,
          .row_stride = all.column_stride};
}

kernels::MaskSummary summary_of(const AttentionCall& call) {
  if (!call.mask.defined()) return {};
  const at::Tensor& summary = call.mask_summary;
  constexpr int64_t kWords = sizeof(kernels::MaskTile) / sizeof(int64_t);
  const auto stride = [&](int axis) { return summary.size(axis) == 1 ? 0 : summary.stride(axis) / kWords; };
  const auto tiles = [&](int axis) {
    return cuda::ceil_div(static_cast<int>(call.mask.size(axis)), kernels::kMaskTile);
  };
  return {.tiles = address_of<kernels::MaskTile>(summary),
          .batch_stride = stride(0),
          .head_stride = stride(1),
          .query_tiles = tiles(2),
          .key_tiles = tiles(3)};
}

}  // namespace

kernels::Layout layout_of(const at::Tensor& blocks, int64_t block_size, const at::Tensor& lists) {
  if (!blocks.defined()) return {};
  kernels::Layout layout{.blocks = heads_view(blocks),
                         .block_size = static_cast<int>(block_size),
                         .block_size_log2 = static_cast<unsigned>(std::countr_zero(static_cast<uint64_t>(block_size)))};
  const auto placed = [&](int held, int streamed, int64_t offset) {
    auto direction = kernels::BlockLists::shaped(held, streamed, layout.block_size);
    direction.words = address_of<int>(lists) + offset;
    direction.batch_stride = lists.size(0) == 1 ? 0 : lists.stride(0);
    direction.head_stride = lists.size(1) == 1 ? 0 : lists.stride(1);
    return direction;
  };
  layout.by_query = placed(layout.blocks.rows, layout.blocks.columns, 0);
  layout.by_key = placed(layout.blocks.columns, layout.blocks.rows, layout.by_query.words_per_head());
  return layout;
}

Operands::Operands(Mainloop mainloop, const AttentionCall& call, const AttentionResult& result,
                   const at::Tensor& grad_tables)
    : arrangement(mainloop, call, result.output),
      query(arrangement.readable(call.query)),
      key(arrangement.readable(call.key)),
      value(arrangement.readable(call.value)),
      bias(readable_bias(call)),
      work_counter(scratch<uint32_t>(1)),
      params{
          .type = element_type(query),
          .rounds_to_tf32 = query.scalar_type() == at::kFloat && allows_tf32(),
          .channels_first = arrangement.is_channels_first(),
          .geometry = geometry_of(call),
          .layout = layout_of(call.layout, call.block_size, call.block_lists),
          .scores = {.scale = static_cast<float>(call.scale()),
                     .softcap = static_cast<float>(call.softcap),
                     .alibi_slopes = address_of<float>(call.alibi_slopes),
                     .bias = heads_view(bias),
                     .bias_is_float32 = bias.defined() && bias.scalar_type() == at::kFloat,
                     .bias_has_pairs = bias.defined() && bias.scalar_type() != at::kFloat && has_aligned_rows(bias, 2),
                     .mask = summary_of(call)},
          .dropout = {.seed = address_of<int64_t>(call.dropout_seed),
                      .threshold = cuda::dropout::Threshold::for_rate(call.dropout_p),
                      .keep_scale = static_cast<float>(cuda::dropout::keep_scale(call.dropout_p)),
                      .corner = dropout_corner_of(call)},
          .sinks = address_of<float>(call.sinks),
          .query = heads_view(query),
          .key = heads_view(key),
          .value = heads_view(value),
          .row_max = row_stat(result.row_stats, 0),
          .row_log_sum = row_stat(result.row_stats, 1),
          .work_counter = static_cast<uint32_t*>(work_counter.get()),
      },
      expressions(call, params, grad_tables) {
  // Float32 needs the slopes' last digits, and the kernels for channels first have no register left for the factor.
  if (query.scalar_type() != at::kFloat && !params.channels_first) params.scores.defer_unit();
}

}  // namespace heddle::backends::flash
