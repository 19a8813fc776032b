#include <ATen/Context.h>
#include <heddle/backends/attention/flash/expression_operands_cuda.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/geometry.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/attention/launch.h>

namespace heddle::backends::flash {

namespace kernels = cuda::attention;

namespace {

void describe_tables(const expression::Source& source, c10::SymIntArrayRef sizes, int* numbers) {
  std::array<int, 2> ends{0, 0};
  for (const expression::Declaration& tensor : source.tensors) {
    int& end = ends[tensor.type == expression::Type::kReal ? 1 : 0];
    *numbers++ = end;
    int count = 1;
    for (const c10::SymInt& size : sizes.slice(0, tensor.rank)) {
      *numbers = static_cast<int>(size.expect_int());
      count *= *numbers++;
    }
    sizes = sizes.slice(tensor.rank);
    end += count;
  }
}

// Whether `i` counts from a multiple of a strip in every sequence.
bool has_aligned_shift(const AttentionCall& call) {
  return !call.band.bottom_right ||
         (!call.key_lengths.defined() && (call.key.size(2) - call.query.size(2)) % kernels::kStrip == 0);
}

// Runs the prepass unless the call has its result.
at::Tensor add_keep_summary(const AttentionCall& call, const ExpressionKernels& compiled,
                            kernels::ForwardParams& params) {
  const kernels::Geometry& geometry = params.geometry;
  const bool is_by_sequence = compiled.keep_reads_batch() || call.is_packed() || call.key_lengths.defined();
  const auto tiles = [](int length) { return cuda::ceil_div(length, kernels::kMaskTile); };
  const std::array<int64_t, 3> sizes{compiled.keep_reads_head() ? geometry.heads : 1,
                                     tiles(is_by_sequence ? geometry.padded_rows() : geometry.max_queries),
                                     tiles(geometry.max_keys)};
  const at::Tensor& given = call.expressions.keep_summary;
  at::Tensor flags = given.defined() ? given : call.query.new_zeros(sizes, at::kByte);
  TORCH_INTERNAL_ASSERT(flags.sizes() == at::IntArrayRef(sizes));
  params.scores.expressions.keep = {.flags = address_of<uint8_t>(flags),
                                    .head_stride = compiled.keep_reads_head() ? flags.stride(0) : 0,
                                    .key_tiles = tiles(geometry.max_keys),
                                    .is_by_sequence = is_by_sequence};
  if (!given.defined()) kernels::summarize_keep(params, LaunchScope(flags).stream());
  return flags;
}

}  // namespace

ExpressionOperands::ExpressionOperands(const AttentionCall& call, kernels::ForwardParams& params,
                                       at::Tensor grad_tables)
    : grad_tables_(std::move(grad_tables)) {
  if (!needs_compiled_kernels(call)) return;
  Specialization specialization{
      .source = call.expressions.source,
      .is_float32 = params.type == cuda::ElementType::kFloat32,
      .has_other_rules = call.softcap != 0 || call.alibi_slopes.defined() || params.scores.bias.data != nullptr,
      .has_aligned_strips = call.layout.defined() && has_aligned_shift(call)};
  const int capability = compute_capability_cuda(call.query.device());
  ExpressionKernels& compiled = ExpressionKernels::of(specialization, capability);
  if (call.tables.defined()) reals_ = call.tables.contiguous();
  if (call.expressions.integer_tables.defined()) integers_ = call.expressions.integer_tables.contiguous();

  kernels::Expressions& expressions = params.scores.expressions;
  expressions = {.kernels = &compiled,
                 .has_score = compiled.source().score.has_value(),
                 .reals = address_of<float>(reals_),
                 .integers = address_of<int64_t>(integers_)};
  describe_tables(compiled.source(), call.expressions.table_sizes, expressions.numbers);
  if (compiled.source().keep) keep_summary_ = add_keep_summary(call, compiled, params);
  if (!grad_tables_.defined()) return;

  specialization.sums_tables = true;
  specialization.sums_exactly = at::globalContext().deterministicAlgorithms();
  if (specialization.sums_exactly) exact_sums_ = reals_.new_empty({reals_.numel(), kernels::kExactSums}, at::kDouble);
  expressions.grad_reals = (exact_sums_.defined() ? exact_sums_ : grad_tables_).zero_().data_ptr();
  expressions.kernels = &ExpressionKernels::of(specialization, capability);
}

at::Tensor summarize_keep_cuda(const AttentionCall& call) {
  const LaunchScope scope(call.query);
  kernels::ForwardParams params{.type = element_type(call.query), .geometry = geometry_of(call)};
  return ExpressionOperands(call, params).keep_summary();
}

void ExpressionOperands::finish() const {
  if (exact_sums_.defined()) grad_tables_.copy_(exact_sums_.sum(1));
}

}  // namespace heddle::backends::flash
