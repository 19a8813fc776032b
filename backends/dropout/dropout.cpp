#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/where.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/runtime/kernels.h>
#include <torch/library.h>

#include <limits>

namespace heddle::backends {

at::Tensor draw_dropout_seed(at::Device device) {
  return at::randint(std::numeric_limits<int64_t>::max(), {1}, at::dtype(at::kLong).device(device));
}

at::Tensor region_dropout_mask(const at::Tensor& seed, double dropout_p, int64_t heads, const Region& region) {
  const bool in_place = seed.is_cpu() || seed.is_meta() || suits_kernels(seed);
  if (!in_place) return region_dropout_mask(seed.cpu(), dropout_p, heads, region).to(seed.device());

  at::Tensor drawn_mask =
      at::empty({region.batch.size(), region.heads.size(), region.queries.size(), region.key_count()},
                seed.options().dtype(at::kBool));
  if (drawn_mask.is_meta() || drawn_mask.numel() == 0) return drawn_mask;
  const cuda::dropout::MaskParams params{
      .seed = seed.const_data_ptr<int64_t>(),
      .threshold = cuda::dropout::Threshold::for_rate(dropout_p),
      .mask = drawn_mask.mutable_data_ptr<bool>(),
      .batch_heads = region.batch.size() * region.heads.size(),
      .rows = region.queries.size(),
      .columns = region.key_count(),
      .heads = region.heads.size(),
      .all_heads = heads,
      .first_batch_head = (region.batch.begin * heads) + region.heads.begin,
      .first_row = region.queries.begin,
      .first_column = region.keys.begin,
      .gathered_columns = region.is_gathered() ? region.gathered_keys.const_data_ptr<int64_t>() : nullptr,
  };
  if (drawn_mask.is_cpu()) {
    constexpr int64_t kScoresPerTask = 16384;
    at::parallel_for(0, params.batch_heads * params.rows, kScoresPerTask / params.columns,
                     [&](int64_t begin, int64_t end) {
                       for (int64_t line = begin; line < end; ++line) params.fill_line(line, 0, 1);
                     });
  } else if constexpr (kWithCuda) {
    fill_dropout_mask_cuda(params, drawn_mask);
  }
  return drawn_mask;
}

namespace {

at::Tensor whole_mask(const at::Tensor& seed, double dropout_p, at::IntArrayRef sizes) {
  const Region all{.batch = {0, sizes[0]}, .heads = {0, sizes[1]}, .queries = {0, sizes[2]}, .keys = {0, sizes[3]}};
  return region_dropout_mask(seed, dropout_p, sizes[1], all);
}

at::Tensor empty_mask(const at::Tensor& seed, double /*dropout_p*/, c10::SymIntArrayRef sizes) {
  return seed.new_empty_symint(sizes, at::kBool);
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def("_dropout_mask(Tensor seed, float dropout_p, SymInt[] sizes) -> Tensor");
  library.impl("_dropout_mask", c10::DispatchKey::CompositeExplicitAutograd, whole_mask);
  library.impl("_dropout_mask", c10::DispatchKey::Meta, empty_mask);
}

}  // namespace

at::Tensor dropout_mask(const at::Tensor& seed, double dropout_p, c10::SymIntArrayRef sizes) {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("heddle::_dropout_mask", "").typed<decltype(empty_mask)>();
  return kOperator.call(seed, dropout_p, sizes);
}

at::Tensor apply_dropout(const at::Tensor& values, const at::Tensor& drawn_mask, double dropout_p) {
  return at::where(drawn_mask, values, 0).mul_(cuda::dropout::keep_scale(dropout_p));
}

}  // namespace heddle::backends
